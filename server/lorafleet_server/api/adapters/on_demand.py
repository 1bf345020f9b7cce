"""The adapters that a pod caches because a router asked, and not because the operator pins them."""

import asyncio
from collections.abc import Iterator

from lorafleet_fleet.cluster.changes import Changes
from lorafleet_server.api.adapters.copies import LocalCopies

CACHE_SECONDS = 300.0  # that a cached copy outlasts its last request


class OnDemandCache:
    """A set of digests that each hold a reference, until they are idle or their room is needed."""

    def __init__(self, copies: LocalCopies, changes: Changes) -> None:
        self.total_bytes = 0
        self._copies = copies
        self._changes = changes
        self._timers: dict[str, asyncio.TimerHandle] = {}  # least recently used first

    def __contains__(self, digest: object) -> bool:
        return digest in self._timers

    def __iter__(self) -> Iterator[str]:
        return iter(self._timers)

    def touch(self, digest: str) -> None:
        """Adds a loaded adapter, or marks it as just used."""
        if timer := self._timers.pop(digest, None):
            timer.cancel()
        else:
            self._copies.acquire(digest)
            self.total_bytes += self._copies.size(digest)
        loop = asyncio.get_running_loop()
        self._timers[digest] = loop.call_later(CACHE_SECONDS, self.remove, digest)
        self._changes.notify()

    def remove(self, digest: str) -> None:
        """Drops an adapter from the cache, if it is there."""
        if timer := self._timers.pop(digest, None):
            timer.cancel()
            self.total_bytes -= self._copies.size(digest)
            self._changes.notify()
            self._copies.release(digest)

    def evict(self) -> bool:
        """Drops the least recently used adapter. Returns False if the cache was empty."""
        if digest := next(iter(self._timers), None):
            self.remove(digest)
        return digest is not None
