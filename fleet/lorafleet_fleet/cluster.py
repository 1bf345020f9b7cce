"""What the operator and the router watch. Kubernetes fills it, or a folder of manifests does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from lorafleet_fleet.changes import Changes
from lorafleet_fleet.resource import LoraAdapter, Status


@dataclass(frozen=True)
class Member:
    """An inference pod or a router that is ready."""

    name: str
    url: str
    pool: str | None  # None for a router
    created: str
    node: str = ""


class Cluster(ABC):
    def __init__(self) -> None:
        self.adapters: dict[str, LoraAdapter] = {}  # by UID
        self.members: dict[str, Member] = {}  # by UID
        self.listed = False  # whether both have been listed whole, so that absence means something
        self.changes = Changes()

    @abstractmethod
    async def write_status(self, adapter: LoraAdapter, status: Status) -> bool:
        """False, and no write, if the object has changed since `adapter` was read."""

    @abstractmethod
    async def post_warning(self, adapter: LoraAdapter, reason: str, message: str) -> None: ...
