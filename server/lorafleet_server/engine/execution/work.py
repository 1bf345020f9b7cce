"""A step as the host describes it, and the tensors that an eager forward pass makes of that."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lorafleet_kernels.tables import LoraWeights, Spans
from lorafleet_kernels.transfer import upload
from lorafleet_server.lora.batch import AdapterBatch, AdapterRun
from lorafleet_server.models.batch import ForwardBatch, Span
from lorafleet_server.models.interface import Model

Grouping = Sequence[AdapterRun]


class Work(NamedTuple):
    rows: Sequence[tuple[int, int, int, int]]  # token, position, prompt's length, sequence's
    spans: Spans
    grouping: Grouping
    kept: Sequence[int]  # the rows whose logits are wanted
    kept_grouping: Grouping
    sequences: Sequence[Span] = ()


def eager_step(work: Work, model: Model, weights: LoraWeights) -> ForwardBatch:
    kernels = model.kernels
    rows = upload(work.rows, kernels.device)
    return ForwardBatch(
        spans=work.sequences,
        token_ids=rows[:, 0].contiguous(),
        positions=rows[:, 1:],
        attention=[kernels.plan(work.spans)] * len(model.cache_specs()),
        adapters=AdapterBatch.of(work.grouping, weights, kernels),
        output_rows=upload(work.kept, kernels.device, torch.int64),
        output_adapters=AdapterBatch.of(work.kept_grouping, weights, kernels),
    )
