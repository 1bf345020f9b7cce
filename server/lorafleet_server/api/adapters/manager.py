"""The adapters that this pod offers. One is offered only after it has generated a token here.

A digest stays while the operator pins it, a loaded name leads to it, it is cached for a router, or
a request is using it.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from fastapi import Request

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.pipeline import Pipeline, Prepared
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.fetching import fetched
from lorafleet_adapters.sources.files import weights_in
from lorafleet_adapters.sources.location import Fetched, trusted_source
from lorafleet_adapters.storage.store import Store
from lorafleet_fleet import logs
from lorafleet_fleet.admin.client import AdminClient
from lorafleet_fleet.admin.messages import Base, PinRequest, Usage
from lorafleet_fleet.cluster.changes import Changes, Tracked
from lorafleet_fleet.serving.replies import BASE_DIGEST, DIGEST_HEADER, POD_HEADER
from lorafleet_fleet.serving.web import ApiError
from lorafleet_server.api.adapters.disk import Disk, no_room

log = logging.getLogger(__name__)

CACHE_SECONDS = 300.0  # that a cached copy outlasts its last request
_PINNED_SHARE, _CACHED_SHARE = 0.8, 0.15  # of the disk's budget


class Loader(Protocol):
    """An engine, as far as holding adapters goes."""

    async def add(self, digest: str, artifact: Path) -> None:
        """Makes it answer and generates a token through it, or raises a `Refusal`."""

    def remove(self, digest: str) -> None:
        """Called once no request uses it, and after an `add` that failed."""

    def usage(self) -> Usage: ...


class AdapterManager:
    def __init__(
        self,
        loader: Loader,
        store: Store,
        peers: AdminClient,
        base: BaseDescription,
        disk_bytes: int | None,
        aliases: Sequence[str] = (),
        max_model_len: int | None = None,
    ) -> None:
        self.pod = os.environ.get("POD_NAME") or None
        self.loader = loader
        self.store = store
        self.base = base
        self.summary = Base.of(base, aliases, max_model_len)
        self.loads: Counter[str] = Counter(ok=0)  # by outcome
        self.load_seconds = 0.0
        self.changes = Changes()  # to the inventory
        self.pin_changes = Changes()  # those that its readers are woken for: a new name can wait
        self.activity = Changes()  # to the requests or the cache
        self.requests = 0
        self.pins: Tracked[list[str]] = Tracked(self.changes)  # with the operator's names
        self.loaded: dict[str, str] = {}  # by name, from the load route or the command line
        self.cached: dict[str, asyncio.TimerHandle] = {}  # least recently used first
        self._peers = peers
        self._disk = Disk(store, disk_bytes, self._evict)
        self._sizes: dict[str, int] = {}  # of each digest that the loader has been given
        self._bytes = self._cached_bytes = 0  # of them all, and of those that are cached
        self._pinned_as: dict[str, str] = {}  # the digest of each name in `pins`
        self._users: Counter[str] = Counter()
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._names_loading: set[str] = set()

    @property
    def free_bytes(self) -> int:
        return int(self._disk.budget * _PINNED_SHARE) - self._bytes + self._cached_bytes

    def names(self) -> dict[str, str]:
        return self._pinned_as | self.loaded

    def models(self) -> dict[str, Base]:
        return dict.fromkeys([*self.summary.names, *self.names()], self.summary)

    def offers(self, digest: str) -> bool:
        return digest in self.pins or digest in self.cached or digest in self.loaded.values()

    async def resolve(self, name: str, request: Request, why_not: str = "") -> str | None:
        """The digest that a request is for, or None for the base."""
        logs.note(model=name[:300])
        # The router has resolved the name already; this pod's own names may lag.
        if digest := request.headers.get(DIGEST_HEADER):
            await self._peers.token.require(request)
            if self.pod and request.headers.get(POD_HEADER, self.pod) != self.pod:
                raise ApiError(421, "digest_not_held", f"{self.pod} has this address now.")
            if digest != BASE_DIGEST and not self.offers(digest):
                raise ApiError(421, "digest_not_held", f"{digest} is not on this pod.")
            return None if digest == BASE_DIGEST else digest
        if name in self.summary.names:
            return None
        if digest := self.loaded.get(name) or self._pinned_as.get(name):
            return digest
        raise ApiError.no_model(name, why_not)

    @contextlib.contextmanager
    def in_use(self, digest: str | None) -> Iterator[None]:
        """Counts a request, and keeps its adapter. Enter it with no await after `resolve`."""
        logs.note(digest=digest or BASE_DIGEST)
        self.requests += 1
        self.activity.notify()
        try:
            with self._using(digest) if digest else contextlib.nullcontext():
                if digest and digest in self.cached:
                    self._keep_cached(digest)
                yield
        finally:
            self.requests -= 1
            self.activity.notify()

    async def load(
        self, name: str, location: str, pipeline: Pipeline, inplace: bool = False
    ) -> None:
        """In place, the name moves only once the new adapter has answered."""
        taken = name in self.names() and not (inplace and name in self.loaded)
        if taken or name in self.summary.names or name in self._names_loading:
            remedy = "Set load_inplace" if name in self.loaded and not inplace else "Choose another"
            message = f"the name {name!r} is in use. {remedy}."
            raise Refusal(Reason.NAME_CONFLICT, message)
        self._names_loading.add(name)
        try:
            async with (
                fetched(trusted_source(location)) as files,
                self._stored(files, pipeline) as prepared,
            ):
                await self._bring(prepared.digest, [], to_keep=True)
                replaced, self.loaded[name] = self.loaded.get(name), prepared.digest
                self._uncache(prepared.digest)
                if replaced:
                    self._collect(replaced)
        finally:
            self._names_loading.remove(name)
        log.info("Loaded %r, of rank %d, as %s.", name, prepared.summary.rank, prepared.digest)
        for warning in prepared.summary.warnings:
            log.warning("%r: %s", name, warning)

    def unload(self, name: str) -> None:
        self._collect(self.loaded.pop(name))
        log.info("Unloaded %r.", name)

    async def pin(self, digest: str, request: PinRequest) -> None:
        with self._using(digest):
            await self._bring(digest, request.sources, to_keep=True)
            if digest not in self.pins:
                self.pin_changes.notify()
            self._forget_names(digest)
            for name in dict.fromkeys(request.names):
                if other := self._pinned_as.get(name):
                    self.pins[other] = [kept for kept in self.pins[other] if kept != name]
                self._pinned_as[name] = digest
            self.pins[digest] = list(dict.fromkeys(request.names))
            self._uncache(digest)
        self.changes.notify()

    def unpin(self, digest: str) -> None:
        self._forget_names(digest)
        self.pins.pop(digest, None)
        self._uncache(digest)
        self.changes.notify()
        self.pin_changes.notify()

    async def cache(self, digest: str, sources: Sequence[str]) -> None:
        """Takes a copy for a router, which goes when it is idle or its room is needed."""
        with self._using(digest):
            await self._bring(digest, sources, to_keep=False)
            if digest not in self.pins and digest not in self.loaded.values():
                self._keep_cached(digest)
        while self._cached_bytes > self._disk.budget * _CACHED_SHARE:
            self._evict()
        self.changes.notify()

    def discard(self, digest: str) -> None:
        """Stops offering a damaged copy. An operator then puts a good one back."""
        for name in [name for name, held in self.loaded.items() if held == digest]:
            log.error(
                "%r is NOT served any more: its file is damaged or gone. Load it again.", name
            )
            del self.loaded[name]
        self.unpin(digest)

    async def hand_over(self, seconds: float) -> None:
        """For a pod that is leaving. The operator unpins each digest once a peer holds it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.pins:
                    await self.changes.wait(self.changes.count)

    @contextlib.asynccontextmanager
    async def _stored(self, files: Fetched, pipeline: Pipeline) -> AsyncIterator[Prepared]:
        """Makes the artifact, and keeps its file for as long as the block lasts."""
        estimate = await asyncio.to_thread(_weights_bytes, files)
        async with self._disk.writing(estimate, lambda: self.free_bytes):
            while True:
                prepared = await pipeline.validate(files, self.base)
                with self._using(prepared.digest):
                    # The last user of the same digest may have let it go just after it was stored.
                    if self.store.path(prepared.digest).exists():
                        self._disk.hold(prepared.digest)
                        yield prepared
                        return

    async def _bring(self, digest: str, sources: Sequence[str], to_keep: bool) -> None:
        def room() -> int:
            return self.free_bytes if to_keep else int(self._disk.budget * _CACHED_SHARE)

        async with self._turns[digest]:  # so that it is pulled once, however many ask
            if not self.offers(digest) and not await asyncio.to_thread(self.store.holds, digest):
                with self._disk.download(room) as store:
                    await self._peers.pull(sources, digest, store)
            path, size = self.store.path(digest), self._disk.hold(digest)
            if size > room() and (digest not in self._sizes or digest in self.cached):
                raise no_room(size, room())
            if not self.offers(digest):
                self._bytes += size - self._sizes.get(digest, 0)
                self._sizes[digest] = size
                await self._add(digest, path)

    async def _add(self, digest: str, path: Path) -> None:
        begun = time.monotonic()
        try:
            await self.loader.add(digest, path)
        except Refusal as refusal:
            self.loads[refusal.reason] += 1
            raise
        self.loads["ok"] += 1
        self.load_seconds += time.monotonic() - begun

    def _forget_names(self, digest: str) -> None:
        for name in self.pins.get(digest, ()):
            del self._pinned_as[name]

    def _keep_cached(self, digest: str) -> None:
        if timer := self.cached.pop(digest, None):
            timer.cancel()
        else:
            self._cached_bytes += self._sizes[digest]
        loop = asyncio.get_running_loop()
        self.cached[digest] = loop.call_later(CACHE_SECONDS, self._uncache, digest)
        self.activity.notify()

    def _evict(self) -> bool:
        """Gives up the cached copy that was least recently used, if there is one."""
        if digest := next(iter(self.cached), None):
            self._uncache(digest)
        return digest is not None

    def _uncache(self, digest: str) -> None:
        if timer := self.cached.pop(digest, None):
            timer.cancel()
            self._cached_bytes -= self._sizes[digest]
            self.activity.notify()
        self._collect(digest)

    @contextlib.contextmanager
    def _using(self, digest: str) -> Iterator[None]:
        self._users[digest] += 1
        self._disk.keep(digest)
        try:
            yield
        finally:
            self._users[digest] -= 1
            self._collect(digest)

    def _collect(self, digest: str) -> None:
        if self._users[digest] or self.offers(digest):
            return
        del self._users[digest]
        self._turns.pop(digest, None)
        if digest in self._sizes:
            self._bytes -= self._sizes.pop(digest)
            self.loader.remove(digest)
            self.changes.notify()
        self._disk.delete(digest)


def _weights_bytes(files: Fetched) -> int:
    with contextlib.suppress(OSError):  # validation says what is wrong with them
        return weights_in(files.folder).stat().st_size
    return 0
