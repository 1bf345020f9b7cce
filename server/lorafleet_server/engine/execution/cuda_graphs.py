"""Decode steps as captured graphs: one for each size of batch, with and without adapters.

A graph has fixed shapes and addresses. All that changes from step to step lies in one buffer,
which one copy fills. Rows beyond the batch have no chunk and no cache slot, so they touch nothing.
"""

import functools
import itertools

import torch
from torch import Tensor

from lorafleet_kernels.interface import Capture
from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    CHUNK_TOKENS,
    NO_SLOT,
    AttentionBatch,
    LoraBatch,
    LoraWeights,
    adapter_chunks,
)
from lorafleet_kernels.transfer import staged
from lorafleet_server.engine.execution.work import Work
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.interface import Cache, Model

MOST_ROWS = 512  # beyond it, launches are a small part of a step
MOST_RANK = 1024  # which sizes a graph's scratch memory; a higher one runs eagerly
_WIDTHS = (4, 4, 3, 1)  # of rows, attention's chunks, adapters' chunks and cache slots


def batch_sizes(most: int) -> list[int]:
    most = min(most, MOST_ROWS)
    sizes = (1, 4, 8, 16, 24, 32, 48, *range(64, most, 32))
    return [*(size for size in sizes if size < most), most]


class Replays:
    def __init__(
        self,
        model: Model,
        weights: LoraWeights,
        caches: Cache,
        capture: Capture,
        most_rows: int,
        context: int,
    ) -> None:
        self.sizes = batch_sizes(most_rows)
        self._model = model
        self._weights = weights
        self._caches = caches
        self._context = context
        top, device = self.sizes[-1], model.kernels.device
        # Each table starts at a multiple of 16 bytes, or Triton would compile for it again.
        room = top + -top % 4
        self._starts = [0, *itertools.accumulate(room * width for width in _WIDTHS)]
        length = self._starts[-1] + top * -(-context // BLOCK_TOKENS)
        self._buffer = torch.zeros(length, dtype=torch.int32, device=device)
        self._tables(self._buffer, top)[3].fill_(NO_SLOT)  # a capture's trial run is all padding
        self._logits = torch.empty(top, model.spec.vocab_size, device=device)
        # The largest first, so that the others fit in its memory.
        self._graphs = {
            (size, adapted): capture(functools.partial(self._forward, size, adapted))
            for size in reversed(self.sizes)
            for adapted in (True, False)
        }

    def covers(self, work: Work) -> bool:
        decodes = len(work.rows) == len(work.spans) == len(work.kept) <= self.sizes[-1]
        bindings = [run.binding for run in work.grouping if run.binding]
        return decodes and not any(
            b.overrides or b.vocab_size or b.max_rank > MOST_RANK for b in bindings
        )

    def run(self, work: Work) -> Tensor:
        """Logits, which the next run overwrites."""
        count = len(work.rows)
        size = next(size for size in self.sizes if size >= count)
        ends = list(itertools.accumulate(len(blocks) for _, _, blocks in work.spans))
        host = torch.zeros(self._starts[-1] + ends[-1], dtype=torch.int32)
        rows, attention, adapters, slots, tables = map(Tensor.numpy, self._tables(host, size))
        rows[:count], slots[count:] = work.rows, NO_SLOT
        attention[:count] = [
            (row, 1, position, end - len(blocks))
            for row, (end, (position, _, blocks)) in enumerate(zip(ends, work.spans, strict=True))
        ]
        slots[:count, 0] = [
            blocks[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS
            for position, _, blocks in work.spans
        ]
        tables[:, 0] = list(itertools.chain.from_iterable(blocks for _, _, blocks in work.spans))
        if chunks := adapter_chunks([run[:2] for run in work.grouping], CHUNK_TOKENS):
            adapters[: len(chunks)] = chunks
        filled = staged(host, self._buffer.device)
        self._buffer[: len(host)].copy_(filled, non_blocking=True)
        self._graphs[size, bool(chunks)]()
        return self._logits[:count]

    def _tables(self, buffer: Tensor, size: int) -> list[Tensor]:
        """Block tables come last and end to end, as one column: a chunk names its first row."""
        starts = self._starts
        ends = [start + size * width for start, width in zip(starts[:-1], _WIDTHS, strict=True)]
        spans = zip(starts, [*ends, len(buffer)], [*_WIDTHS, 1], strict=True)
        return [buffer[start:end].view(-1, width) for start, end, width in spans]

    def _forward(self, size: int, adapted: bool) -> None:
        rows, attention, chunks, slots, tables = self._tables(self._buffer, size)
        adapters = AdapterBatch(LoraBatch(self._weights, chunks, MOST_RANK) if adapted else None)
        paged = AttentionBatch(attention, tables, slots[:, 0], self._context)
        step = ForwardBatch(
            spans=(),
            token_ids=rows[:, 0].long(),
            positions=rows[:, 1:],
            attention=[paged] * len(self._caches),
            adapters=adapters,
            output_rows=torch.arange(size, device=rows.device),
            output_adapters=adapters,
        )
        hidden = self._model.forward(step, self._caches)
        self._logits[:size].copy_(self._model.head(hidden, step))
