"""Keeps the table of names current, and finds a pod for a request."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Collection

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
        self.in_flight: Counter[Member] = Counter()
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
                self.table = table.build(cluster.adapters.values(), pools.group(self._pods.reports))
                self.changes.notify()
                await cluster.changes.wait(seen)
        finally:
            self._pods.follow([])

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
                return destination.digest, min(pods, key=lambda pod: self.in_flight[pod])
            why = self._why_not(name)
            if self.ready and not destination:
                if not why and not self.table:
                    raise ApiError(503, "no_pods", "No inference pod is ready yet.")
                raise ApiError.no_model(name, why)
            if loop.time() >= deadline:
                raise ApiError(503, "no_pods", f"No pod can serve `{name}` just now. {why}".strip())
            await self.changes.wait(self.changes.count, deadline - loop.time())

    def _why_not(self, name: str) -> str:
        for adapter in self._cluster.adapters.values():
            ready = adapter.status.condition("Ready")
            if adapter.wanted_name == name and ready and ready.status == "False":
                return f"Its LoraAdapter is not ready. {ready.reason}: {ready.message}"
        return ""
