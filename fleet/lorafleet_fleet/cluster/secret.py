"""A Secret's keys, and whether its owner has offered them to adapters' sources."""

import base64
import contextlib
from collections.abc import Mapping
from typing import Any

from lorafleet_adapters.reading.text import decode
from lorafleet_adapters.refusal import Reason, Refusal

SOURCE_LABEL = "lorafleet.dev/source"


class Secret(dict[str, str]):
    """A Secret's decoded keys. It is `labelled` if adapters' sources may use them."""

    def __init__(self, keys: Mapping[str, str], labels: Mapping[str, object] | None = None) -> None:
        super().__init__(keys)
        self.labelled = (labels or {}).get(SOURCE_LABEL) == "true"


def parse_secret(name: str, body: Mapping[str, Any] | None) -> Secret:
    """Decodes a Secret from the API server or a manifest. A missing one (None) is refused."""
    if body is None:
        message = f"there is no Secret {name}. Create it, or name another."
        raise Refusal(Reason.SOURCE_FORBIDDEN, message)
    keys = {}
    try:
        for key, value in body.get("data", {}).items():
            data = base64.b64decode("".join(value.split()), validate=True)
            with contextlib.suppress(UnicodeError):  # a keystore, say, that is there for others
                keys[key] = decode(data)
        keys |= {key: str(value) for key, value in body.get("stringData", {}).items()}
        return Secret(keys, body.get("metadata", {}).get("labels"))
    except (ValueError, AttributeError):
        message = f"the Secret {name} cannot be read. Its `data` must map keys to base64."
        raise Refusal(Reason.SOURCE_FORBIDDEN, message) from None
