"""The artifact store holds what is in use or in a history, and nothing else."""

import asyncio
import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Protocol

from lorafleet_adapters.bucket import Bucket
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.store import Store
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.changes import Changes
from lorafleet_operator.jobs import Jobs

log = logging.getLogger(__name__)

_COPIES_AT_ONCE = 4
_STAGED_SECONDS = 300  # that a bucket's artifact stays on disk, for pods to pull

Holders = Mapping[str, list[str]]  # each digest that is in use, and the URLs of its pods


class Keeper(Protocol):
    def keep_only(self, holders: Holders) -> None:
        """One that the store lacks is copied at once, since its last holder may go at any time."""

    async def save(self, digest: str) -> None:
        """Takes one that has just been written to the local folder."""

    async def restore(self, digest: str) -> None:
        """Brings one that the local folder lacks back there, or raises a `Refusal`."""

    def close(self) -> None: ...


class FolderKeeper:
    def __init__(self, store: Store, admin: AdminClient, changes: Changes) -> None:
        store.remove_unfinished()
        self._store = store
        self._admin = admin
        self._known = store.digests()
        self._copies: Jobs[str, None] = Jobs(changes)
        self._seats = asyncio.Semaphore(_COPIES_AT_ONCE)

    def keep_only(self, holders: Holders) -> None:
        for digest in self._known - holders.keys():
            with contextlib.suppress(OSError):  # it only takes room
                self._store.remove(digest)
        self._known = set(holders)
        for digest, peers in holders.items():
            if peers:
                self._copies.ensure(digest, functools.partial(self._copy, digest, peers))
        self._copies.keep_only(holders)

    async def save(self, digest: str) -> None:
        self._known.add(digest)

    async def restore(self, digest: str) -> None:
        raise Refusal(Reason.SOURCE_NOT_FOUND, f"the store has no {digest}.")

    def close(self) -> None:
        self._copies.keep_only(())

    async def _copy(self, digest: str, peers: list[str]) -> None:
        async with self._seats:
            if not self._store.path(digest).exists():
                await self._admin.pull(peers, digest, self._store)


class BucketKeeper:
    """The local folder only stages artifacts on their way to the bucket or to pods."""

    def __init__(self, bucket: Bucket, store: Store, admin: AdminClient, changes: Changes) -> None:
        self._bucket = bucket
        self._store = store
        self._admin = admin
        self._holders: Holders = {}
        self._stored: set[str] = set()
        self._listing: Jobs[None, bool] = Jobs(changes)
        self._syncs: Jobs[str, None] = Jobs(changes)
        self._seats = asyncio.Semaphore(_COPIES_AT_ONCE)
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._sweeper = asyncio.create_task(self._sweep())

    def keep_only(self, holders: Holders) -> None:
        self._holders = holders
        if self._listing.ensure(None, self._list) is not True:
            return
        lacking = {digest for digest in holders.keys() - self._stored if holders[digest]}
        astray = lacking | (self._stored - holders.keys())
        jobs = self._syncs.all.items()
        self._syncs.keep_only(
            {d for d, job in jobs if job.running or (job.outcome and d in astray)}
        )
        for digest in astray:
            self._syncs.ensure(digest, functools.partial(self._sync, digest))

    async def save(self, digest: str) -> None:
        try:
            async with self._turn(digest):
                await self._bucket.upload(digest, self._store)
        except Refusal as refusal:
            message = f"the artifact could not be stored: {refusal.message}"
            raise Refusal(Reason.LOAD_FAILED, message, retry=True) from refusal
        self._stored.add(digest)

    async def restore(self, digest: str) -> None:
        try:
            await self._bucket.download(digest, self._store)
        except Refusal as refusal:
            if refusal.reason in (Reason.SOURCE_NOT_FOUND, Reason.DIGEST_MISMATCH):
                self._stored.discard(digest)
                raise Refusal(Reason.SOURCE_NOT_FOUND, refusal.message) from refusal
            message = f"the artifact store cannot be read: {refusal.message}"
            raise Refusal(Reason.LOAD_FAILED, message, retry=True) from refusal

    def close(self) -> None:
        self._sweeper.cancel()
        self._listing.keep_only(())
        self._syncs.keep_only(())

    def _turn(self, digest: str) -> asyncio.Lock:
        """So that a removal never overtakes an upload."""
        return self._turns.setdefault(digest, asyncio.Lock())

    async def _list(self) -> bool:
        with _logged_and_retried():
            self._stored |= await self._bucket.digests()
        return True

    async def _sync(self, digest: str) -> None:
        async with self._seats, self._turn(digest):
            with _logged_and_retried():
                if digest not in self._holders:
                    await self._bucket.remove(digest)
                    self._stored.discard(digest)
                elif digest not in self._stored:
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


@contextlib.contextmanager
def _logged_and_retried() -> Iterator[None]:
    """No object's status shows such a fault, and its remedy changes none of our inputs."""
    try:
        yield
    except Refusal as refusal:
        log.warning("The artifact store is not up to date: %s", refusal.message)
        raise Refusal(refusal.reason, refusal.message, retry=True) from refusal
