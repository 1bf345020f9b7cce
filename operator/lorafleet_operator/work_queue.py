"""What the next passes look at. A change goes first, and bulk work waits until there is room."""

import asyncio
import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from lorafleet_fleet.cluster.changes import Changes

_AT_ONCE = 16  # jobs: enough to fill the cores, and few enough that a change finds no queue
_SLOW_SECONDS = 2.0  # after which a job is taken to be waiting for someone else


class Pace:
    """Counts the jobs that keep this process busy."""

    def __init__(self) -> None:
        self._begun: dict[object, float] = {}

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._begun[job := object()] = asyncio.get_running_loop().time()
        try:
            yield
        finally:
            del self._begun[job]

    @property
    def is_busy(self) -> bool:
        return self.room() < _AT_ONCE // 2

    def room(self) -> int:
        since = asyncio.get_running_loop().time() - _SLOW_SECONDS
        latest = itertools.islice(reversed(self._begun.values()), _AT_ONCE)
        return _AT_ONCE - sum(begun > since for begun in latest)


@dataclass
class Batch:
    """Dicts keep the order of arrival, where sets would not."""

    uids: dict[str, None] = field(default_factory=dict)
    digests: dict[str, None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.uids or self.digests)


class Agenda:
    def __init__(self, changes: Changes) -> None:
        self.pace = Pace()
        self._changes = changes
        self._due = Batch()
        self._sweep: OrderedDict[str, None] = OrderedDict()
        self._strays: OrderedDict[str, None] = OrderedDict()
        self._lines: dict[str, OrderedDict[str, None]] = {}  # by namespace; the next is first

    def wake(self, uid: str) -> None:
        self._due.uids[uid] = None
        self._changes.notify()

    def wake_digest(self, digest: str) -> None:
        self._due.digests[digest] = None
        self._changes.notify()

    def sweep(self, uids: Iterable[str]) -> None:
        """For objects that may need repair. One that is waiting keeps its place."""
        self._sweep.update(dict.fromkeys(uids))
        self._changes.notify()

    def sweep_digests(self, digests: Iterable[str]) -> None:
        self._strays.update(dict.fromkeys(digests))
        self._changes.notify()

    def line_up(self, namespace: str, uid: str) -> None:
        """For an object that serves nothing yet. The namespaces take turns."""
        self._lines.setdefault(namespace, OrderedDict())[uid] = None
        self._changes.notify()

    @property
    def has_backlog(self) -> bool:
        return bool(self._sweep or self._strays or self._lines)

    def take_due(self) -> Batch:
        due, self._due = self._due, Batch()
        return due

    def take_backlog(self) -> Batch:
        """Repair comes first, but never starves the rest."""
        batch, room = Batch(), self.pace.room()
        for queue, taken in ((self._sweep, batch.uids), (self._strays, batch.digests)):
            count = min(room, len(queue))
            taken.update(queue.popitem(last=False) for _ in range(count))
            room = room and max(1, room - count)
        while room and self._lines:
            line = self._lines.pop(namespace := next(iter(self._lines)))
            batch.uids[line.popitem(last=False)[0]] = None
            if line:
                self._lines[namespace] = line
            room -= 1
        return batch
