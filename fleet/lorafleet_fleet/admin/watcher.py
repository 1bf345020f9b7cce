"""Keeps the latest report of each pod or router. One that does not answer has none.

A report is updated in place, so it stays the same object until its process restarts.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Generic

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.admin.client import AdminClient, R
from lorafleet_fleet.cluster.changes import Changes
from lorafleet_fleet.cluster.state import PodInfo

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25


class ReportWatcher(Generic[R]):
    """Long-polls one admin route on a changing set of pods, and notifies `changes`."""

    def __init__(
        self,
        admin: AdminClient,
        path: str,
        kind: type[R],
        changes: Changes,
        on_change: Callable[[list[str]], object] = lambda keys: None,
        pause: float = 0,
    ) -> None:
        """`on_change` gets the keys of each change. `pause` is the least time between polls."""
        self.turnover = 0  # counts the times that a pod or a whole report has come or gone
        self.reports: dict[PodInfo, R] = {}
        self.silent: set[PodInfo] = set()  # those whose last poll failed
        self.frozen: set[PodInfo] = set()  # those whose poll timed out, and was not refused
        self._admin = admin
        self._path = path
        self._kind = kind
        self._changes = changes
        self._on_change = on_change
        self._pause = pause
        self._tasks: dict[PodInfo, asyncio.Task[None]] = {}

    @property
    def has_polled_all(self) -> bool:
        """Whether every pod has either answered or failed to."""
        return all(pod in self.reports or pod in self.silent for pod in self._tasks)

    def follow(self, pods: Iterable[PodInfo]) -> None:
        """Polls exactly these pods from now on."""
        pods = set(pods)
        self.turnover += pods != self._tasks.keys()
        for pod in pods - self._tasks.keys():
            if report := self.reports.get(replace(pod, leaving=False)):
                self.reports[pod] = report  # a pod that begins to leave keeps its report
        for pod in self._tasks.keys() - pods:
            self._tasks.pop(pod).cancel()
            self.reports.pop(pod, None)
            self.silent.discard(pod)
            self.frozen.discard(pod)
        for pod in pods - self._tasks.keys():
            self._tasks[pod] = asyncio.create_task(self._follow(pod))

    def refresh(self, pod: PodInfo, report: R) -> None:
        """Merges a report that came with another call's reply, if it is the newer."""
        known = self.reports.get(pod)
        if known and known.boot_id == report.boot_id and known.version < report.version:
            self._on_change(known.absorb(report))
            self._changes.notify()

    async def refetch(self, pod: PodInfo) -> None:
        """Waits for a report that the pod has made since this call began."""
        while True:
            try:
                report = await self._admin.report(pod.url, self._path, self._kind, None)
                return self.refresh(pod, report)
            except Refusal:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, pod: PodInfo) -> None:
        while True:
            known = self.reports.get(pod)
            try:
                report = await self._admin.report(pod.url, self._path, self._kind, known)
                if report.pod not in (None, pod.name):  # a Pod can say Ready after its death
                    raise Refusal(Reason.LOAD_FAILED, f"{report.pod} has its address now.")
            except Refusal as failure:
                if pod not in self.silent:
                    if not pod.leaving:
                        log.warning(
                            "%s%s is out of reach: %s", pod.name, self._path, failure.message
                        )
                    self.reports.pop(pod, None)
                    self.silent.add(pod)
                    self._note_turnover()
                if isinstance(failure.__cause__, TimeoutError) and pod not in self.frozen:
                    self.frozen.add(pod)
                    self._note_turnover()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if known and known.boot_id == report.boot_id:
                self.refresh(pod, report)
            else:
                self.reports[pod] = report
                self.silent.discard(pod)
                self.frozen.discard(pod)
                self._note_turnover()
            await asyncio.sleep(self._pause)

    def _note_turnover(self) -> None:
        self.turnover += 1
        self._changes.notify()
