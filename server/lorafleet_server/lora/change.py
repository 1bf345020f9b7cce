"""The arithmetic of one module's primitives over the base's weight, for binding and for merging.

It goes through a weight in blocks of rows, so that no whole matrix is held in fp32.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_adapters.artifact import (
    BIAS,
    LOW_RANK_A,
    LOW_RANK_B,
    LOW_RANK_BIAS,
    MAGNITUDE,
    REPLACE,
    ROW_IDS,
    ROWS,
    Header,
)

_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class BaseWeight:
    """The weight that an adapter changes."""

    rows: Callable[[slice], Tensor]  # in fp32
    bias: Tensor | None
    shape: list[int]
    device: torch.device
    is_embedding: bool = False  # whose rows are its inputs
    quantised: Callable[[Tensor], Tensor] = lambda rows: rows  # as its own were, while it loaded


class Change:
    """What an adapter makes of a linear module or an embedding.

    DoRA needs `squares()` over whole rows. If the inputs are split between GPUs, each has only a
    part of that, and is given the sum over all of them as `squares`.
    """

    def __init__(
        self,
        module: str,
        parts: Mapping[str, Tensor],
        header: Header,
        base: BaseWeight,
        squares: Tensor | None = None,
    ) -> None:
        # `size` is the count of rows, with any new tokens'.
        self.size, self.inputs = header.adapted_shape(module, base.shape)
        self.parts = parts
        self._base = base
        self._scale = header.scales.get(module, 0.0)
        self._is_embedding = base.is_embedding
        self._squares = squares

    def blocks(self) -> Iterator[slice]:
        """The rows, in runs that are small enough to hold in fp32."""
        step = max(1, _BLOCK_ELEMENTS // self._base.shape[1])
        return (slice(at, min(at + step, self.size)) for at in range(0, self.size, step))

    def weight(self, rows: slice) -> Tensor:
        """Some rows of the weight, as saved or the base's, before LoRA and DoRA are applied."""
        if REPLACE in self.parts:
            weight = self._wide(self.parts[REPLACE][rows])
        else:
            weight = self._base_rows(rows)
        if ROWS in self.parts:
            ids = self.parts[ROW_IDS]
            inside = (ids >= rows.start) & (ids < rows.stop)
            places = (ids[inside] - rows.start).to(weight.device)
            weight = weight.index_copy(0, places, self._wide(self.parts[ROWS][inside]))
        return weight

    def merged(self, rows: slice) -> Tensor:
        """Some rows of the weight, with all of the adapter applied."""
        weight = self._with_low_rank(rows)
        if self.gain is None:
            return weight
        return weight * (self.gain if self._is_embedding else self.gain[rows, None])

    @functools.cached_property
    def gain(self) -> Tensor | None:
        """DoRA's gain for each output: the magnitude over the length of its adapted weights."""
        if MAGNITUDE not in self.parts:
            return None
        squares = self.squares() if self._squares is None else self._wide(self._squares)
        return self._wide(self.parts[MAGNITUDE]) / squares.sqrt()

    def squares(self) -> Tensor:
        """For each output, the sum of its adapted weights' squares."""
        blocks = (self._with_low_rank(rows).square() for rows in self.blocks())
        if self._is_embedding:  # whose outputs are its columns
            return torch.stack([block.sum(0) for block in blocks]).sum(0)
        return torch.cat([block.sum(1) for block in blocks])

    def bias(self) -> Tensor:
        """The bias that is added after the gain, with that of lora_B."""
        bias = self._wide(self.parts[BIAS]) if BIAS in self.parts else self._base.bias
        if bias is None:
            bias = torch.zeros(self.size, device=self._base.device)
        bias = functional.pad(bias, (0, self.size - len(bias)))  # of a head that was resized
        if LOW_RANK_BIAS in self.parts:
            return bias + self._scale * self._wide(self.parts[LOW_RANK_BIAS])
        return bias

    def replaced_rows(self, dtype: torch.dtype) -> Tensor:
        """The ids of the rows that are new, or differ from a base that is held in `dtype`."""
        replaced = torch.arange(self.size) >= self._base.shape[0]
        if ROWS in self.parts:
            replaced[self.parts[ROW_IDS]] = True
        if (saved := self.parts.get(REPLACE)) is not None:
            for rows in self.blocks():
                as_held = self._base.quantised(saved[rows])
                replaced[rows] |= _differs(as_held, self._base_rows(rows), dtype).any(1).cpu()
        return replaced.nonzero()[:, 0]

    def _with_low_rank(self, rows: slice) -> Tensor:
        if LOW_RANK_A not in self.parts:
            return self.weight(rows)
        a, b = self.parts[LOW_RANK_A], self.parts[LOW_RANK_B]
        left, right = (a.T, b.T) if self._is_embedding else (b, a)
        return self.weight(rows).addmm(self._wide(left[rows]), self._wide(right), alpha=self._scale)

    def _base_rows(self, rows: slice) -> Tensor:
        """The base's rows, with zeros for tokens that it lacks."""
        count, inputs = self._base.shape
        if rows.start >= count:
            return torch.zeros(rows.stop - rows.start, inputs, device=self._base.device)
        held = self._base.rows(slice(rows.start, min(rows.stop, count)))
        return functional.pad(held, (0, 0, 0, rows.stop - count)) if rows.stop > count else held

    def _wide(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._base.device, torch.float32)


def _differs(saved: Tensor, held: Tensor, dtype: torch.dtype) -> Tensor:
    # Either may be a rounding of the other, so they are compared in the coarser dtype.
    coarser = max(saved.dtype, dtype, key=lambda kind: torch.finfo(kind).eps)
    return saved.to(held.device, coarser).to(dtype) != held.to(coarser).to(dtype)
