"""Writes each pool's record, and warns of the pods that are excluded from their pool."""

import asyncio
import logging
from collections.abc import Mapping

from lorafleet_fleet import pool_record
from lorafleet_fleet.admin.messages import Inventory
from lorafleet_fleet.cluster.changes import Changes
from lorafleet_fleet.cluster.client import cause_of
from lorafleet_fleet.cluster.state import Cluster, PodInfo
from lorafleet_fleet.pools import Pool

log = logging.getLogger(__name__)

_CHECK_SECONDS = 60.0  # between reads, since a GitOps sync may empty the ConfigMap
_RETRY_SECONDS = 2.0


class PoolRecorder:
    """Keeps the pools' ConfigMaps up to date, in the background."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._changes = Changes()
        self._wanted: dict[str, dict[str, str]] = {}  # by pool
        self._excluded: dict[PodInfo, str] = {}  # with why
        self._warned: dict[PodInfo, str] = {}
        self._errors: dict[str, str] = {}  # by pool, as last logged
        self._task: asyncio.Task[None] | None = None

    def update(self, pools: Mapping[str, Pool], inventories: Mapping[PodInfo, Inventory]) -> None:
        """Takes the pools as they now are, and starts any writes and warnings that they need."""
        wanted = {name: _entries(pool, inventories) for name, pool in pools.items()}
        excluded = {
            pod: _why(name, pool, parts)
            for name, pool in pools.items()
            for pod, parts in pool.excluded.items()
        }
        if (wanted, excluded) != (self._wanted, self._excluded):
            self._wanted, self._excluded = wanted, excluded
            self._changes.notify()
            self._task = self._task or asyncio.create_task(self._run())

    def close(self) -> None:
        """Stops writing."""
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        while True:
            seen = self._changes.count
            ended = [await self._write(pool, entries) for pool, entries in self._wanted.items()]
            warned, self._warned = self._warned, self._excluded
            for pod, why in self._warned.items():
                if pod not in warned:
                    await self._warn(pod, why)
            await self._changes.wait(seen, _CHECK_SECONDS if all(ended) else _RETRY_SECONDS)

    async def _write(self, pool: str, entries: Mapping[str, str]) -> bool:
        """Returns False if it is worth trying again soon."""
        try:
            record = await self._cluster.read_pool_record(pool)
            if changes := _changes_to(record, entries):
                await self._cluster.write_pool_record(pool, changes)
        except Exception as error:  # the client raises its transport's errors as they are
            permanent = getattr(error, "status", None) in (403, 404)
            cause = cause_of(error)
            if self._errors.get(pool) != cause:
                self._errors[pool] = cause
                log.warning(
                    'The ConfigMap %s cannot be written (%s), so pool "%s" pins no commit.%s',
                    *(pool_record.name_of(pool), cause, pool),
                    " Create it, and let the operator get and patch it." if permanent else "",
                )
            return permanent
        self._errors.pop(pool, None)
        return True

    async def _warn(self, pod: PodInfo, why: str) -> None:
        log.warning("%s: %s", pod.name, why)
        try:
            await self._cluster.post_pod_warning(pod, "OtherBase", why)
        except Exception as error:  # `lorafleet status` and the routers' metrics have it too
            log.warning("%s: its event was not posted: %r", pod.name, error)


def _changes_to(record: Mapping[str, str], entries: Mapping[str, str]) -> dict[str, str]:
    """A pinned commit never changes and is never dropped, so that a rollback gets its old one."""
    return {
        key: value
        for key, value in entries.items()
        if key not in record or (key == pool_record.BASE_KEY and record[key] != value)
    }


def _entries(pool: Pool, inventories: Mapping[PodInfo, Inventory]) -> dict[str, str]:
    """Excluded pods count too: one may be the first of a rollout, whose later pods must match."""
    entries = {pool_record.BASE_KEY: pool.base.model_dump_json()}
    for pod in (*pool.pods, *pool.excluded):
        entries = inventories[pod].base.commits | entries
    return entries


def _why(name: str, pool: Pool, parts: list[str]) -> str:
    return (
        f'it gets no requests, since it differs from pool "{name}" ({next(iter(pool.pods)).name}) '
        f"in its {' and '.join(parts)}. Unless a rollout is replacing the pool's pods, give it "
        "their model and flags, or a pool of its own."
    )
