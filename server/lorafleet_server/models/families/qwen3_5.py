"""Qwen3.5 and Qwen3-Next, which have linear attention in most layers."""

from lorafleet_server.models.families.family import Family

FAMILIES: dict[str, Family] = {}
MULTIMODAL: tuple[str, ...] = ()
