"""Keeps the table of names current, and finds a pod for a request."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from lorafleet_fleet import pools
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.messages import Inventory, Names, Route, Split
from lorafleet_fleet.admin.routes import changed_keys
from lorafleet_fleet.admin.watcher import ReportWatcher
from lorafleet_fleet.cluster.changes import Changes, Tracked
from lorafleet_fleet.cluster.state import Cluster, PodInfo
from lorafleet_fleet.resource import CANARY_ERRORS
from lorafleet_fleet.serving import lifecycle
from lorafleet_fleet.serving.lifecycle import first_to_end
from lorafleet_fleet.serving.replies import BASE_DIGEST
from lorafleet_fleet.serving.web import ApiError
from lorafleet_router.balancer import Balancer
from lorafleet_router.metrics import RequestMetrics
from lorafleet_router.request import ClientRequest
from lorafleet_router.table import Destination, Table

GONE_SECONDS = 90.0  # for a pod that is no longer ready to finish; its node may be gone too
_DRAIN_ALLOWED_FOR = 25  # of those seconds; a longer drain adds to them
_TIDY_SECONDS = 30
_TOO_LONG = b"maximum context length"  # OpenAI's words, which our pods and vLLM use


class _Entry(NamedTuple):
    route: Route | None  # None while no pod has it
    split: Split | None
    trial: str | None
    read: int


class Directory:
    def __init__(self, cluster: Cluster, admin: AdminClient) -> None:
        self.table = Table(cluster.adapters)
        self.changes = Changes()
        self.ready = False
        self._closing = False
        self._waits: dict[asyncio.Timeout, PodInfo] = {}
        self._patience: dict[str, float | None] = {}  # by URL, which a pod keeps as it leaves
        self._longer_drain = max(0, lifecycle.drain_seconds() - _DRAIN_ALLOWED_FOR)
        self._cluster = cluster
        self._pods = ReportWatcher(
            admin, "/inventory", Inventory, cluster.changes, self._pins_changed
        )
        self._boot_id = uuid.uuid4().hex
        self._entries: Tracked[_Entry] = Tracked(self.changes)  # by name
        self.balancer = Balancer(admin, self._pods, self.changes)
        self.metrics = RequestMetrics(self._report)

    @property
    def inventories(self) -> Mapping[PodInfo, Inventory]:
        return self._pods.reports

    async def run(self) -> None:
        await first_to_end(self._follow(), self._tidy())

    async def _follow(self) -> None:
        cluster, seen, turnover = self._cluster, -1, -1
        try:
            while True:
                if cluster.pods.since(seen) != []:
                    self._pods.follow(m for m in cluster.pods.values() if m.pool is not None)
                names = self.table.read(cluster.adapters.since(seen))
                seen = cluster.changes.count
                if turnover != (turnover := self._pods.turnover):
                    names |= self._regroup()
                for name in names:
                    self._report(name)
                self.ready = self.ready or (cluster.synced and self._pods.has_polled_all)
                self.changes.notify()
                await cluster.changes.wait(seen)
        finally:
            self._pods.follow([])

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            self.metrics.keep_only(self.table)

    def _regroup(self) -> set[str]:
        """A pod has come, gone or stopped answering. Returns the names that this concerns."""
        found = pools.group(self._pods.reports)
        reachable = {pod for pool in found.values() for pod in pool.reachable()}
        self.balancer.activity.follow(
            p for p in self._pods.reports if p in reachable or not p.leaving
        )
        self._patience = {pod.url: None for pod in self._cluster.pods.values()}
        self._patience |= {pod.url: 0 for pod in self._pods.frozen}
        for wait, pod in self._waits.items():
            if not wait.expired():
                end = self._end_of_patience(pod)
                wait.reschedule(end and min(end, wait.when() or end))
        return self.table.set_pools(found)

    def _pins_changed(self, digests: list[str]) -> None:
        for name in self.table.pins_changed(digests):
            self._report(name)

    def _report(self, name: str) -> None:
        """Brings what the operator is told of a name up to date."""
        to, old = self.table.get(name), self._entries.get(name)
        trial = to.canary.trial if to and to.canary else None
        if old and old.trial and old.trial != trial:
            self.metrics.canary_errors.pop(old.trial, None)
        if to is None or to.digest == BASE_DIGEST:
            self._entries.put(name, None)
            return
        split = None
        if to.canary and trial and to.canary.pods:
            errors = self.metrics.canary_errors[trial]
            split = Split(
                route=to.canary.route, percent=to.canary.percent, trial=trial, errors=errors
            )
        self._entries[name] = _Entry(
            to.route if to.pods else None, split, trial, to.resource_version
        )

    def close(self) -> None:
        """From now on no request waits for a pod, so that the router's drain can end."""
        self._closing = True
        self.changes.notify()

    @contextlib.asynccontextmanager
    async def unless_frozen(self, pod: PodInfo) -> AsyncIterator[None]:
        """An answer may take any time, so a wait ends only if the pod stops reporting too."""
        async with asyncio.timeout_at(self._end_of_patience(pod)) as wait:
            self._waits[wait] = pod
            try:
                yield
            finally:
                del self._waits[wait]

    def names(self, after: str) -> Names:
        only = changed_keys(after, self._boot_id, self._entries)
        asked = self._entries if only is None else only
        entries = {name: self._entries[name] for name in asked if name in self._entries}
        return Names(
            boot_id=self._boot_id,
            version=self._entries.version,
            only=only,
            routes={name: entry.route for name, entry in entries.items() if entry.route},
            canaries={name: entry.split for name, entry in entries.items() if entry.split},
            read={name: entry.read for name, entry in entries.items()},
        )

    async def find(
        self, ask: ClientRequest, tried: Collection[tuple[PodInfo, str]], deadline: float
    ) -> tuple[Destination, PodInfo] | None:
        """A version and the best pod for it. While no pod has it, the request waits for one.

        None means that only pods that were `tried` for its digest have it.
        """
        loop, name = asyncio.get_running_loop(), ask.model
        while True:
            if destination := self.table.get(name):
                for to in (*self._canary_for(ask, destination), destination):
                    holders = _that_may_fit(ask, to, self.balancer.holders(to))
                    if pods := [pod for pod in holders if (pod, to.digest) not in tried]:
                        return to, self.balancer.pick(to, pods, ask.prefixes)
                if holders:
                    return None
                roomy = _that_may_fit(ask, destination, destination.pool_pods)
                self.balancer.spill(destination, roomy)
            why = self.why_not(name, ask.namespaces)
            if self.ready and not destination:
                if not why and not self.table:
                    raise ApiError(503, "no_pods", "No inference pod is ready yet.")
                raise ApiError.no_model(name, why)
            if self._closing or loop.time() >= deadline:
                raise ApiError(503, "no_pods", f"No pod can serve `{name}` just now. {why}".strip())
            await self.changes.wait(self.changes.count, min(1, deadline - loop.time()))

    def for_a_larger_pod(
        self, ask: ClientRequest, to: Destination, pod: PodInfo, reply: bytes
    ) -> ClientRequest | None:
        """The request to send again, if `reply` is a 400 that another pod's context may avoid."""
        context, largest = to.context_of(pod), (to.base and to.base.max_model_len) or 0
        if _TOO_LONG in reply and ask.outgrows < context < largest:
            return replace(ask, outgrows=context)
        return None

    def _end_of_patience(self, pod: PodInfo) -> float | None:
        seconds = self._patience.get(pod.url, GONE_SECONDS + self._longer_drain)
        return None if seconds is None else asyncio.get_running_loop().time() + seconds

    def _canary_for(self, ask: ClientRequest, to: Destination) -> list[Destination]:
        """It stops at its own count of errors, since the operator may be down."""
        if to.canary is None or self.metrics.canary_errors[to.canary.trial or ""] >= CANARY_ERRORS:
            return []
        return [to.canary] if ask.ticket < to.canary.percent else []

    def why_not(self, name: str, namespaces: Collection[str] | None = None) -> str:
        """From an object in one of these namespaces, or in any."""
        for adapter in self.table.asking_for(name):
            ready = adapter.status.condition("Ready")
            visible = namespaces is None or adapter.namespace in namespaces
            if visible and ready and ready.status == "False":
                return f"Its LoraAdapter is not ready. {ready.reason}: {ready.message}"
        return ""


def _that_may_fit(
    ask: ClientRequest, to: Destination, pods: Collection[PodInfo]
) -> Collection[PodInfo]:
    """If the pool's larger pods have gone meanwhile, any may give the refusal."""
    if ask.outgrows and ask.outgrows < ((to.base and to.base.max_model_len) or 0):
        return [pod for pod in pods if to.context_of(pod) > ask.outgrows]
    return pods
