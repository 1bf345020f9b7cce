"""A Secret's keys, and whether its owner has offered them to adapters' sources."""

from collections.abc import Mapping

SOURCE_LABEL = "lorafleet.dev/source"


class Secret(dict[str, str]):
    def __init__(self, keys: Mapping[str, str], labels: Mapping[str, object] | None = None) -> None:
        super().__init__(keys)
        self.labelled = (labels or {}).get(SOURCE_LABEL) == "true"
