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


class Pin(BaseModel):
    names: list[str]


class Inventory(Report):
    base: Base
    pins: dict[str, Pin]  # by digest; each has generated a token here
    free_bytes: int


class PinRequest(BaseModel):
    names: list[str] = []
    sources: list[str] = []  # servers to pull the artifact from, in order


class Route(BaseModel, frozen=True):
    pool: str
    digest: str


class Names(Report):
    routes: dict[str, Route]  # the adapters that a router can reach, by served name
