"""The adapters that an engine holds, and the reference count that decides when each one goes."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Protocol

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.pipeline import Pipeline, Prepared
from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources.location import Fetched
from lorafleet_fleet.admin.messages import Usage
from lorafleet_server.api.adapters.disk import Disk


class Loader(Protocol):
    """What a pod needs of an engine, ours or vLLM, to give it adapters."""

    async def add(self, digest: str, artifact: Path) -> None:
        """Loads an adapter and generates a token through it, or raises a `Refusal`."""

    def remove(self, digest: str) -> None:
        """Unloads an adapter, once no request uses it or after an `add` that failed."""

    def usage(self) -> Usage:
        """Which adapters are in the engine's memory, and how much of it they take."""


class LocalCopies:
    """Keeps an adapter in the engine, and its artifact on disk, while it has a reference.

    Each pin, name, cache entry and request holds one, and so does a load that is in progress.
    """

    def __init__(
        self, loader: Loader, disk: Disk, on_removal: Callable[[], None] = lambda: None
    ) -> None:
        self.total_bytes = 0  # of the artifacts that the loader has been given
        self.loads: Counter[str] = Counter(ok=0)  # by outcome
        self.load_seconds = 0.0
        self._loader = loader
        self._disk = disk
        self._on_removal = on_removal
        self._sizes: dict[str, int] = {}
        self._references: Counter[str] = Counter()
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def __contains__(self, digest: str) -> bool:
        return digest in self._sizes

    def size(self, digest: str) -> int:
        """The bytes of a loaded adapter's artifact."""
        return self._sizes[digest]

    def acquire(self, digest: str) -> None:
        """Takes a reference. The adapter need not be here yet."""
        self._references[digest] += 1
        self._disk.keep(digest)

    def release(self, digest: str) -> None:
        """Drops a reference. With the last, the adapter is unloaded and its file deleted."""
        self._references[digest] -= 1
        if self._references[digest]:
            return
        del self._references[digest]
        self._locks.pop(digest, None)
        if digest in self._sizes:
            self.total_bytes -= self._sizes.pop(digest)
            self._loader.remove(digest)
            self._on_removal()
        self._disk.delete(digest)

    @contextlib.contextmanager
    def reference(self, digest: str) -> Iterator[None]:
        """Holds a reference for the block."""
        self.acquire(digest)
        try:
            yield
        finally:
            self.release(digest)

    def lock(self, digest: str) -> asyncio.Lock:
        """The lock under which a holder of a reference pulls and loads the adapter."""
        return self._locks[digest]

    @contextlib.asynccontextmanager
    async def validated(
        self, files: Fetched, pipeline: Pipeline, base: BaseDescription
    ) -> AsyncIterator[Prepared]:
        """Makes an artifact of a source's files, and holds a reference to it for the block."""
        while True:
            prepared = await pipeline.validate(files, base)
            with self.reference(prepared.digest):
                # An earlier copy's last release may have deleted the file just after it was stored.
                if self._disk.store.path(prepared.digest).exists():
                    self._disk.count(prepared.digest)
                    yield prepared
                    return

    async def load(self, digest: str) -> None:
        """Gives a stored artifact to the engine, or raises a `Refusal`. Hold a reference to it."""
        size, begun = self._disk.count(digest), time.monotonic()
        self.total_bytes += size - self._sizes.get(digest, 0)
        self._sizes[digest] = size
        try:
            await self._loader.add(digest, self._disk.store.path(digest))
        except Refusal as refusal:
            self.loads[refusal.reason] += 1
            raise
        self.loads["ok"] += 1
        self.load_seconds += time.monotonic() - begun
