"""The artifact store, in a folder or a bucket.

It holds every artifact that is in use or in a history, and the others until they expire.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import shutil
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.storage.bucket import Bucket
from lorafleet_adapters.storage.store import OWNERS, Store, records_name
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_operator.artifacts.retention import Retention
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.work_queue import WorkQueue

log = logging.getLogger(__name__)

_COPIES_AT_ONCE = 4
_AUDIT_SECONDS = 60
_STAGED_SECONDS = 300  # that a bucket's artifact stays on disk, for pods to pull


class Storage(Protocol):
    """Keeps the operator's artifacts and their records for as long as they are needed.

    It is built on a `Store`, the local folder that validation writes to and that pods pull from.
    """

    def update(self, digest: str, peers: list[str] | None) -> None:
        """Notes whether a digest is in use, and copies its artifact from a pod if it is missing.

        `peers` has the URLs of the pods that hold it. None says that no object uses it, which
        starts its grace period. The copy begins at once, since the last holder may go at any time.
        """

    async def save(self, digest: str) -> None:
        """Stores an artifact that has just been written to the local folder."""

    async def restore(self, digest: str) -> None:
        """Copies an artifact back to the local folder, or raises a `Refusal`."""

    async def write_record(self, digest: str, name: str, path: Path) -> None:
        """Stores the file as a record of an artifact. It is deleted with the artifact."""

    async def read_record(self, digest: str, name: str, path: Path) -> None:
        """Copies a record to the path, if there is one of that name."""

    async def record_names(self, digest: str) -> list[str]:
        """The names of an artifact's records."""

    def close(self) -> None:
        """Stops the background work."""


class FolderStorage:
    """A `Storage` that is the local folder itself."""

    def __init__(
        self, store: Store, retention: Retention, admin: AdminClient, queue: WorkQueue
    ) -> None:
        store.remove_unfinished()
        self._retention = retention
        self._store = store
        self._admin = admin
        self._queue = queue
        self._used: set[str] = set()
        self._copies: Jobs[None, None] = Jobs(queue.add_digest)
        self._copy_slots = asyncio.Semaphore(_COPIES_AT_ONCE)
        queue.add_digest_resync(sorted(store.digests() | store.recorded()))
        self._auditor = asyncio.create_task(self._audit())

    def update(self, digest: str, peers: list[str] | None) -> None:
        self._retention.set_used(digest, used=peers is not None)
        if peers is None:
            self._used.discard(digest)
            self._copies.keep_only(digest)
            return
        self._used.add(digest)
        _forget_successes(self._copies, digest)
        with contextlib.suppress(OSError):  # a load from the store will report it
            if peers and not self._store.path(digest).exists():
                self._copies.ensure(digest, None, functools.partial(self._copy, digest, peers))

    async def save(self, digest: str) -> None:
        self._retention.forget(digest)  # so that its grace period starts afresh
        self._queue.add_digest_resync([digest])

    async def restore(self, digest: str) -> None:
        raise Refusal(Reason.SOURCE_NOT_FOUND, f"the store has no {digest}.")

    async def write_record(self, digest: str, name: str, path: Path) -> None:
        self._store.records(digest).mkdir(exist_ok=True)
        with self._store.incoming() as copy:
            await asyncio.to_thread(shutil.copyfile, path, copy)
            copy.replace(self._store.records(digest) / name)

    async def read_record(self, digest: str, name: str, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.copyfile, self._store.records(digest) / name, path)

    async def record_names(self, digest: str) -> list[str]:
        return [path.name for path in self._store.records(digest).glob("*")]

    def close(self) -> None:
        self._auditor.cancel()
        self._copies.close()

    async def _audit(self) -> None:
        """Notices files that have gone, while the pods still have them, and deletes the unused."""
        while True:
            with contextlib.suppress(OSError):  # what is not deleted only takes room
                if await self._retention.is_sole_owner(self._sign):
                    await self._remove_unused()
            await asyncio.sleep(_AUDIT_SECONDS)
            with contextlib.suppress(OSError):
                stored = await asyncio.to_thread(self._store.digests)
                self._queue.add_digest_resync(self._used - stored)

    async def _sign(self, owner: str) -> list[str]:
        (folder := self._store.folder / OWNERS).mkdir(parents=True, exist_ok=True)
        (folder / owner).touch()
        return [path.name for path in folder.iterdir()]

    async def _remove_unused(self) -> None:
        """Those that have expired, and the oldest while they take more room than is left free."""
        for digest in self._retention.expired():
            await asyncio.sleep(0)
            if self._retention.has_expired(digest):
                self._remove(digest)
        paths = {digest: self._store.path(digest) for digest in self._retention.evictable()}
        sizes = {digest: path.stat().st_size for digest, path in paths.items() if path.exists()}
        excess = sum(sizes.values()) - shutil.disk_usage(self._store.folder).free
        for digest, size in sizes.items():
            if excess > 0:
                self._remove(digest)
                excess -= 2 * size  # that much less is unused, and that much more is free

    def _remove(self, digest: str) -> None:
        self._store.remove(digest)
        self._retention.forget(digest)

    async def _copy(self, digest: str, peers: list[str]) -> None:
        async with self._copy_slots:
            if not self._store.path(digest).exists():
                await self._admin.pull(peers, digest, self._store)


