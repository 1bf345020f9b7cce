"""Which adapter applies to each token of a step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.tables import LoraBatch, LoraWeights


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

    @classmethod
    def of(
        cls, runs: Sequence[AdapterRun], weights: LoraWeights, kernels: Kernels
    ) -> "AdapterBatch":
        """Builds the tables for tokens that lie in the order of `runs`."""
        entries, overriding, max_rank, end = {}, [], 0, 0
        for count, slot, binding in runs:
            end += count
            if slot is not None and binding:
                entries[slot] = binding.places, binding.scales
                max_rank = max(max_rank, binding.max_rank)
                if binding.overrides or binding.vocab_size:
                    overriding.append((slice(end - count, end), binding))
        lora = kernels.plan_lora(weights, [run[:2] for run in runs], max_rank, entries)
        return cls(lora, overriding, runs)

    def part(self, tokens: slice, kernels: Kernels) -> "AdapterBatch":
        """The batch for a slice of its tokens, whose rows are numbered from 0 again."""
        if self.lora is None:
            return AdapterBatch()
        runs, end = [], 0
        for run in self.runs:
            start, end = end, end + run.tokens
            if (count := min(end, tokens.stop) - max(start, tokens.start)) > 0:
                runs.append(run._replace(tokens=count))
        return self.of(runs, self.lora.weights, kernels)

    def overrides(self, module: str) -> Iterator[tuple[slice, Any]]:
        """The tokens of each adapter that overrides a module, and its override."""
        for tokens, binding in self.overriding:
            if module in binding.overrides:
                yield tokens, binding.overrides[module]
