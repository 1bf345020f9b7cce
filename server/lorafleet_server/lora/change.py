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
from lorafleet_adapters.modules import EMBEDDING

SQUARES = "squares"  # a part that stands in for `Change.squares`, which a shard knows only in part
_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Base:
    rows: Callable[[slice], Tensor]  # in fp32
    bias: Tensor | None
    shape: list[int]
    device: torch.device


class Change:
    """For a linear module or the embedding."""

    def __init__(
        self, module: str, parts: Mapping[str, Tensor], header: Header, base: Base
    ) -> None:
        self.size = header.adapted_shape(module, base.shape)[0]
        self._parts = parts
        self._base = base
        self._scale = header.scales.get(module, 0.0)
        self._is_embedding = module == EMBEDDING

    def blocks(self) -> Iterator[slice]:
        step = max(1, _BLOCK_ELEMENTS // self._base.shape[1])
        return (slice(at, min(at + step, self.size)) for at in range(0, self.size, step))

    def weight(self, rows: slice) -> Tensor:
        """Before its low rank and its magnitude."""
        if REPLACE in self._parts:
            weight = self._wide(self._parts[REPLACE][rows])
        else:
            weight = self._base_rows(rows)
        if ROWS in self._parts:
            ids = self._parts[ROW_IDS]
            inside = (ids >= rows.start) & (ids < rows.stop)
            places = (ids[inside] - rows.start).to(weight.device)
            weight = weight.index_copy(0, places, self._wide(self._parts[ROWS][inside]))
        return weight

    def merged(self, rows: slice) -> Tensor:
        weight = self._with_low_rank(rows)
        if self.gain is None:
            return weight
        return weight * (self.gain if self._is_embedding else self.gain[rows, None])

    @functools.cached_property
    def gain(self) -> Tensor | None:
        """DoRA's: for each output, the magnitude over the length of its adapted weights."""
        if MAGNITUDE not in self._parts:
            return None
        squares = self._wide(self._parts[SQUARES]) if SQUARES in self._parts else self.squares()
        return self._wide(self._parts[MAGNITUDE]) / squares.sqrt()

    def squares(self) -> Tensor:
        """For each output, the sum of its adapted weights' squares."""
        blocks = (self._with_low_rank(rows).square() for rows in self.blocks())
        if self._is_embedding:  # whose outputs are its columns
            return torch.stack([block.sum(0) for block in blocks]).sum(0)
        return torch.cat([block.sum(1) for block in blocks])

    def bias(self) -> Tensor:
        """All that is added after the gain."""
        bias = self._wide(self._parts[BIAS]) if BIAS in self._parts else self._base.bias
        if bias is None:
            bias = torch.zeros(self.size, device=self._base.device)
        if LOW_RANK_BIAS in self._parts:
            return bias + self._scale * self._wide(self._parts[LOW_RANK_BIAS])
        return bias

    def own_rows(self, dtype: torch.dtype) -> Tensor:
        """The rows that the base cannot give, for a base that is held in `dtype`."""
        own = torch.arange(self.size) >= self._base.shape[0]
        if ROWS in self._parts:
            own[self._parts[ROW_IDS]] = True
        if (saved := self._parts.get(REPLACE)) is not None:
            for rows in self.blocks():
                own[rows] |= _differs(saved[rows], self._base_rows(rows), dtype).any(1).cpu()
        return own.nonzero()[:, 0]

    def _with_low_rank(self, rows: slice) -> Tensor:
        if LOW_RANK_A not in self._parts:
            return self.weight(rows)
        a, b = self._parts[LOW_RANK_A], self._parts[LOW_RANK_B]
        left, right = (a.T, b.T) if self._is_embedding else (b, a)
        return self.weight(rows).addmm(self._wide(left[rows]), self._wide(right), alpha=self._scale)

    def _base_rows(self, rows: slice) -> Tensor:
        """With zeros for tokens that the base lacks."""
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
