"""The artifact store holds what is in use or in a history, and the rest until it expires."""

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
from lorafleet_operator.artifacts.expiry import Expiry
from lorafleet_operator.jobs import Jobs
from lorafleet_operator.work_queue import Agenda

log = logging.getLogger(__name__)

_COPIES_AT_ONCE = 4
_AUDIT_SECONDS = 60
_STAGED_SECONDS = 300  # that a bucket's artifact stays on disk, for pods to pull


class Keeper(Protocol):
    def note(self, digest: str, peers: list[str] | None) -> None:
        """Takes the URLs of a digest's pods, or None if no object uses it.

        One that the store lacks is copied at once, since its last holder may go at any time.
        """

    async def save(self, digest: str) -> None:
        """Takes one that has just been written to the local folder."""

    async def restore(self, digest: str) -> None:
        """Brings one that the local folder lacks back there, or raises a `Refusal`."""

    async def write_record(self, digest: str, name: str, path: Path) -> None:
        """Copies the file. It goes when the artifact does."""

    async def read_record(self, digest: str, name: str, path: Path) -> None:
        """Copies it to the path, if there is one of that name."""

    async def record_names(self, digest: str) -> list[str]: ...

    def close(self) -> None: ...


class FolderKeeper:
    def __init__(self, store: Store, expiry: Expiry, admin: AdminClient, agenda: Agenda) -> None:
        store.remove_unfinished()
        self._expiry = expiry
        self._store = store
        self._admin = admin
        self._agenda = agenda
        self._used: set[str] = set()
        self._copies: Jobs[None, None] = Jobs(agenda.wake_digest)
        self._seats = asyncio.Semaphore(_COPIES_AT_ONCE)
        agenda.sweep_digests(sorted(store.digests() | store.recorded()))
        self._auditor = asyncio.create_task(self._audit())

    def note(self, digest: str, peers: list[str] | None) -> None:
        self._expiry.note(digest, used=peers is not None)
        if peers is None:
            self._used.discard(digest)
            self._copies.keep_only(digest)
            return
        self._used.add(digest)
        _forget_successes(self._copies, digest)
        with contextlib.suppress(OSError):  # a load from it will say so
            if peers and not self._store.path(digest).exists():
                self._copies.ensure(digest, None, functools.partial(self._copy, digest, peers))

    async def save(self, digest: str) -> None:
        self._expiry.forget(digest)  # so that its time starts afresh
        self._agenda.sweep_digests([digest])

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
            with contextlib.suppress(OSError):  # it only takes room
                if await self._expiry.owns(self._sign):
                    await self._remove_unused()
            await asyncio.sleep(_AUDIT_SECONDS)
            with contextlib.suppress(OSError):
                stored = await asyncio.to_thread(self._store.digests)
                self._agenda.sweep_digests(self._used - stored)

    async def _sign(self, owner: str) -> list[str]:
        (folder := self._store.folder / OWNERS).mkdir(parents=True, exist_ok=True)
        (folder / owner).touch()
        return [path.name for path in folder.iterdir()]

    async def _remove_unused(self) -> None:
        """Those that have expired, and the oldest while they take more room than is left free."""
        for digest in self._expiry.expired():
            await asyncio.sleep(0)
            if self._expiry.has_expired(digest):
                self._remove(digest)
        paths = {digest: self._store.path(digest) for digest in self._expiry.spare()}
        sizes = {digest: path.stat().st_size for digest, path in paths.items() if path.exists()}
        excess = sum(sizes.values()) - shutil.disk_usage(self._store.folder).free
        for digest, size in sizes.items():
            if excess > 0:
                self._remove(digest)
                excess -= 2 * size  # it is taken from the one side, and added to the other

    def _remove(self, digest: str) -> None:
        self._store.remove(digest)
        self._expiry.forget(digest)

    async def _copy(self, digest: str, peers: list[str]) -> None:
        async with self._seats:
            if not self._store.path(digest).exists():
                await self._admin.pull(peers, digest, self._store)


class BucketKeeper:
    """The local folder only stages artifacts on their way to the bucket or to pods."""

    def __init__(
        self, bucket: Bucket, store: Store, expiry: Expiry, admin: AdminClient, agenda: Agenda
    ) -> None:
        self._expiry = expiry
        self._bucket = bucket
        self._store = store
        self._admin = admin
        self._agenda = agenda
        self._holders: dict[str, list[str]] = {}  # each digest that is in use, and its pods
        self._stored: set[str] = set()
        self._listed = False
        self._syncs: Jobs[None, None] = Jobs(agenda.wake_digest)
        self._seats = asyncio.Semaphore(_COPIES_AT_ONCE)
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._tasks = [asyncio.create_task(work) for work in (self._sweep(), self._audit())]

    def note(self, digest: str, peers: list[str] | None) -> None:
        self._expiry.note(digest, used=peers is not None)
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
        self._expiry.forget(digest)  # so that its time starts afresh
        with _retried("the artifact could not be stored"):
            async with self._turn(digest):
                await self._bucket.upload(digest, self._store)
        self._stored.add(digest)
        self._agenda.sweep_digests([digest])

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

    def _turn(self, digest: str) -> asyncio.Lock:
        """So that a removal never overtakes an upload."""
        return self._turns.setdefault(digest, asyncio.Lock())

    async def _audit(self) -> None:
        """Lists the bucket, to find what it lacks and what it need not have."""
        for failures in itertools.count():
            with contextlib.suppress(Refusal), _logged_and_retried():
                before = set(self._stored)
                listed, recorded = await self._bucket.digests()
                self._stored = listed | (self._stored - before)
                self._listed = True
                unused = (self._stored | recorded) - self._holders.keys()
                self._agenda.sweep_digests(unused | self._holders.keys() - self._stored)
                if await self._expiry.owns(self._bucket.sign):
                    await self._remove_expired()
            await asyncio.sleep(5 * _AUDIT_SECONDS if self._listed else min(failures + 1, 60))

    async def _remove_expired(self) -> None:
        for digest in self._expiry.expired():
            async with self._turn(digest):
                if self._expiry.has_expired(digest):
                    self._stored.discard(digest)
                    await self._bucket.remove(digest)
                    self._expiry.forget(digest)
                    if digest in self._holders:  # it has come into use meanwhile
                        self._agenda.wake_digest(digest)

    async def _sync(self, digest: str) -> None:
        async with self._seats, self._turn(digest):
            with _logged_and_retried():
                if digest in self._holders and digest not in self._stored:
                    if not await asyncio.to_thread(self._store.holds, digest):
                        await self._admin.pull(self._holders.get(digest, []), digest, self._store)
                    await self._bucket.upload(digest, self._store)
                    self._stored.add(digest)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_STAGED_SECONDS / 5)
            for digest in self._store.digests():
                with contextlib.suppress(OSError):
                    if time.time() - self._store.path(digest).stat().st_mtime > _STAGED_SECONDS:
                        self._store.remove(digest)


def _forget_successes(jobs: Jobs[None, None], digest: str) -> None:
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
    """No object's status shows such a fault, and its remedy changes none of our inputs."""
    try:
        yield
    except Refusal as refusal:
        log.warning("The artifact store is not up to date: %s", refusal.message)
        raise Refusal(refusal.reason, refusal.message, retry=True) from refusal
