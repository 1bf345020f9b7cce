"""Puts a step's spans on the device, as the `ForwardBatch` that a model is given."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.tables import LoraWeights, PagedSequences
from lorafleet_kernels.transfer import upload
from lorafleet_server.engine.cache.layout import CacheLayout
from lorafleet_server.lora.batch import AdapterBatch, AdapterRun, Binding
from lorafleet_server.models.batch import ForwardBatch, Span

FindAdapter = Callable[[str], tuple[int, Binding]]  # from a digest to its slot and its binding


@dataclass(frozen=True)
class BatchBuilder:
    """Makes the batch of an eager step, with tensors of its own."""

    kernels: Kernels
    layout: CacheLayout
    weights: LoraWeights
    find_adapter: FindAdapter

    def build(self, spans: Sequence[Span]) -> ForwardBatch:
        """The spans' tokens end to end, with the tables that the kernels read."""
        kernels, counts = self.kernels, [len(span.tokens) for span in spans]
        rows = upload(token_rows(spans), kernels.device)
        by_group = [
            kernels.plan_attention(
                PagedSequences.of(
                    [(s.start, len(s.tokens), s.blocks[group]) for s in spans], kernels.device
                )
            )
            for group in range(len(self.layout.windows))
        ]
        outputs = [span.output_count for span in spans]
        output_rows = [
            row
            for end, count in zip(itertools.accumulate(counts), outputs, strict=True)
            for row in range(end - count, end)
        ]
        adapters = self._adapters(spans, counts)
        return ForwardBatch(
            spans=spans,
            token_ids=rows[:, 0].contiguous(),
            positions=rows[:, 1:],
            attention=[None if g is None else by_group[g] for g in self.layout.group_of],
            adapters=adapters,
            output_rows=upload(output_rows, kernels.device, torch.int64),
            output_adapters=adapters if outputs == counts else self._adapters(spans, outputs),
        )

    def _adapters(self, spans: Sequence[Span], counts: Sequence[int]) -> AdapterBatch:
        runs = adapter_runs(spans, counts, self.find_adapter)
        return AdapterBatch.of(runs, self.weights, self.kernels)


def token_rows(spans: Iterable[Span]) -> list[tuple[int, int, int, int]]:
    """For each token, its id and then its row of `ForwardBatch.positions`."""
    return [
        (token, position, span.prompt_length, span.length)
        for span in spans
        for position, token in enumerate(span.tokens, span.start)
    ]


def adapter_runs(
    spans: Sequence[Span], counts: Sequence[int], find: FindAdapter
) -> list[AdapterRun]:
    """Joins neighbours with the same adapter, given how many rows each span has."""
    rows = ((span.adapter, count) for span, count in zip(spans, counts, strict=True) if count)
    return [
        AdapterRun(sum(count for _, count in run), *(find(digest) if digest else (None, None)))
        for digest, run in itertools.groupby(rows, key=lambda row: row[0])
    ]
