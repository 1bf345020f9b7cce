"""The single writer of status, events and the log lines about them."""

import asyncio
import functools
import logging
from collections.abc import Awaitable
from dataclasses import replace

from lorafleet_adapters.refusal import Reason, Refusal, printable
from lorafleet_fleet.cluster.state import Cluster
from lorafleet_fleet.resource import PROGRESS, SERVING, LoraAdapter, Status
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.resolve.version import Notice, Version
from lorafleet_operator.status.events import rollout_events
from lorafleet_operator.work_queue import Agenda

log = logging.getLogger(__name__)

QUIET_SECONDS = 1.0  # progress that ends sooner is not worth a write
_DOUBT_SECONDS = 90.0  # by when a watch would have shown a write whose reply was lost


class Publisher:
    def __init__(self, cluster: Cluster, agenda: Agenda) -> None:
        self._cluster = cluster
        self._agenda = agenda
        self._writes: Jobs[int, None] = Jobs(agenda.wake, agenda.pace)
        self._quiet: Jobs[None, bool] = Jobs(agenda.wake)
        self._posts: set[asyncio.Task[None]] = set()
        self._sent: dict[str, list[LoraAdapter]] = {}

    def unconfirmed(self, uid: str) -> list[LoraAdapter]:
        """The object as the API server may already have it, from writes that we have yet to see."""
        adapter = self._cluster.adapters.get(uid)
        version = adapter and adapter.resource_version
        if sent := [form for form in self._sent.pop(uid, ()) if form.resource_version == version]:
            self._sent[uid] = sent
        return sent

    def publish(self, adapter: LoraAdapter, status: Status) -> None:
        """Writes it if it has changed, once for each resource version."""
        uid, writing = adapter.uid, status != adapter.status
        if writing and _is_mere_progress(adapter.status, status):
            writing = bool(
                self._quiet.ensure(uid, None, lambda: asyncio.sleep(QUIET_SECONDS, True))
            )
        else:
            self._quiet.keep_only(uid)
        # A write's own echo may come before it has been logged.
        kept = [version for version, job in self._writes.of(uid).items() if job.running]
        if writing:
            kept.append(adapter.resource_version)
            self._writes.ensure(uid, kept[-1], functools.partial(self._write, adapter, status))
        self._writes.keep_only(uid, kept)

    def forget(self, uid: str) -> None:
        self._writes.keep_only(uid)
        self._quiet.keep_only(uid)

    def close(self) -> None:
        self._writes.close()
        self._quiet.close()

    def warn(self, adapter: LoraAdapter, reason: str, message: str) -> None:
        log.warning("%s: %s: %s", adapter.title, reason, message)
        self._post(adapter, self._cluster.post_warning(adapter, reason, message))

    def _post(self, adapter: LoraAdapter, call: Awaitable[None]) -> None:
        async def post() -> None:
            try:
                await call
            except Exception as error:  # an event is a courtesy, and status has the same news
                log.warning("%s: its event was not posted: %r", adapter.title, error)

        self._posts.add(task := asyncio.create_task(post()))
        task.add_done_callback(self._posts.discard)

    def _end_doubt(self, sent: LoraAdapter) -> None:
        if sent.uid in self._sent:
            self._sent[sent.uid] = [form for form in self._sent[sent.uid] if form is not sent]
            self._agenda.wake(sent.uid)

    async def _write(self, adapter: LoraAdapter, status: Status) -> None:
        self._sent.setdefault(adapter.uid, []).append(sent := replace(adapter, status=status))
        self._agenda.wake(adapter.uid)
        try:
            written = await self._cluster.write_status(adapter, status)
        except Exception as error:
            log.warning("%s: its status was not written: %r", adapter.title, error)
            asyncio.get_running_loop().call_later(_DOUBT_SECONDS, self._end_doubt, sent)
            raise Refusal(Reason.LOAD_FAILED, "the status was not written", retry=True) from error
        if written:
            self._announce(adapter, status)

    def _announce(self, adapter: LoraAdapter, status: Status) -> None:
        for reason, text in rollout_events(adapter.status, status):
            log.info("%s: %s: %s", adapter.title, reason, message := printable(text))
            self._post(adapter, self._cluster.post_event(adapter, reason, message))
        for warning in status.warnings:
            if warning not in adapter.status.warnings and not warning.startswith(Notice.WAITING):
                self.warn(adapter, "AdapterWarning", warning)
        old, new = adapter.status.condition("Ready"), status.condition("Ready")
        if not new or (old and (old.reason, old.message) == (new.reason, new.message)):
            return
        if new.reason == SERVING:
            log.info("%s: Ready, and %s", adapter.title, new.message)
        elif new.reason not in PROGRESS:
            self.warn(adapter, new.reason, new.message)


def _is_mere_progress(old: Status, new: Status) -> bool:
    ready = new.condition("Ready")
    return (
        ready is not None
        and ready.reason in PROGRESS
        and Version.of(old) == Version.of(new)
        and old.canary == new.canary
        and old.holds("Available") == new.holds("Available")
    )