class BucketStorage:
    """A `Storage` in a bucket. The local folder only stages artifacts on their way."""

    def __init__(
        self,
        bucket: Bucket,
        store: Store,
        retention: Retention,
        admin: AdminClient,
        queue: WorkQueue,
    ) -> None:
        self._retention = retention
        self._bucket = bucket
        self._store = store
        self._admin = admin
        self._queue = queue
        self._holders: dict[str, list[str]] = {}  # each digest that is in use, and its pods
        self._stored: set[str] = set()
        self._listed = False
        self._syncs: Jobs[None, None] = Jobs(queue.add_digest)
        self._copy_slots = asyncio.Semaphore(_COPIES_AT_ONCE)
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._tasks = [asyncio.create_task(work) for work in (self._clear_staged(), self._audit())]

    def update(self, digest: str, peers: list[str] | None) -> None:
        self._retention.set_used(digest, used=peers is not None)
        if peers is None:
            self._holders.pop(digest, None)
        else:
            self._holders[digest] = peers
        _forget_successes(self._syncs, digest)
        if peers and digest not in self._stored and self._listed:
            self._syncs.ensure(digest, None, functools.partial(self._sync, digest))
        elif not any(job.running for job in self._syncs.of(digest).values()):
            self._syncs.keep_only(digest)

    async def save(self, digest: str) -> None:
        self._retention.forget(digest)  # so that its grace period starts afresh
        with _retried("the artifact could not be stored"):
            async with self._lock(digest):
                await self._bucket.upload(digest, self._store)
        self._stored.add(digest)
        self._queue.add_digest_resync([digest])

    async def restore(self, digest: str) -> None:
        try:
            await self._bucket.download(digest, self._store)
        except Refusal as refusal:
            if refusal.reason in (Reason.SOURCE_NOT_FOUND, Reason.DIGEST_MISMATCH):
                self._stored.discard(digest)
                raise Refusal(Reason.SOURCE_NOT_FOUND, refusal.message) from refusal
            message = f"the artifact store cannot be read: {refusal.message}"
            raise Refusal(Reason.LOAD_FAILED, message, retry=True) from refusal

    async def write_record(self, digest: str, name: str, path: Path) -> None:
        with _retried("the artifact could not be stored"):
            await self._bucket.put(f"{records_name(digest)}/{name}", path)

    async def read_record(self, digest: str, name: str, path: Path) -> None:
        with _retried("the artifact store cannot be read"):
            try:
                await self._bucket.get(f"{records_name(digest)}/{name}", path)
            except Refusal as refusal:
                if refusal.reason != Reason.SOURCE_NOT_FOUND:
                    raise

    async def record_names(self, digest: str) -> list[str]:
        with _retried("the artifact store cannot be read"):
            return await self._bucket.names_in(records_name(digest))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._syncs.close()

    def _lock(self, digest: str) -> asyncio.Lock:
        """A digest's lock, so that a removal never overtakes an upload."""
        return self._locks.setdefault(digest, asyncio.Lock())

    async def _audit(self) -> None:
        """Lists the bucket, to find what it lacks and what it need not have."""
        for failures in itertools.count():
            with contextlib.suppress(Refusal), _logged_and_retried():
                before = set(self._stored)
                listed, recorded = await self._bucket.digests()
                self._stored = listed | (self._stored - before)
                self._listed = True
                unused = (self._stored | recorded) - self._holders.keys()
                self._queue.add_digest_resync(unused | self._holders.keys() - self._stored)
                if await self._retention.is_sole_owner(self._bucket.sign):
                    await self._remove_expired()
            await asyncio.sleep(5 * _AUDIT_SECONDS if self._listed else min(failures + 1, 60))

    async def _remove_expired(self) -> None:
        for digest in self._retention.expired():
            async with self._lock(digest):
                if self._retention.has_expired(digest):
                    self._stored.discard(digest)
                    await self._bucket.remove(digest)
                    self._retention.forget(digest)
                    if digest in self._holders:  # it has come into use meanwhile
                        self._queue.add_digest(digest)

    async def _sync(self, digest: str) -> None:
        async with self._copy_slots, self._lock(digest):
            with _logged_and_retried():
                if digest in self._holders and digest not in self._stored:
                    if not await asyncio.to_thread(self._store.holds, digest):
                        await self._admin.pull(self._holders.get(digest, []), digest, self._store)
                    await self._bucket.upload(digest, self._store)
                    self._stored.add(digest)

    async def _clear_staged(self) -> None:
        while True:
            await asyncio.sleep(_STAGED_SECONDS / 5)
            for digest in self._store.digests():
                with contextlib.suppress(OSError):
                    if time.time() - self._store.path(digest).stat().st_mtime > _STAGED_SECONDS:
                        self._store.remove(digest)


def _forget_successes(jobs: Jobs[None, None], digest: str) -> None:
    """Drops a copy that has ended well, so that the next loss of the artifact starts another."""
    if not any(job.running or job.outcome for job in jobs.of(digest).values()):
        jobs.keep_only(digest)


@contextlib.contextmanager
def _retried(what: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(Reason.LOAD_FAILED, f"{what}: {refusal.message}", retry=True) from refusal


@contextlib.contextmanager
def _logged_and_retried() -> Iterator[None]:
    """No status shows such a failure and no event tells its end, so it is logged and retried."""
    try:
        yield
    except Refusal as refusal:
        log.warning("The artifact store is not up to date: %s", refusal.message)
        raise Refusal(refusal.reason, refusal.message, retry=True) from refusal
