"""Reads 8-bit integers, as GPTQ, compressed-tensors and ModelOpt store them."""

import torch
from torch import Tensor

from lorafleet_kernels.coded.weight import Coded, Coding
from lorafleet_server.models.loading.coded import CodedWeight
from lorafleet_server.models.loading.floats import by_group, take_scales
from lorafleet_server.models.loading.groups import read_groups
from lorafleet_server.models.loading.weights import Tensors, Weight

_MIDDLE = 128  # the unsigned byte that a signed 0 becomes


def read_gptq(tensors: Tensors, outputs: int, inputs: int, zeros_less_one: bool) -> Weight:
    """Four inputs to a word, and the outputs last."""
    words = tensors.take("qweight", -(-inputs // 4), outputs, dtype=torch.int32)
    scales = tensors.take("scales", -1, outputs)
    zeros = tensors.take("qzeros", len(scales), -(-outputs // 4), dtype=torch.int32)
    zeros = _bytes(zeros + 0x01010101 * zeros_less_one, outputs)
    return _grouped(tensors, _bytes(words.T, inputs), scales.T, zeros.T, "g_idx")


def read_packed(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    """compressed-tensors' `pack-quantized`: four inputs to a word, each plus 128."""
    words = tensors.take("weight_packed", outputs, -(-inputs // 4), dtype=torch.int32)
    scales = tensors.take("weight_scale", outputs, -1)
    if tensors.has("weight_shape"):
        tensors.take("weight_shape", 2)
    zeros = torch.full(scales.shape, _MIDDLE, dtype=torch.uint8)
    if tensors.has("weight_zero_point"):
        shape = -(-outputs // 4), scales.shape[1]
        zeros = _bytes(tensors.take("weight_zero_point", *shape, dtype=torch.int32).T, outputs).T
    return _grouped(tensors, _bytes(words, inputs), scales, zeros, "weight_g_idx")


def read_signed(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    """A plain int8 tensor, with a scale for the tensor, or for each output, group or block."""
    codes = tensors.take("weight", outputs, inputs, dtype=torch.int8).view(torch.uint8) ^ _MIDDLE
    stored = tensors.peek("weight_scale").shape
    scales, size = take_scales(tensors, outputs, inputs)
    zeros = torch.full(scales.shape, _MIDDLE, dtype=torch.uint8)
    if tensors.has("weight_zero_point"):
        signed = tensors.take("weight_zero_point", *stored, dtype=torch.int8)
        zeros, _ = by_group(tensors, signed.view(torch.uint8) ^ _MIDDLE, outputs, inputs)
    return CodedWeight(Coded(Coding.INT8, codes, scales, size, inputs, zeros))


def _bytes(words: Tensor, count: int) -> Tensor:
    """The first `count` bytes of each row."""
    return words.flatten().view(torch.uint8).view(len(words), -1)[:, :count]


def _grouped(tensors: Tensors, codes: Tensor, scales: Tensor, zeros: Tensor, index: str) -> Weight:
    inputs = codes.shape[1]
    size, order = read_groups(tensors, scales.shape[1], inputs, index)
    codes = codes if order is None else codes[:, order]
    return CodedWeight(Coded(Coding.INT8, codes, scales.float(), size, inputs, zeros, order=order))
