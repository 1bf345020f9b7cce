"""Keeps the table of names current, and finds a pod for a request."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Collection, Mapping

from lorafleet_fleet import pools
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.follow import Follower
from lorafleet_fleet.admin.messages import Inventory, Names, Split
from lorafleet_fleet.changes import Changes
from lorafleet_fleet.cluster import Cluster, Member
from lorafleet_fleet.replies import BASE_DIGEST
from lorafleet_fleet.resource import CANARY_ERRORS
from lorafleet_fleet.web import ApiError
from lorafleet_router import table
from lorafleet_router.ask import Ask
from lorafleet_router.balancer import Balancer
from lorafleet_router.ledger import Ledger
from lorafleet_router.table import Destination

GONE_SECONDS = 90.0  # for a pod that is no longer ready to finish; its node may be gone too


class Directory:
    def __init__(self, cluster: Cluster, admin: AdminClient) -> None:
        self.table: dict[str, Destination] = {}
        self.changes = Changes()
        self.ready = False
        self._closing = False
        self._resource_version = 0
        self._waits: dict[asyncio.Timeout, Member] = {}
        self._patience: dict[str, float | None] = {}  # by URL, which a pod keeps as it leaves
        self._bases: dict[str, list[str]] = {}
        self._cluster = cluster
        self._pods = Follower(admin, "/inventory", Inventory, cluster.changes)
        self._boot_id = uuid.uuid4().hex
        self.balancer = Balancer(admin, self._pods, self.changes)
        self.ledger = Ledger(self.changes)

    @property
    def inventories(self) -> Mapping[Member, Inventory]:
        return self._pods.reports

    async def run(self) -> None:
        cluster = self._cluster
        try:
            while True:
                seen = cluster.changes.count
                self._pods.follow(pod for pod in cluster.members.values() if pod.pool is not None)
                self.balancer.activity.follow(pod for pod in self._pods.reports if not pod.leaving)
                self.ready = self.ready or (cluster.listed and self._pods.has_asked_all)
                by_name = pools.group(self._pods.reports)
                self._bases |= {name: pool.base.names for name, pool in by_name.items()}
                self.table = table.build(cluster.adapters.values(), by_name, self._bases)
                versions = (adapter.resource_version for adapter in cluster.adapters.values())
                self._resource_version = max(versions, default=0)
                self.ledger.keep_only(self.table)
                self._patience = {pod.url: None for pod in cluster.members.values()}
                self._patience |= {pod.url: 0 for pod in self._pods.frozen}
                for wait, pod in self._waits.items():
                    if not wait.expired():
                        end = self._end_of_patience(pod)
                        wait.reschedule(end and min(end, wait.when() or end))
                self.changes.notify()
                await cluster.changes.wait(seen)
        finally:
            self._pods.follow([])

    def close(self) -> None:
        """From now on no request waits for a pod, so that the router's drain can end."""
        self._closing = True
        self.changes.notify()

    @contextlib.asynccontextmanager
    async def unless_frozen(self, pod: Member) -> AsyncIterator[None]:
        """An answer may take any time, so a wait ends only if the pod stops reporting too."""
        async with asyncio.timeout_at(self._end_of_patience(pod)) as wait:
            self._waits[wait] = pod
            try:
                yield
            finally:
                del self._waits[wait]

    def names(self) -> Names:
        routes = {
            name: to.route
            for name, to in self.table.items()
            if to.pods and to.digest != BASE_DIGEST
        }
        canaries = {
            name: Split(
                route=canary.route,
                percent=canary.percent,
                trial=canary.trial,
                errors=self.ledger.canary_errors[canary.trial],
            )
            for name, to in self.table.items()
            if (canary := to.canary) and canary.trial and canary.pods
        }
        return Names(
            boot_id=self._boot_id,
            version=self.changes.count,
            routes=routes,
            canaries=canaries,
            resource_version=self._resource_version,
        )

    async def find(
        self, ask: Ask, tried: Collection[tuple[Member, str]], deadline: float
    ) -> tuple[Destination, Member] | None:
        """A version and the best pod for it. While no pod has it, the request waits for one.

        None means that only pods that were `tried` for its digest have it.
        """
        loop, name = asyncio.get_running_loop(), ask.model
        while True:
            if destination := self.table.get(name):
                for to in (*self._canary_for(ask, destination), destination):
                    holders = self.balancer.holders(to)
                    if pods := [pod for pod in holders if (pod, to.digest) not in tried]:
                        return to, self.balancer.pick(to, pods, ask.prefixes)
                if holders:
                    return None
                self.balancer.spill(destination, destination.pool_pods)
            why = self.why_not(name)
            if self.ready and not destination:
                if not why and not self.table:
                    raise ApiError(503, "no_pods", "No inference pod is ready yet.")
                raise ApiError.no_model(name, why)
            if self._closing or loop.time() >= deadline:
                raise ApiError(503, "no_pods", f"No pod can serve `{name}` just now. {why}".strip())
            await self.changes.wait(self.changes.count, min(1, deadline - loop.time()))

    def _end_of_patience(self, pod: Member) -> float | None:
        seconds = self._patience.get(pod.url, GONE_SECONDS)
        return None if seconds is None else asyncio.get_running_loop().time() + seconds

    def _canary_for(self, ask: Ask, to: Destination) -> list[Destination]:
        """It stops at its own count of errors, since the operator may be down."""
        if to.canary is None or self.ledger.canary_errors[to.canary.trial or ""] >= CANARY_ERRORS:
            return []
        return [to.canary] if ask.ticket < to.canary.percent else []

    def why_not(self, name: str) -> str:
        for adapter in self._cluster.adapters.values():
            ready = adapter.status.condition("Ready")
            if adapter.wanted_name == name and ready and ready.status == "False":
                return f"Its LoraAdapter is not ready. {ready.reason}: {ready.message}"
        return ""
