"""What the operator and the router watch. Kubernetes fills it, or a folder of manifests does."""

import base64
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorafleet_adapters.reading.text import decode
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.cluster.changes import Changes, Tracked
from lorafleet_fleet.cluster.secret import Secret
from lorafleet_fleet.resource import LoraAdapter, Status
from lorafleet_fleet.tenants import Tenancy


@dataclass(frozen=True)
class Member:
    """An inference pod or a router that is ready."""

    name: str
    url: str
    pool: str | None  # None for a router
    created: str
    node: str = ""
    leaving: bool = False  # it gets no more requests, and still offers its artifacts
    deployment: str = ""
    template: str = ""  # its pod-template-hash, which a rollout changes


class Cluster(ABC):
    def __init__(self, tenancy: Tenancy | None = None) -> None:
        self.tenancy = tenancy or Tenancy()
        self.changes = Changes()
        self.adapters: Tracked[LoraAdapter] = Tracked(self.changes)  # by UID
        self.members: Tracked[Member] = Tracked(self.changes)  # by UID
        self.listed = False  # whether both have been listed whole, so that absence means something
        self.unread: set[str] = set()  # tenants that are left out of that, and may soon be back
        self.invalid: dict[str, str] = {}  # why a file of manifests was not applied, by its path
        self.records: dict[str, dict[str, str]] = {}  # by pool, where there are no ConfigMaps

    @abstractmethod
    async def write_status(self, adapter: LoraAdapter, status: Status) -> bool:
        """False, and no write, if the object has changed since `adapter` was read."""

    @abstractmethod
    async def post_warning(self, adapter: LoraAdapter, reason: str, message: str) -> None: ...

    @abstractmethod
    async def read_secret(self, namespace: str, name: str) -> Secret:
        """Its keys as they are now, or a `Refusal`."""

    async def post_event(self, adapter: LoraAdapter, reason: str, message: str) -> None:  # noqa: B027
        """An event of type Normal, such as a rollout."""

    async def read_record(self, pool: str) -> Mapping[str, str]:
        return self.records.get(pool, {})

    async def write_record(self, pool: str, changes: Mapping[str, str]) -> None:
        """Leaves its other keys as they are."""
        self.records.setdefault(pool, {}).update(changes)

    async def post_pod_warning(self, pod: Member, reason: str, message: str) -> None:  # noqa: B027
        """An event on the Pod, where there is one."""


def secret_keys(name: str, body: Mapping[str, Any] | None) -> Secret:
    """From a Secret as the API server or a manifest has it, or from None if there is none."""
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
