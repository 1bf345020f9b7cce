"""AWQ, GPTQ and compressed-tensors: three ways to store 4-bit integers, read into one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.weights import FourBit, PackedWeight, pack_nibbles, unpack_nibbles
from lorafleet_server.models.loading.groups import cut_groups, read_groups
from lorafleet_server.models.loading.weights import Tensors, Weight

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight outputs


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
        whole, start, stop = self.values, columns.start, columns.stop
        size, groups = cut_groups(whole, columns, module)
        words = whole.words[start // 8 : -(-stop // 8)]
        part = FourBit(words, whole.scales[groups], whole.zeros[groups], size, stop - start)
        return FourBitWeight(part)

    def joined(self, others: Sequence["FourBitWeight"]) -> "FourBitWeight | None":
        joined = FourBit.joined([weight.values for weight in (self, *others)])
        return None if joined is None else FourBitWeight(joined)

    def dense(self) -> Tensor:
        return self.values.dense()

    def pack(self, kernels: Kernels, bias: Tensor | None) -> PackedWeight:
        return kernels.pack(replace(self.values, int8_inputs=kernels.integer_products), bias)


def read_awq(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    """Eight outputs to a word, in an order of its own."""

    def by_output(words: Tensor) -> Tensor:
        nibbles: Tensor = unpack_nibbles(words.T).unflatten(0, (-1, 8))
        return nibbles[:, _AWQ_PLACES].flatten(0, 1).T

    nibbles = by_output(tensors.take("qweight", inputs, outputs // 8, dtype=torch.int32))
    scales = tensors.take("scales", -1, outputs)
    zeros = by_output(tensors.take("qzeros", len(scales), outputs // 8, dtype=torch.int32))
    return _grouped(tensors, pack_nibbles(nibbles), scales, zeros, inputs, "g_idx")


def read_gptq(tensors: Tensors, outputs: int, inputs: int, zeros_less_one: bool) -> Weight:
    """Eight inputs to a word, and the outputs last."""
    words = tensors.take("qweight", -(-inputs // 8), outputs, dtype=torch.int32)
    scales = tensors.take("scales", -1, outputs)
    packed = tensors.take("qzeros", len(scales), -(-outputs // 8), dtype=torch.int32)
    zeros = unpack_nibbles(packed.T + 0x11111111 * zeros_less_one)[:outputs].T
    return _grouped(tensors, words, scales, zeros, inputs, "g_idx")


def read_packed(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    """compressed-tensors' `pack-quantized`: eight inputs to a word, each plus 8."""
    words = tensors.take("weight_packed", outputs, -(-inputs // 8), dtype=torch.int32).T
    scales = tensors.take("weight_scale", outputs, -1).T
    if tensors.has("weight_shape"):
        tensors.take("weight_shape", 2)
    zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
    if tensors.has("weight_zero_point"):
        packed = tensors.take("weight_zero_point", -(-outputs // 8), len(scales), dtype=torch.int32)
        zeros = unpack_nibbles(packed)[:outputs].T
    return _grouped(tensors, words, scales, zeros, inputs, "weight_g_idx")


def _grouped(
    tensors: Tensors, words: Tensor, scales: Tensor, zeros: Tensor, inputs: int, index: str
) -> Weight:
    """Sorts the inputs by group, if the quantiser took them in another order."""
    size, order = read_groups(tensors, len(scales), inputs, index)
    words = words if order is None else pack_nibbles(unpack_nibbles(words)[order])
    return FourBitWeight(FourBit(words, scales.float(), zeros, size, inputs, order))
