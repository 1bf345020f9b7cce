"""Keeps a pod's artifacts within its disk budget."""

import contextlib
import logging
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.storage.store import Store
from lorafleet_fleet.cluster.changes import Changes

log = logging.getLogger(__name__)


def no_room(size: int, room: int) -> Refusal:
    """The refusal of an adapter that does not fit."""
    message = f"the adapter has {size:,} bytes, and the disk {max(room, 0):,} free."
    return Refusal(Reason.INSUFFICIENT_CAPACITY, message)


class Disk:
    """Counts the bytes of the artifacts that are stored, arriving, or could not be deleted.

    `evict` is called to make room. It drops one cached copy, and says whether there was one.
    """

    def __init__(
        self, store: Store, budget: int | None, evict: Callable[[], bool] = lambda: False
    ) -> None:
        free = shutil.disk_usage(store.folder).free
        self.budget = min(budget or free // 2, free)  # a node's disk is shared
        self._used = 0
        self.store = store
        self._evict = evict
        self._sizes: dict[str, int] = {}
        self._undeleted: set[str] = set()
        self._arriving = 0
        self._arrived = Changes()

    def count(self, digest: str) -> int:
        """Counts a file that is in the store, if it is new, and returns its size."""
        self._undeleted.discard(digest)
        if digest not in self._sizes:
            self._sizes[digest] = self.store.path(digest).stat().st_size
            self._used += self._sizes[digest]
        return self._sizes[digest]

    def delete(self, digest: str) -> None:
        """Deletes a file. If that fails it still counts, and is tried again when room is needed."""
        try:
            self.store.remove(digest)
        except OSError as error:
            if digest not in self._undeleted:
                log.warning("Cannot delete %s: %s", digest, error)
            self._undeleted.add(digest)
        else:
            self._undeleted.discard(digest)
            self._used -= self._sizes.pop(digest, 0)

    def keep(self, digest: str) -> None:
        """Cancels a pending deletion, since the file is wanted again."""
        self._undeleted.discard(digest)

    @contextlib.contextmanager
    def download(self, room: Callable[[], int]) -> Iterator[Store]:
        """A store that refuses a download above `room`, or the budget, before it is written."""
        taken = 0

        def expect(size: int) -> None:
            nonlocal taken
            self._arriving -= taken  # reserved for an earlier peer, which failed
            taken = 0
            if size > room() or not self._make_room(size):
                raise no_room(size, min(room(), self._free))
            self._arriving += (taken := size)

        try:
            yield _LimitedStore(self.store.folder, expect)
        finally:
            self._release(taken)

    @contextlib.asynccontextmanager
    async def writing(self, estimate: int, room: Callable[[], int]) -> AsyncIterator[None]:
        """Reserves room for an artifact that validation is about to write.

        Its exact size is known only once it is written. So one that may not fit beside others that
        are arriving waits for them, and is then tried alone.
        """
        while self._arriving and estimate > min(self._free, room() - self._arriving):
            await self._arrived.wait(self._arrived.count)
        if estimate <= room():
            self._make_room(estimate)
        self._arriving += estimate
        try:
            yield
        finally:
            self._release(estimate)

    @property
    def _free(self) -> int:
        return self.budget - self._used - self._arriving

    def _make_room(self, size: int) -> bool:
        if size > self._free:
            for digest in list(self._undeleted):
                self.delete(digest)
        while size > self._free and self._evict():
            pass
        return size <= self._free

    def _release(self, size: int) -> None:
        self._arriving -= size
        self._arrived.notify()


class _LimitedStore(Store):
    def __init__(self, folder: Path, expect: Callable[[int], None]) -> None:
        super().__init__(folder)
        self._expect = expect

    def expect(self, size: int) -> None:
        self._expect(size)
