"""The families whose feed-forward part is a mixture of experts."""

from lorafleet_server.models.families.family import Family

FAMILIES: dict[str, Family] = {}
