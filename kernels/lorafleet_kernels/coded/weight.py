"""FP8, 8-bit integers, MXFP4, NVFP4 and NF4, as one kind of matrix."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


class Coding(enum.IntEnum):
    """What a code and a scale stand for. Scales are fp32, unless they are said to be bytes."""

    FP8 = 0  # e4m3
    INT8 = 1  # an unsigned byte, less its group's zero
    MXFP4 = 2  # e2m1; a scale is a byte of e8m0
    NVFP4 = 3  # e2m1; a scale is a byte of e4m3, times its output's own
    TABLE = 4  # one of 16 values, such as NF4's
    TABLE_TO_BFLOAT16 = 5  # the same, with each weight rounded once it is scaled
    TABLE_TO_FLOAT16 = 6

    @property
    def per_byte(self) -> int:
        return 1 if self <= Coding.INT8 else 2


_ROUNDING = {Coding.TABLE_TO_BFLOAT16: torch.bfloat16, Coding.TABLE_TO_FLOAT16: torch.float16}


@dataclass(frozen=True)
class Coded:
    """A weight that is its code's value times its group's scale."""

    coding: Coding
    codes: Tensor  # uint8 [outputs, inputs / codes in a byte], the low nibble first
    scales: Tensor  # [outputs, groups]
    group_size: int  # a multiple of GROUP_STEP
    in_features: int
    zeros: Tensor | None = None  # INT8's: uint8 [outputs, groups]
    output_scales: Tensor | None = None  # NVFP4's: float32 [outputs, 1]
    table: tuple[float, ...] = _E2M1  # the values of 4-bit codes
    order: Tensor | None = None  # the input that each code belongs to, if they were sorted by group

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.in_features

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts().values())

    @property
    def extra(self) -> Tensor:
        """What a kernel reads besides codes and scales: zeros, outputs' scales, or the table."""
        own = self.zeros if self.output_scales is None else self.output_scales
        return _table_on(self.codes.device, self.table) if own is None else own

    def map(self, change: Callable[[Tensor], Tensor]) -> "Coded":
        return self._with({name: change(part) for name, part in self._parts().items()})

    def outputs(self, rows: slice) -> "Coded":
        return self.map(lambda part: part[rows])

    @staticmethod
    def joined(weights: Sequence["Coded"]) -> "Coded | None":
        """Their outputs one after another, or None if they are coded or grouped differently."""
        kinds = {
            (w.coding, w.table, w.group_size, w.order is None or tuple(w.order.tolist()))
            for w in weights
        }
        if len(kinds) > 1:
            return None
        parts = [weight._parts() for weight in weights]
        return weights[0]._with({name: torch.cat([p[name] for p in parts]) for name in parts[0]})

    def ordered(self, x: Tensor) -> Tensor:
        """The inputs `x`, in the order of this weight's codes."""
        return x if self.order is None else x.index_select(1, self.order)

    def dense(self) -> Tensor:
        """Dequantises to float32 [outputs, inputs]."""

        def by_input(of_groups: Tensor) -> Tensor:
            return of_groups.repeat_interleave(self.group_size, dim=1)[:, : self.in_features]

        if self.coding == Coding.FP8:
            weight = _from_e4m3(self.codes)
        elif self.zeros is not None:
            weight = self.codes.float().sub_(by_input(self.zeros))
        else:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], dim=2).flatten(1)
            weight = _table_on(self.codes.device, self.table)[nibbles.int()]
        scales = self.scales
        if self.coding == Coding.MXFP4:
            scales = from_e8m0(scales)
        elif self.output_scales is not None:
            scales = _from_e4m3(scales) * self.output_scales
        weight = weight.mul_(by_input(scales)).to(_ROUNDING.get(self.coding, torch.float32)).float()
        return weight if self.order is None else weight[:, self.order.argsort()]

    def _parts(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output."""
        names = ("codes", "scales", "zeros", "output_scales")
        return {name: part for name in names if (part := getattr(self, name)) is not None}

    def _with(self, parts: dict[str, Tensor]) -> "Coded":
        return replace(self, **parts)  # type: ignore[arg-type]


def from_e8m0(exponents: Tensor) -> Tensor:
    """The powers of two that bytes stand for, in fp32. The least, 2 ** -127, becomes 0."""
    return (exponents.int() << 23).view(torch.float32)


def _from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


@functools.cache  # so that its address lasts, for native code and for CUDA graphs
def _table_on(device: torch.device, table: tuple[float, ...]) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=device)
