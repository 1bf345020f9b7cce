"""A step as the host describes it, and the tensors that an eager forward pass makes of that."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lorafleet_kernels.tables import Entries, LoraWeights, Runs, Spans
from lorafleet_kernels.transfer import upload
from lorafleet_server.models.decoder import Decoder
from lorafleet_server.models.step import Adapters, OwnWeights, Step


class Grouping(NamedTuple):
    """Which adapter each of some tokens has."""

    runs: Runs
    max_rank: int
    entries: Entries
    own: Sequence[tuple[slice, OwnWeights]] = ()


class Work(NamedTuple):
    rows: Sequence[tuple[int, int, int, int]]  # token, position, prompt's length, sequence's
    spans: Spans
    grouping: Grouping
    kept: Sequence[int]  # the rows whose logits are wanted
    kept_grouping: Grouping


def angles(rows: Tensor, decoder: Decoder) -> dict[str, Tensor]:
    kinds = decoder.config.attention
    return {name: kind.rotary.angles(rows[:, 1:]) for name, kind in kinds.items()}


def eager_step(work: Work, decoder: Decoder, weights: LoraWeights) -> Step:
    kernels = decoder.kernels
    rows = upload(work.rows, kernels.device)
    adapters, kept_adapters = (
        Adapters(kernels.group(weights, some.runs, some.max_rank, some.entries), some.own)
        for some in (work.grouping, work.kept_grouping)
    )
    return Step(
        token_ids=rows[:, 0].contiguous(),
        angles=angles(rows, decoder),
        attention=kernels.plan(work.spans),
        adapters=adapters,
        sampled_rows=upload(work.kept, kernels.device, torch.int64),
        sampled_adapters=kept_adapters,
    )
