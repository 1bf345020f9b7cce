"""Sizes as people write them, in limits, quotas and flags."""

import re
from collections.abc import Mapping

UNITS = {"Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40}
# Flags take vLLM's too. Kubernetes gives `G` and `m` other values, so limits and quotas do not.
FLAG_UNITS = {
    **UNITS,
    **{"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12},
    **{"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40},
}


def parse_size(text: str, units: Mapping[str, int] = UNITS) -> float | None:
    """The value of a number with an optional unit, such as 500 or 1.5Gi. None for other text."""
    parts = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)([A-Za-z]*)", text)
    if parts is None or (parts[2] and parts[2] not in units):
        return None
    return float(parts[1]) * units.get(parts[2], 1)
