"""Keeps the table of names current, and finds a pod for a request."""

import asyncio
import contextlib
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator

from lorafleet_fleet import pools
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.follow import Follower
from lorafleet_fleet.admin.messages import Inventory, Names, Route
from lorafleet_fleet.changes import Changes
from lorafleet_fleet.cluster import Cluster, Member
from lorafleet_fleet.web import ApiError
from lorafleet_router import table
from lorafleet_router.table import Destination


class Directory:
    def __init__(self, cluster: Cluster, admin: AdminClient) -> None:
        self.table: dict[str, Destination] = {}
        self.changes = Changes()
        self.ready = False
        self._closing = False
        self._in_flight: Counter[Member] = Counter()
        self._waits: dict[asyncio.Timeout, Member] = {}
        self._bases: dict[str, str] = {}
        self._cluster = cluster
        self._pods = Follower(admin, "/inventory", Inventory, cluster.changes)
        self._boot_id = uuid.uuid4().hex

    async def run(self) -> None:
        cluster = self._cluster
        try:
            while True:
                seen = cluster.changes.count
                self._pods.follow(pod for pod in cluster.members.values() if pod.pool is not None)
                self.ready = self.ready or (cluster.listed and self._pods.has_asked_all)
                by_name = pools.group(self._pods.reports)
                self._bases |= {name: pool.base.served_name for name, pool in by_name.items()}
                self.table = table.build(cluster.adapters.values(), by_name, self._bases)
                for wait, pod in self._waits.items():
                    if pod in self._pods.frozen and not wait.expired():
                        wait.reschedule(0)
                self.changes.notify()
                await cluster.changes.wait(seen)
        finally:
            self._pods.follow([])

    def close(self) -> None:
        """From now on no request waits for a pod, so that the router's drain can end."""
        self._closing = True
        self.changes.notify()

    @contextlib.contextmanager
    def using(self, pod: Member) -> Iterator[None]:
        self._in_flight[pod] += 1
        try:
            yield
        finally:
            self._in_flight -= Counter([pod])

    @contextlib.asynccontextmanager
    async def unless_frozen(self, pod: Member) -> AsyncIterator[None]:
        """An answer may take any time, so a wait ends only if the pod stops reporting too."""
        async with asyncio.timeout(0 if pod in self._pods.frozen else None) as wait:
            self._waits[wait] = pod
            try:
                yield
            finally:
                del self._waits[wait]

    def names(self) -> Names:
        routes = {
            name: Route(pool=to.pool, digest=to.digest)
            for name, to in self.table.items()
            if to.pods and to.base
        }
        return Names(boot_id=self._boot_id, version=self.changes.count, routes=routes)

    async def find(
        self, name: str, tried: Collection[Member], deadline: float
    ) -> tuple[str, Member] | None:
        """A digest and its least busy holder. While there is none, the request waits for one.

        None means that only pods in `tried` hold it.
        """
        loop = asyncio.get_running_loop()
        while True:
            destination = self.table.get(name)
            if destination and destination.pods:
                pods = [pod for pod in destination.pods if pod not in tried]
                if not pods:
                    return None
                return destination.digest, min(pods, key=lambda pod: self._in_flight[pod])
            why = self._why_not(name)
            if self.ready and not destination:
                if not why and not self.table:
                    raise ApiError(503, "no_pods", "No inference pod is ready yet.")
                raise ApiError.no_model(name, why)
            if self._closing or loop.time() >= deadline:
                raise ApiError(503, "no_pods", f"No pod can serve `{name}` just now. {why}".strip())
            await self.changes.wait(self.changes.count, deadline - loop.time())

    def _why_not(self, name: str) -> str:
        for adapter in self._cluster.adapters.values():
            ready = adapter.status.condition("Ready")
            if adapter.wanted_name == name and ready and ready.status == "False":
                return f"Its LoraAdapter is not ready. {ready.reason}: {ready.message}"
        return ""
