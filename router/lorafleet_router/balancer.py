"""Spreads a digest's requests over the pods that offer it, and has more pods take it on demand."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.messages import Activity, Inventory
from lorafleet_fleet.admin.watcher import ReportWatcher
from lorafleet_fleet.cluster.changes import Changes
from lorafleet_fleet.cluster.state import PodInfo
from lorafleet_fleet.serving.replies import BASE_DIGEST
from lorafleet_router import policy
from lorafleet_router.table import Destination

K = TypeVar("K")

_REPORT_SECONDS = 0.1
_REST_SECONDS = 10.0  # before a pod is asked again for a digest that it failed to load
_HOT_REQUESTS = 2  # in flight, without which a crowded pod is some other adapter's doing


class Balancer:
    def __init__(
        self, admin: AdminClient, inventories: ReportWatcher[Inventory], offers: Changes
    ) -> None:
        """`offers` is told when a pod has taken a digest, or has failed to."""
        self._admin = admin
        self._inventories = inventories
        self._offers = offers
        self._reported = Changes()
        self.activity = ReportWatcher(
            admin, "/activity", Activity, self._reported, pause=_REPORT_SECONDS
        )
        self._own: Counter[PodInfo] = Counter()
        self._own_by_digest: Counter[tuple[PodInfo, str]] = Counter()
        self._others: dict[PodInfo, tuple[str, int]] = {}  # a stamp, and other routers' requests
        self._prefixes = policy.Prefixes()
        self._loads: dict[str, tuple[PodInfo, asyncio.Task[None]]] = {}
        self._resting: set[tuple[PodInfo, str]] = set()

    async def run(self) -> None:
        try:
            while True:
                before, self._others = self._others, {}
                for pod, report in self.activity.reports.items():
                    known = before.get(pod)
                    fresh = report.stamp, max(0, report.requests - self._own[pod])
                    self._others[pod] = known if known and known[0] == report.stamp else fresh
                await self._reported.wait(self._reported.count)
        finally:
            self.activity.follow(())
            for _, task in self._loads.values():
                task.cancel()

    def holders(self, to: Destination) -> list[PodInfo]:
        cached = (pod for pod in to.pool_pods if self._has_cached(pod, to.digest))
        return list(dict.fromkeys([*to.pods, *cached]))

    def pick(self, to: Destination, pods: Sequence[PodInfo], prefixes: Sequence[int]) -> PodInfo:
        if all(pod.leaving for pod in pods):  # of an old base, and soon gone
            self.spill(to, [pod for pod in to.pool_pods if not pod.leaving])
        else:
            pods = [pod for pod in pods if not pod.leaving]
        warmth = self._prefixes.warmth(to.digest, prefixes)
        best = policy.choose(
            [
                policy.Candidate(
                    pod, self._in_memory(pod, to.digest), warmth.get(pod, 0), self._queue(pod)
                )
                for pod in pods
            ]
        )
        self._prefixes.remember(to.digest, prefixes, best.pod)
        if sum(self._own_by_digest[pod, to.digest] for pod in pods) >= _HOT_REQUESTS:
            shortest = min(map(self._queue, pods))
            if policy.is_crowded(shortest, min(map(self._queue, to.pool_pods))):
                self.spill(
                    to, [p for p in to.pool_pods if policy.is_crowded(shortest, self._queue(p))]
                )
        return best.pod

    def spill(self, to: Destination, pods: Collection[PodInfo]) -> None:
        """Has one of `pods` take a copy from a peer, in the background."""
        if to.digest == BASE_DIGEST or to.digest in self._loads:
            return
        holders = self.holders(to)
        loading = {pod for pod, _ in self._loads.values()} if holders else set()
        queues = {
            pod: self._queue(pod)
            for pod in pods
            if pod not in holders and pod not in loading and (pod, to.digest) not in self._resting
        }
        peers = [
            pod.url
            for pod, inventory in self._inventories.reports.items()
            if to.digest in inventory.pins or self._has_cached(pod, to.digest)
        ]
        if queues and peers:
            pod = policy.newcomer(to.digest, queues)
            self._loads[to.digest] = pod, asyncio.create_task(self._load(pod, to.digest, peers))

    @contextlib.contextmanager
    def using(self, pod: PodInfo, digest: str) -> Iterator[None]:
        self._own[pod] += 1
        self._own_by_digest[pod, digest] += 1
        try:
            yield
        finally:
            _count_down(self._own, pod)
            _count_down(self._own_by_digest, (pod, digest))

    async def _load(self, pod: PodInfo, digest: str, peers: list[str]) -> None:
        try:
            known = self.activity.reports.get(pod)
            if report := await self._admin.cache(pod, digest, peers, known):
                self.activity.refresh(pod, report)
        finally:
            del self._loads[digest]
        # After a success too: a copy that is dropped at once must not be fetched over and over.
        self._resting.add((pod, digest))
        asyncio.get_running_loop().call_later(_REST_SECONDS, self._resting.discard, (pod, digest))
        self._offers.notify()

    def _queue(self, pod: PodInfo) -> int:
        return self._own[pod] + (self._others[pod][1] if pod in self._others else 0)

    def _has_cached(self, pod: PodInfo, digest: str) -> bool:
        return (report := self.activity.reports.get(pod)) is not None and digest in report.cached

    def _in_memory(self, pod: PodInfo, digest: str) -> bool:
        if digest == BASE_DIGEST or self._own_by_digest[pod, digest]:  # or on its way there
            return True
        report = self.activity.reports.get(pod)
        return report is not None and digest in report.usage.in_memory


def _count_down(counter: Counter[K], key: K) -> None:
    counter[key] -= 1
    if not counter[key]:
        del counter[key]
