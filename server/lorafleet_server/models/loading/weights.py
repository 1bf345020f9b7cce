"""A matrix as it was read, whatever its format: all that layers, shards and `merge` know of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.weights import GROUP_STEP, FourBit, PackedWeight
from lorafleet_server.models.spec import ModelError


class Weight(Protocol):
    """A matrix of [outputs, inputs]."""

    @property
    def shape(self) -> Sequence[int]: ...

    def outputs(self, rows: slice) -> Self:
        """Some of its rows."""

    def inputs(self, columns: slice, module: str) -> Self:
        """Some of its columns, or a `ModelError` that names `module`."""

    def joined(self, others: Sequence[Self]) -> Self | None:
        """Its rows followed by theirs, or None if they cannot be one matrix."""

    def dense(self) -> Tensor:
        """Its values, in fp32."""

    def pack(self, kernels: Kernels, bias: Tensor | None) -> PackedWeight:
        """In the layout that the kernels multiply by."""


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


@dataclass(frozen=True)
class FourBitWeight:
    """A `Weight` of 4-bit integers, with a zero and a scale for each group of inputs."""

    values: FourBit

    @property
    def shape(self) -> Sequence[int]:
        return self.values.shape

    def outputs(self, rows: slice) -> "FourBitWeight":
        return FourBitWeight(self.values.outputs(rows))

    def inputs(self, columns: slice, module: str) -> "FourBitWeight":
        """A cut within a group makes the groups smaller, with their scales and zeros repeated."""
        whole, start, stop = self.values, columns.start, columns.stop
        size = math.gcd(whole.group_size, start)
        if whole.order is not None:
            raise ModelError(
                f"{module} was quantised in activation order (desc_act), so its inputs cannot be "
                "shared among ranks. Use a checkpoint without that, or --tensor-parallel-size 1."
            )
        if size % GROUP_STEP:
            raise ModelError(
                f"{module} would be cut at input {start}, and 4-bit weights can be cut only at a "
                f"multiple of {GROUP_STEP}. Use a smaller --tensor-parallel-size."
            )
        groups = torch.arange(start, stop, size) // whole.group_size
        words = whole.words[start // 8 : -(-stop // 8)]
        part = FourBit(words, whole.scales[groups], whole.zeros[groups], size, stop - start)
        return FourBitWeight(part)

    def joined(self, others: Sequence["FourBitWeight"]) -> "FourBitWeight | None":
        joined = FourBit.joined([weight.values for weight in (self, *others)])
        return None if joined is None else FourBitWeight(joined)

    def dense(self) -> Tensor:
        return self.values.dense()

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
