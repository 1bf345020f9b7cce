"""Which adapter applies to each token of a step."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_kernels.experts.interface import NO_ADAPTER, ExpertLora
from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.tables import LoraBatch, LoraWeights, TableWriter
from lorafleet_server.lora.own_weights import OwnWeights

MOST_GRAPH_RANK = 1024  # which sizes a CUDA graph's scratch memory; a higher one runs eagerly


@dataclass(frozen=True)
class Binding:
    """An adapter as it lies in the arena, bound to one model."""

    places: Tensor  # this and `scales` are its rows of the tables in `LoraWeights`
    scales: Tensor
    max_rank: int
    vocab_size: int | None = None  # if it is not the base's
    # By module, what the tables cannot hold, in the form that the module chose. Plain LoRA, DoRA
    # and biases need none.
    overrides: dict[str, Any] = field(default_factory=dict)
    gain_pages: NDArray[np.int32] | None = None  # of `Modules.norms`, if it replaces any one's gain
    changes_head: bool = True
    replaces_rows: bool = False  # or has another override before the head that no graph follows


class AdapterRun(NamedTuple):
    """Consecutive tokens with one adapter, or with none."""

    tokens: int
    slot: int | None = None  # in the kernels' tables
    binding: Binding | None = None


@dataclass(frozen=True)
class AdapterBatch:
    """Which adapter each row of a batch has, in the forms that the kernels and the layers read."""

    lora: LoraBatch | None = None  # the kernels' tables, unless no token has an adapter
    # The tokens of each adapter that has overrides, or a vocabulary of its own.
    overriding: Sequence[tuple[slice, Binding]] = ()
    runs: Sequence[AdapterRun] = ()
    own: OwnWeights | None = None  # within a CUDA graph, in place of `overriding`
    slots: Tensor | None = None  # within a CUDA graph: the table for `expert_lora`

    @classmethod
    def of(
        cls,
        runs: Sequence[AdapterRun],
        weights: LoraWeights,
        kernels: Kernels,
        writer: TableWriter | None = None,
    ) -> "AdapterBatch":
        """Builds the tables for tokens that lie in the order of `runs`."""
        overriding: list[tuple[slice, Binding]] = []
        entries, max_rank, end, previous = {}, 0, 0, None
        for count, slot, binding in runs:
            end += count
            if slot is not None and binding:
                entries[slot] = binding.places, binding.scales
                max_rank = max(max_rank, binding.max_rank)
                if binding.overrides or binding.vocab_size:
                    start = overriding.pop()[0].start if binding is previous else end - count
                    overriding.append((slice(start, end), binding))
            previous = binding
        slots = None
        if writer and writer.bucket:
            max_rank, slots = MOST_GRAPH_RANK, _token_slots(runs, writer)
        lora = kernels.plan_lora(weights, [run[:2] for run in runs], max_rank, entries, writer)
        return cls(lora, overriding, runs, slots=slots)

    @functools.cached_property
    def expert_lora(self) -> ExpertLora | None:
        """The adapters token by token, for experts, which take a step's tokens in another order."""
        if self.lora is None:
            return None
        weights, slots = self.lora.weights, self.slots
        if slots is None:
            slots = _token_slots(self.runs, TableWriter(weights.arena.device))
        return ExpertLora(weights, slots, self.lora.max_rank)

    def overrides(self, module: str) -> Iterator[tuple[slice, Any]]:
        """The tokens of each adapter that overrides a module, and its override."""
        for tokens, binding in self.overriding:
            if module in binding.overrides:
                yield tokens, binding.overrides[module]


def _token_slots(runs: Sequence[AdapterRun], writer: TableWriter) -> Tensor:
    slots: list[int] = []
    for count, slot, _ in runs:
        slots += [NO_ADAPTER if slot is None else slot] * count
    return writer.put(slots, 1, writer.bucket.tokens if writer.bucket else 0, NO_ADAPTER)[:, 0]
