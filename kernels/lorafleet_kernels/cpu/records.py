"""Packs arguments as the C++ structs of `src/tables.h`, with one function for each struct.

The bytes hold addresses, so the tensors must outlive them.
"""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet_kernels.coded.weight import Coded
from lorafleet_kernels.stack import LayerWeights
from lorafleet_kernels.tables import AttentionBatch, KVCache, LoraBatch, Projection
from lorafleet_kernels.weights import FourBit, Int8, PackedWeight

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_FOUR_BIT = 3


@dataclass(frozen=True)
class WeightWithProduct(PackedWeight):
    """A weight that names the native function which multiplies by it."""

    multiply: int  # its address


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def projection(of: Projection) -> bytes:
    return struct.pack("4q", of.first_module, *of.padded_widths)


def row_stride(tensor: Tensor | None) -> int:
    """From one token's row to the next: 0 if all share one vector, or if there is none."""
    return tensor.shape[1] if tensor is not None and tensor.dim() == 2 else 0


def product(of: PackedWeight, modules: Projection) -> bytes:
    weight, kind = of.weight, of.multiply if isinstance(of, WeightWithProduct) else 0
    if isinstance(weight, FourBit):
        parts = map(address, (weight.words, weight.scales, weight.zeros))
        stored = (kind or _FOUR_BIT, *parts, weight.group_size)
    elif isinstance(weight, Coded):
        parts = map(address, (weight.codes, weight.scales, weight.extra))
        stored = (kind, *parts, weight.group_size)
    elif isinstance(weight, Int8):
        stored = (kind, *map(address, (weight.values, weight.scales, weight.input_scales)), 0)
    else:
        stored = (kind or DTYPE_CODES[weight.dtype], weight.data_ptr(), 0, 0, 0)
    sizes = (of.out_features, of.in_features)
    return struct.pack("8q", *stored, address(of.bias), *sizes) + projection(modules)


def adapters(of: LoraBatch | None) -> bytes:
    if of is None:
        return bytes(7 * 8)
    weights = of.weights
    tables = map(address, (weights.arena, weights.places, weights.scales, of.chunks))
    sizes = (weights.scales.shape[1], of.chunks.shape[0])
    return struct.pack("7q", DTYPE_CODES[weights.arena.dtype], *tables, *sizes)


def sequences(of: AttentionBatch) -> bytes:
    tables = map(address, (of.chunks, of.block_tables, of.cache_slots))
    return struct.pack("5q", *tables, of.chunks.shape[0], 1)


def layer(of: LayerWeights) -> bytes:
    pairs = (of.gains, of.head_gains or (None, None), of.output_gains or (None, None))
    gains, rule = (address(gain) for pair in pairs for gain in pair), of.scoring
    products = b"".join(product(*one) for one in of.products)
    return products + struct.pack("7q2f", *gains, rule.window, rule.scale, rule.cap)


def layer_step(cache: KVCache, angles: Tensor) -> bytes:
    keys, values = cache.keys.data_ptr(), cache.values.data_ptr()
    return struct.pack("5q", keys, values, cache.keys.stride(0), angles.data_ptr(), angles.shape[1])
