"""Keeps the latest report of each member. One that does not answer has none.

A report is brought up to date in place, so it is the same object until its member starts again.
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
    def __init__(
        self,
        admin: AdminClient,
        path: str,
        kind: type[R],
        changes: Changes,
        touch: Callable[[list[str]], object] = lambda keys: None,
        pause: float = 0,
    ) -> None:
        """`touch` gets the keys of each change. `pause` is the least time between two reports."""
        self.turnover = 0  # grows when a member or a whole report comes or goes
        self.reports: dict[PodInfo, R] = {}
        self.silent: set[PodInfo] = set()
        self.frozen: set[PodInfo] = set()  # silent, and not by refusing as one that drains does
        self._admin = admin
        self._path = path
        self._kind = kind
        self._changes = changes
        self._touch = touch
        self._pause = pause
        self._tasks: dict[PodInfo, asyncio.Task[None]] = {}

    @property
    def has_polled_all(self) -> bool:
        return all(member in self.reports or member in self.silent for member in self._tasks)

    def follow(self, members: Iterable[PodInfo]) -> None:
        members = set(members)
        self.turnover += members != self._tasks.keys()
        for member in members - self._tasks.keys():
            if report := self.reports.get(replace(member, leaving=False)):
                self.reports[member] = report  # or its artifacts would be lost for a moment
        for member in self._tasks.keys() - members:
            self._tasks.pop(member).cancel()
            self.reports.pop(member, None)
            self.silent.discard(member)
            self.frozen.discard(member)
        for member in members - self._tasks.keys():
            self._tasks[member] = asyncio.create_task(self._follow(member))

    def refresh(self, member: PodInfo, report: R) -> None:
        """Takes a report that came with another call, if it is the newer."""
        known = self.reports.get(member)
        if known and known.boot_id == report.boot_id and known.version < report.version:
            self._touch(known.absorb(report))
            self._changes.notify()

    async def refetch(self, member: PodInfo) -> None:
        """Returns once the report is one that the member has made since this call."""
        while True:
            try:
                report = await self._admin.report(member.url, self._path, self._kind, None)
                return self.refresh(member, report)
            except Refusal:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, member: PodInfo) -> None:
        while True:
            known = self.reports.get(member)
            try:
                report = await self._admin.report(member.url, self._path, self._kind, known)
                if report.pod not in (None, member.name):  # a Pod can say Ready after its death
                    raise Refusal(Reason.LOAD_FAILED, f"{report.pod} has its address now.")
            except Refusal as failure:
                if member not in self.silent:
                    if not member.leaving:
                        log.warning(
                            "%s%s is out of reach: %s", member.name, self._path, failure.message
                        )
                    self.reports.pop(member, None)
                    self.silent.add(member)
                    self._turn_over()
                if isinstance(failure.__cause__, TimeoutError) and member not in self.frozen:
                    self.frozen.add(member)
                    self._turn_over()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if known and known.boot_id == report.boot_id:
                self.refresh(member, report)
            else:
                self.reports[member] = report
                self.silent.discard(member)
                self.frozen.discard(member)
                self._turn_over()
            await asyncio.sleep(self._pause)

    def _turn_over(self) -> None:
        self.turnover += 1
        self._changes.notify()
