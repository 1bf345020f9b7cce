"""What pods, routers and the operator tell each other. Unknown fields pass, for upgrades."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from lorafleet_adapters.base import BaseDescription


class Report(BaseModel):
    """A process's own account of itself. A new boot id means that it has started again."""

    boot_id: str
    version: int

    @property
    def stamp(self) -> str:
        return f"{self.boot_id}-{self.version}"


class Base(BaseModel):
    name: str
    served_name: str
    fingerprint: str
    description_hash: str
    aliases: list[str] = []
    max_model_len: int | None = None

    @classmethod
    def of(cls, base: BaseDescription, aliases: Sequence[str], max_model_len: int | None) -> Self:
        # The served name plays no part in validation, so a new one fetches nothing again.
        described = json.dumps(dataclasses.asdict(base) | {"served_name": ""}, sort_keys=True)
        return cls(
            name=base.name,
            served_name=base.served_name,
            fingerprint=base.fingerprint,
            description_hash=hashlib.sha256(described.encode()).hexdigest()[:16],
            aliases=[name for name in aliases if name != base.served_name],
            max_model_len=max_model_len,
        )

    @property
    def names(self) -> list[str]:
        return [self.served_name, *self.aliases]


class Pin(BaseModel):
    names: list[str]


class Inventory(Report):
    base: Base
    pins: dict[str, Pin]  # by digest; each has generated a token here
    free_bytes: int


class Usage(BaseModel):
    """Of an engine's memory for adapters. What it does not tell is None."""

    in_memory: frozenset[str]  # digests
    adapter_bytes_used: int | None = None
    adapter_bytes: int | None = None


class Activity(Report):
    """What changes with each request, and so is kept out of the inventory."""

    requests: int
    cached: frozenset[str]  # digests that it offers, and that are not pinned
    usage: Usage


class PinRequest(BaseModel):
    names: list[str] = []
    sources: list[str] = []  # servers to pull the artifact from, in order


class Route(BaseModel, frozen=True):
    pool: str
    digest: str


class Split(BaseModel):
    """A canary, as a router has it."""

    route: Route
    percent: int
    trial: str  # `LoraAdapter.trial`
    errors: int  # of the engine, that this router has seen


class Names(Report):
    routes: dict[str, Route]  # the adapters that a router can reach, by served name
    canaries: dict[str, Split] = {}
    resource_version: int | None = None  # the newest of any object that it has read

    def in_use(self) -> set[Route]:
        return {*self.routes.values(), *(split.route for split in self.canaries.values())}
