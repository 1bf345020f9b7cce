"""Copies the leader's batches to a follower, with only the tokens that it has not been told."""

from array import array
from typing import NamedTuple

from lorafleet_server.engine.request import Request, Sampling, Token
from lorafleet_server.engine.scheduling.scheduler import Batch
from lorafleet_server.engine.scheduling.sequence import Sequence

_UNSTEERED = Sampling(max_tokens=1)  # a follower's tokens are thrown away


class Entry(NamedTuple):
    id: int
    request: Request | None  # unless it was in the last batch
    new_tokens: "array[int]"
    computed: int
    to_compute: int
    blocks: list[int]
    scored: int  # which decides the rows that the last layer keeps


class BatchWriter:
    def __init__(self) -> None:
        self._told: dict[Sequence, int] = {}  # how many tokens

    def write(self, batch: Batch) -> list[Entry]:
        entries = []
        for s, count in batch.items():
            own, request = s.request, None
            if s not in self._told:
                request = Request(
                    id=own.id, prompt=own.prompt, sampling=_UNSTEERED, adapter=own.adapter
                )
            new = s.tokens[self._told.get(s, len(own.prompt)) :]
            entries.append(Entry(own.id, request, new, s.computed, count, s.blocks, len(s.scored)))
        self._told = {sequence: len(sequence.tokens) for sequence in batch}
        return entries


class BatchReader:
    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}

    def read(self, entries: list[Entry]) -> Batch:
        batch = {}
        for entry in entries:
            sequence = Sequence(entry.request, "") if entry.request else self._sequences[entry.id]
            sequence.tokens += entry.new_tokens
            sequence.computed, sequence.blocks = entry.computed, entry.blocks
            sequence.scored = [Token(0)] * entry.scored
            batch[sequence] = entry.to_compute
        self._sequences = {sequence.request.id: sequence for sequence in batch}
        return batch
