"""The single writer of status, events and the log lines about them."""

import asyncio
import functools
import logging
from collections.abc import Mapping
from dataclasses import replace

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.cluster import Cluster
from lorafleet_fleet.resource import PROGRESS, SERVING, LoraAdapter, Status
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.version import Version

log = logging.getLogger(__name__)

QUIET_SECONDS = 1.0  # progress that ends sooner is not worth a write
_DOUBT_SECONDS = 90.0  # by when a list would have shown a write whose reply was lost


class Publisher:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._writes: Jobs[tuple[str, int], None] = Jobs(cluster.changes)
        self._quiet: Jobs[str, bool] = Jobs(cluster.changes)
        self._posts: set[asyncio.Task[None]] = set()
        self._sent: dict[object, LoraAdapter] = {}

    def unconfirmed(self) -> list[LoraAdapter]:
        """Objects as the API server may already have them, from writes that we have yet to see."""
        adapters = self._cluster.adapters
        self._sent = {
            key: sent
            for key, sent in self._sent.items()
            if sent.uid in adapters and adapters[sent.uid].resource_version == sent.resource_version
        }
        return list(self._sent.values())

    def publish(self, statuses: Mapping[str, Status]) -> None:
        """Writes those that have changed, once for each resource version."""
        writing, quiet = set(), set()
        for uid, status in statuses.items():
            adapter = self._cluster.adapters[uid]
            if status == adapter.status:
                continue
            if _is_mere_progress(adapter.status, status):
                quiet.add(uid)
                if not self._quiet.ensure(uid, lambda: asyncio.sleep(QUIET_SECONDS, True)):
                    continue
            key = (uid, adapter.resource_version)
            writing.add(key)
            self._writes.ensure(key, functools.partial(self._write, adapter, status))
        # A write's own echo may come before it has been logged.
        self._writes.keep_only(writing | {k for k, job in self._writes.all.items() if job.running})
        self._quiet.keep_only(quiet)

    def close(self) -> None:
        self._writes.keep_only(())
        self._quiet.keep_only(())

    def warn(self, adapter: LoraAdapter, reason: str, message: str) -> None:
        log.warning("%s: %s: %s", adapter.name, reason, message)
        self._posts.add(task := asyncio.create_task(self._post(adapter, reason, message)))
        task.add_done_callback(self._posts.discard)

    async def _post(self, adapter: LoraAdapter, reason: str, message: str) -> None:
        try:
            await self._cluster.post_warning(adapter, reason, message)
        except Exception as error:  # an event is a courtesy, and status has the same news
            log.warning("%s: its event was not posted: %r", adapter.name, error)

    def _forget(self, key: object) -> None:
        if self._sent.pop(key, None):
            self._cluster.changes.notify()

    async def _write(self, adapter: LoraAdapter, status: Status) -> None:
        self._sent[key := object()] = replace(adapter, status=status)
        try:
            written = await self._cluster.write_status(adapter, status)
        except Exception as error:
            log.warning("%s: its status was not written: %r", adapter.name, error)
            asyncio.get_running_loop().call_later(_DOUBT_SECONDS, self._forget, key)
            raise Refusal(Reason.LOAD_FAILED, "the status was not written", retry=True) from error
        old, new = adapter.status.condition("Ready"), status.condition("Ready")
        if (
            not written
            or not new
            or (old and (old.reason, old.message) == (new.reason, new.message))
        ):
            return
        if new.reason == SERVING:
            log.info("%s: Ready, and %s", adapter.name, new.message)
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
