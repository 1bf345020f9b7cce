"""A matrix as it was read, whatever its format: all that layers, shards and `merge` know of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.weights import PackedWeight

Settings = Mapping[str, Any]
# For each setting that matters: what the config has, and the values that can be read.
Requirements = dict[str, tuple[Any, tuple[Any, ...]]]


class Weight(Protocol):
    """A matrix of [outputs, inputs]."""

    @property
    def shape(self) -> Sequence[int]: ...

    def outputs(self, rows: slice) -> Self:
        """Some of its rows. The slice may have a step."""

    def inputs(self, columns: slice, module: str) -> Self:
        """Some of its columns, or a `ModelError` that names `module`."""

    def joined(self, others: Sequence[Self]) -> Self | None:
        """Its rows followed by theirs, or None if they cannot be one matrix."""

    def dense(self) -> Tensor:
        """Its values, in fp32."""

    def pack(self, kernels: Kernels, bias: Tensor | None) -> PackedWeight:
        """In the layout that the kernels multiply by."""


class Tensors(Protocol):
    """One module's tensors in a checkpoint."""

    module: str
    settings: Settings  # the whole checkpoint's, of its quantisation

    def has(self, name: str) -> bool:
        """Whether it has such a tensor, not yet taken."""

    def peek(self, name: str) -> Tensor:
        """A tensor that is yet to be taken, for its shape and its dtype."""

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Raises unless the tensor has that shape, where -1 is any size, and that dtype."""


@dataclass(frozen=True)
class WeightFormat:
    """One way in which checkpoints store quantised weights. `Settings` is their config of it."""

    method: str  # the `quant_method` that it goes by
    marker: str  # a tensor that a module has only if it is stored so
    requirements: Callable[[Settings], Requirements]
    read: Callable[[Tensors, int, int], Weight]  # given a module's outputs and inputs


class LinearWeights(NamedTuple):
    """A linear module's parameters."""

    weight: Weight
    bias: Tensor | None = None


@dataclass(frozen=True)
class DenseWeight:
    """A `Weight` that is not quantised."""

    values: Tensor

    @property
    def shape(self) -> Sequence[int]:
        return self.values.shape

    def outputs(self, rows: slice) -> "DenseWeight":
        return DenseWeight(self.values[rows])

    def inputs(self, columns: slice, module: str) -> "DenseWeight":
        return DenseWeight(self.values[:, columns])

    def joined(self, others: Sequence["DenseWeight"]) -> "DenseWeight":
        return DenseWeight(torch.cat([weight.values for weight in (self, *others)]))

    def dense(self) -> Tensor:
        return self.values.float()

    def pack(self, kernels: Kernels, bias: Tensor | None) -> PackedWeight:
        return kernels.pack(self.values, bias)


def join(parts: Sequence[LinearWeights]) -> LinearWeights | None:
    """The modules' outputs side by side, or None if they are stored in different ways."""
    first, *others = (part.weight for part in parts)
    if not others:
        return parts[0]
    if len({(type(part.weight), part.bias is None) for part in parts}) > 1:
        return None
    if (weight := first.joined(others)) is None:
        return None
    biases = [part.bias for part in parts if part.bias is not None]
    return LinearWeights(weight, torch.cat(biases) if biases else None)
