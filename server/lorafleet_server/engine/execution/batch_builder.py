"""Puts a step's spans on the device, as the `ForwardBatch` that a model is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.recurrent import Segment, plan_recurrent
from lorafleet_kernels.tables import LoraWeights, PagedSequences, TableWriter
from lorafleet_server.engine.cache.layout import CacheLayout
from lorafleet_server.lora.batch import AdapterBatch, AdapterRun, Binding
from lorafleet_server.models.batch import ForwardBatch, Span

FindAdapter = Callable[[str], tuple[int, Binding]]  # from a digest to its slot and its binding


@dataclass(frozen=True)
class BatchBuilder:
    """Makes the batch of a step, whether it runs eagerly or from a graph."""

    kernels: Kernels
    layout: CacheLayout
    weights: LoraWeights

    def build(
        self,
        spans: Sequence[Span],
        paged: Sequence[PagedSequences],
        find: FindAdapter,
        sampled: Tensor | None = None,
    ) -> ForwardBatch:
        """The batch of an eager step, with tensors of its own. `paged` is by cache group."""
        writer = TableWriter(self.kernels.device)
        return completed(self.plan(spans, paged, find, writer, writer), sampled)

    def plan(
        self,
        spans: Sequence[Span],
        paged: Sequence[PagedSequences],
        find: FindAdapter | None,
        writer: TableWriter,
        output_writer: TableWriter,
    ) -> ForwardBatch:
        """Writes a step's tables and launches nothing, so the batch has yet to be `completed`.

        `output_writer` takes the tables that have a row for each output. With no `find`, no table
        is written for adapters.
        """
        ids: list[int] = []
        positions: list[int] = []
        prompt_lengths: list[int] = []
        lengths: list[int] = []
        outputs: list[int] = []
        for span in spans:
            count = len(span.tokens)
            ids += span.tokens
            positions += range(span.start, span.start + count)
            prompt_lengths += [span.prompt_length] * count
            lengths += [span.length] * count
            outputs += range(len(ids) - span.output_count, len(ids))
        columns = np.array((ids, positions, prompt_lengths, lengths), np.int32)
        rows = writer.put(columns.T, 4, _most_rows(writer))
        output_rows = output_writer.put(outputs, 1, _most_rows(output_writer))
        by_group = [self.kernels.plan_attention(sequences, writer) for sequences in paged]
        adapters = output_adapters = AdapterBatch()
        if find:
            found = {name: find(name) for name in {span.adapter for span in spans} if name}
            runs = [
                AdapterRun(len(s.tokens), *found[s.adapter])
                if s.adapter
                else AdapterRun(len(s.tokens))
                for s in spans
            ]
            adapters = output_adapters = AdapterBatch.of(runs, self.weights, self.kernels, writer)
            if writer.bucket.has_prompts if writer.bucket else len(outputs) < len(ids):
                runs = [
                    AdapterRun(span.output_count, run.slot, run.binding)
                    for span, run in zip(spans, runs, strict=True)
                    if span.output_count
                ]
                output_adapters = AdapterBatch.of(runs, self.weights, self.kernels, output_writer)
        return ForwardBatch(
            spans=spans,
            token_ids=rows[:, 0],
            positions=rows[:, 1:],
            attention=[None if g is None else by_group[g] for g in self.layout.group_of],
            adapters=adapters,
            output_rows=output_rows[:, 0],
            output_adapters=output_adapters,
            recurrent=plan_recurrent(_segments(spans), writer)
            if self.layout.is_recurrent
            else None,
        )


def completed(batch: ForwardBatch, sampled: Tensor | None) -> ForwardBatch:
    """Widens a planned batch's indices, and puts `sampled[row]` for each token id of `~row`."""
    ids = batch.token_ids.long()
    if sampled is not None:
        ids = torch.where(ids < 0, sampled[(~ids).clamp(min=0)], ids)
    positions, output_rows = batch.positions.long(), batch.output_rows.long()
    return replace(batch, token_ids=ids, positions=positions, output_rows=output_rows, memo={})


def _segments(spans: Sequence[Span]) -> list[list[Segment]]:
    by_span: list[list[Segment]] = []
    first = 0
    for span in spans:
        by_span.append([])
        for tokens, read, write in span.slots:
            by_span[-1].append(Segment(first, tokens, read, write))
            first += tokens
    return by_span


def _most_rows(writer: TableWriter) -> int:
    return writer.bucket.tokens if writer.bucket else 0
