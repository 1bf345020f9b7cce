"""The running sequences' block tables, which stay on the device. A step brings only what is new."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lorafleet_kernels.selftest import KernelMismatch
from lorafleet_kernels.tables import BLOCK_TOKENS, PagedSequences, TableWriter
from lorafleet_server.models.batch import Span

# By request id, the blocks that follow those already held, for each cache group.
NewBlocks = Mapping[int, Sequence[Sequence[int]]]

_FIRST = 1  # entry 0 is no table's, so that a graph's padding can write to it


class BlockTables:
    """One flat tensor with room for the longest table of each sequence and cache group.

    A sequence's tables only grow, until `forget`. Blocks that a window has passed stay in them,
    since no kernel reads those.
    """

    def __init__(self, sequences: int, groups: int, context: int, device: torch.device) -> None:
        self.sequences = sequences
        self.context = context
        self.copies_whole = False  # the plain way, if writing single entries has failed its check
        self._groups = groups
        self._width = -(-context // BLOCK_TOKENS)
        self._host = np.zeros(_FIRST + sequences * groups * self._width, np.int32)
        self._tables = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self._free = [_FIRST + n * groups * self._width for n in range(sequences)]
        self._offsets: dict[int, int] = {}  # by request id, that of its first group's table
        self._lengths: dict[int, int] = {}  # by request id, in blocks

    def missing(self, spans: Sequence[Span]) -> NewBlocks:
        """The blocks that a step reaches and the tables lack."""
        new = {}
        for span in spans:
            held = self._lengths.get(span.request_id, 0)
            if (reached := -(-(span.start + len(span.tokens)) // BLOCK_TOKENS)) > held:
                new[span.request_id] = [table[held:reached] for table in span.blocks]
        return new

    def extend(self, new: NewBlocks) -> list[int]:
        """Adds blocks on the host. Returns the entries that the device has yet to be given."""
        entries: list[int] = []
        for request_id, by_group in new.items():
            if request_id not in self._offsets:
                self._offsets[request_id] = self._free.pop()
            held = self._lengths.get(request_id, 0)
            for group, blocks in enumerate(by_group):
                assert held + len(blocks) <= self._width, "a sequence is longer than the context"
                start = self._offsets[request_id] + group * self._width + held
                self._host[start : start + len(blocks)] = blocks
                entries += range(start, start + len(blocks))
                self._lengths[request_id] = held + len(blocks)
        return entries

    def forget(self, request_id: int) -> None:
        """Frees a sequence's tables."""
        if request_id in self._offsets:
            self._free.append(self._offsets.pop(request_id))
            self._lengths.pop(request_id, None)

    def paged(self, spans: Sequence[Span]) -> list[PagedSequences]:
        """A step's sequences as the kernels plan them, for each cache group."""
        return [
            PagedSequences(
                [(s.start, len(s.tokens), self._offsets[s.request_id] + shift) for s in spans],
                self._tables,
                self._host,
            )
            for shift in range(0, self._groups * self._width, self._width)
        ]

    def upload(self, entries: list[int]) -> None:
        """Brings entries to the device now."""
        if entries and self.copies_whole:
            self._tables.copy_(torch.from_numpy(self._host))
        elif entries:
            self.write(TableWriter(self._tables.device).put(self._changes(entries), 2))

    def plan(self, entries: list[int], writer: TableWriter) -> Tensor:
        """Puts entries among a graph's tables, for it to `write`."""
        assert writer.bucket
        most = self._groups * (writer.bucket.most_chunks(BLOCK_TOKENS) + writer.bucket.sequences)
        if len(entries) > most or self.copies_whole:  # a cached prefix comes all at once
            self.upload(entries)
            entries = []
        return writer.put(self._changes(entries), 2, most)

    def write(self, changes: Tensor) -> None:
        """Applies rows of an entry and its block, on the device."""
        self._tables.index_put_((changes[:, 0],), changes[:, 1])

    def check(self) -> None:
        """Raises unless single entries reach the device as a whole copy would. It must be empty."""
        try:
            for first in range(min(2, self._width)):
                self.upload(self.extend({0: [[1 + first + 2 * n] for n in range(self._groups)]}))
        finally:
            self.forget(0)
        if not torch.equal(self._tables, torch.from_numpy(self._host).to(self._tables.device)):
            raise KernelMismatch("the device's block tables differ from the host's")

    def _changes(self, entries: list[int]) -> np.ndarray:
        return np.array((entries, self._host[entries]), np.int32).T
