"""The requests that wait, in one line for each adapter. No tensors here."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from lorafleet_server.engine.scheduling.sequence import Sequence


@dataclass(eq=False)
class Line:
    adapter: str | None
    urgent: bool  # probes have lines of their own
    since: int  # when it was formed, or last moved
    sequences: deque[Sequence] = field(default_factory=deque)


class Lines:
    def __init__(self) -> None:
        self._lines: dict[tuple[str | None, bool], Line] = {}
        self._clock = itertools.count()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Line]:
        return iter(self._lines.values())

    def append(self, sequence: Sequence) -> None:
        sequence.ticket = next(self._clock)
        self._line_for(sequence).sequences.append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        self._line_for(sequence).sequences.appendleft(sequence)

    def advance(self, line: Line) -> None:
        """Its first has started, so that its next one's turn comes after the other lines'."""
        line.since = next(self._clock)
        self.remove(line.sequences[0])

    def remove(self, sequence: Sequence) -> None:
        key = sequence.request.adapter, sequence.request.urgent
        self._lines[key].sequences.remove(sequence)
        self._length -= 1
        if not self._lines[key].sequences:
            del self._lines[key]

    def _line_for(self, sequence: Sequence) -> Line:
        key = sequence.request.adapter, sequence.request.urgent
        if key not in self._lines:
            self._lines[key] = Line(*key, next(self._clock))
        self._length += 1
        return self._lines[key]
