"""The requests that wait to run, in one queue for each adapter. No tensors here."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from lorafleet_server.engine.scheduling.sequence import Sequence


@dataclass(eq=False)
class WaitQueue:
    """One adapter's waiting requests, in arrival order."""

    adapter: str | None
    is_probe: bool  # probes have queues of their own
    since: int  # when it was made, or last moved, on the clock of `Sequence.arrival`
    sequences: deque[Sequence] = field(default_factory=deque)


class WaitQueues:
    """All the queues. Its length counts requests, and iterating gives the queues."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str | None, bool], WaitQueue] = {}
        self._clock = itertools.count()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[WaitQueue]:
        return iter(self._queues.values())

    def append(self, sequence: Sequence) -> None:
        """Adds a new arrival at the end of its queue."""
        sequence.arrival = next(self._clock)
        self._queue_for(sequence).sequences.append(sequence)
        self._length += 1

    def put_back(self, sequence: Sequence) -> None:
        """Adds a pre-empted request at the front of its queue."""
        self._queue_for(sequence).sequences.appendleft(sequence)
        self._length += 1

    def advance(self, queue: WaitQueue) -> None:
        """Removes its first request, which has started. Its next goes after the other queues'."""
        queue.since = next(self._clock)
        self.remove(queue.sequences[0])

    def remove(self, sequence: Sequence) -> None:
        """Takes a request out, wherever it stands."""
        key = sequence.request.adapter, sequence.request.is_probe
        self._queues[key].sequences.remove(sequence)
        self._length -= 1
        if not self._queues[key].sequences:
            del self._queues[key]

    def _queue_for(self, sequence: Sequence) -> WaitQueue:
        key = sequence.request.adapter, sequence.request.is_probe
        if key not in self._queues:
            self._queues[key] = WaitQueue(*key, next(self._clock))
        return self._queues[key]
