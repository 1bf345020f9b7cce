"""Decode steps as CUDA graphs: one for each size of batch, with and without adapters.

A graph has fixed shapes and addresses, so the tensors of its `ForwardBatch` are views of one
buffer, which one copy fills. Padding rows have no chunk and no cache slot, so they touch nothing.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    CHUNK_TOKENS,
    NO_SLOT,
    AttentionBatch,
    LoraBatch,
    LoraWeights,
    PagedSequences,
    adapter_chunks,
)
from lorafleet_kernels.transfer import staged
from lorafleet_server.engine.cache.layout import CacheLayout
from lorafleet_server.engine.execution.batch_builder import FindAdapter, adapter_runs, token_rows
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.models.batch import ForwardBatch, Span
from lorafleet_server.models.interface import Cache, Model

MOST_ROWS = 512  # beyond it, launches are a small part of a step
MOST_RANK = 1024  # which sizes a graph's scratch memory; a higher one runs eagerly


def can_capture(model: Model, layout: CacheLayout, settings: EngineSettings) -> bool:
    """Whether graphs are to be used. A state lies in Python objects, which no graph can follow."""
    allowed = model.capturable and not layout.has_state and not settings.enforce_eager
    return allowed and model.kernels.capture is not None


def batch_sizes(most: int) -> list[int]:
    """The numbers of rows that get a graph. A step is padded to the next."""
    most = min(most, MOST_ROWS)
    sizes = (1, 4, 8, 16, 24, 32, 48, *range(64, most, 32))
    return [*(size for size in sizes if size < most), most]


class DecodeGraphs:
    """Captures the model's forward pass and its head, and replays them."""

    def __init__(
        self,
        model: Model,
        layout: CacheLayout,
        weights: LoraWeights,
        cache: Cache,
        most_rows: int,
        context: int,
    ) -> None:
        self.sizes = batch_sizes(most_rows)
        self._model = model
        self._group_of = layout.group_of
        self._weights = weights
        self._cache = cache
        self._context = context
        top, groups, kernels = self.sizes[-1], len(layout.windows), model.kernels
        # Of tokens, adapters' chunks, and each cache group's attention chunks and cache slots.
        self._widths = (4, 3, *(4, 1) * groups)
        # Each table starts at a multiple of 16 bytes, or Triton would compile for it again.
        room = top + -top % 4
        self._starts = [0, *itertools.accumulate(room * width for width in self._widths)]
        length = self._starts[-1] + groups * top * -(-context // BLOCK_TOKENS)
        self._buffer = torch.zeros(length, dtype=torch.int32, device=kernels.device)
        for slots in self._tables(self._buffer, top)[3::2]:
            slots.fill_(NO_SLOT)  # a capture's trial run is all padding
        self._logits = torch.empty(top, model.spec.vocab_size, device=kernels.device)
        assert kernels.capture
        # The largest first, so that the others fit in its memory.
        self._graphs = {
            (size, adapted): kernels.capture(functools.partial(self._forward, size, adapted))
            for size in reversed(self.sizes)
            for adapted in (True, False)
        }

    def covers(self, spans: Sequence[Span], find: FindAdapter) -> bool:
        """Whether every span decodes, with an adapter that the kernels' tables hold whole."""
        if len(spans) > self.sizes[-1] or not all(
            len(s.tokens) == s.output_count == 1 for s in spans
        ):
            return False
        bindings = (find(digest)[1] for digest in {span.adapter for span in spans} if digest)
        return not any(b.overrides or b.vocab_size or b.max_rank > MOST_RANK for b in bindings)

    def run(self, spans: Sequence[Span], find: FindAdapter) -> Tensor:
        """Replays a step that it `covers`. The next run overwrites the logits."""
        count = len(spans)
        size = next(size for size in self.sizes if size >= count)
        used = sum(len(table) for span in spans for table in span.blocks)
        host = torch.zeros(self._starts[-1] + used, dtype=torch.int32)
        rows, adapters, *by_group, block_tables = map(Tensor.numpy, self._tables(host, size))
        rows[:count] = token_rows(spans)
        runs = adapter_runs(spans, [1] * count, find)
        if chunks := adapter_chunks([run[:2] for run in runs], CHUNK_TOKENS):
            adapters[: len(chunks)] = chunks
        blocks: list[int] = []
        for group, (attention, slots) in enumerate(zip(by_group[::2], by_group[1::2], strict=True)):
            described, written = [], []
            for row, span in enumerate(spans):
                table, (index, offset) = span.blocks[group], divmod(span.start, BLOCK_TOKENS)
                described.append((row, 1, span.start, len(blocks)))
                written.append(table[index] * BLOCK_TOKENS + offset)
                blocks += table
            attention[:count], slots[:count, 0], slots[count:] = described, written, NO_SLOT
        block_tables[:, 0] = blocks
        filled = staged(host, self._buffer.device)
        self._buffer[: len(host)].copy_(filled, non_blocking=True)
        self._graphs[size, bool(chunks)]()
        return self._logits[:count]

    def _tables(self, buffer: Tensor, size: int) -> list[Tensor]:
        """Block tables come last and end to end, as one column: a chunk names its first row."""
        starts, widths = self._starts, self._widths
        ends = [start + size * width for start, width in zip(starts[:-1], widths, strict=True)]
        parts = zip(starts, [*ends, len(buffer)], [*widths, 1], strict=True)
        return [buffer[start:end].view(-1, width) for start, end, width in parts]

    def _forward(self, size: int, adapted: bool) -> None:
        rows, chunks, *by_group, block_tables = self._tables(self._buffer, size)
        adapters = AdapterBatch(LoraBatch(self._weights, chunks, MOST_RANK) if adapted else None)
        paged = PagedSequences((), block_tables[:, 0], np.empty(0, np.int32))
        attention = [
            AttentionBatch(described, paged, slots[:, 0], self._context)
            for described, slots in zip(by_group[::2], by_group[1::2], strict=True)
        ]
        batch = ForwardBatch(
            spans=(),  # a replay runs no Python, so a capturable model does not read them
            token_ids=rows[:, 0].long(),
            positions=rows[:, 1:],
            attention=[None if group is None else attention[group] for group in self._group_of],
            adapters=adapters,
            output_rows=torch.arange(size, device=rows.device),
            output_adapters=adapters,
        )
        hidden = self._model.forward(batch, self._cache)
        self._logits[:size].copy_(self._model.head(hidden, batch))
