"""What pods, routers and the operator tell each other. Unknown fields pass, for upgrades."""

from pydantic import BaseModel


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

    def in_use(self) -> set[Route]:
        return {*self.routes.values(), *(split.route for split in self.canaries.values())}
