"""Change notification, so that tasks never poll, and never look at what has stayed the same."""

import asyncio
import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TypeVar

V = TypeVar("V")

_DELETED_KEYS_KEPT = 1000  # at the least, for readers that lag


class Changes:
    """Counts changes, and lets tasks wait for the next one."""

    def __init__(self) -> None:
        self.count = 0
        self._event = asyncio.Event()

    def notify(self) -> None:
        """Counts a change, and wakes every waiting task."""
        self.count += 1
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seen: int, seconds: float | None = None) -> None:
        """Returns once the count is past `seen`, or the time is up."""
        if self.count == seen:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):  # `wait_for` can swallow a cancellation
                    await self._event.wait()


class Tracked(MutableMapping[str, V]):
    """A dict that notifies `changes`, and tells each reader which keys have changed."""

    def __init__(self, changes: Changes) -> None:
        self.version = 0  # the count at its own last change; others may share `changes`
        self._changes = changes
        self._items: dict[str, V] = {}
        self._marks: OrderedDict[str, int] = OrderedDict()  # the count at each key's last change
        self._forgotten = 0  # the latest count whose mark has been dropped

    def since(self, count: int) -> list[str] | None:
        """The keys that were set or deleted after that count, or None if it is too long ago."""
        if count < self._forgotten:
            return None
        newer = itertools.takewhile(lambda key: self._marks[key] > count, reversed(self._marks))
        return list(newer)[::-1]

    def put(self, key: str, value: V | None) -> None:
        """Sets a key, or deletes it if the value is None."""
        if value is None:
            self.pop(key, None)
        else:
            self[key] = value

    def replace(self, items: Mapping[str, V]) -> None:
        """Makes the dict equal to `items`. Only the keys that differ count as changed."""
        for key in [key for key in self._items if key not in items]:
            del self[key]
        self.update(items)

    def __setitem__(self, key: str, value: V) -> None:
        if key not in self._items or self._items[key] != value:
            self._items[key] = value
            self._mark(key)

    def __delitem__(self, key: str) -> None:
        del self._items[key]
        self._mark(key)

    def __getitem__(self, key: str) -> V:
        return self._items[key]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def _mark(self, key: str) -> None:
        self._changes.notify()
        self.version = self._marks[key] = self._changes.count
        self._marks.move_to_end(key)
        while len(self._marks) > 2 * len(self._items) + _DELETED_KEYS_KEPT:
            _, self._forgotten = self._marks.popitem(last=False)
