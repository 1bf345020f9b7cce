"""Hands a layer's tensors to the native kernel, `cpu/src/delta_rule.h`."""

import itertools
import struct
from types import ModuleType

from torch import Tensor

from lorafleet_kernels.cpu import records
from lorafleet_kernels.delta_rule.interface import DeltaShape, Rounds, State


class CpuDeltaRule:
    """A `DeltaRule` in one native call for each round, on the threads of the other CPU kernels."""

    def __init__(self, native: ModuleType, shape: DeltaShape) -> None:
        self.shape = shape
        self._native = native
        sizes = (shape.key_heads, shape.group, shape.key_dim, shape.value_dim, shape.taps)
        self._record = struct.pack("17q", *sizes, *itertools.chain(*shape.columns.values()))

    def __call__(
        self, qkvz: Tensor, ba: Tensor, state: State, rounds: Rounds, gain: Tensor, eps: float
    ) -> Tensor:
        out = qkvz.new_empty(qkvz.shape[0], self.shape.value_width)
        for segments, weights in rounds:
            self._native.delta_rule(
                *map(Tensor.data_ptr, (out, qkvz, ba, *state, segments)),
                segments.shape[0],
                self._record,
                *map(Tensor.data_ptr, (*weights, gain)),
                records.row_stride(gain),
                eps,
            )
        return out
