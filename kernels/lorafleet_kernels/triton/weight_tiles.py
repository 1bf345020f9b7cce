"""Widens a tile of a packed weight in any format, so that one kernel can multiply by them all."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.coded.weight import Coded, Coding
from lorafleet_kernels.triton.four_bit import TILE_INPUTS, TILE_OUTPUTS, TiledFourBit, int4_tile
from lorafleet_kernels.weights import Matrix

# A FORMAT is one of these two, or a `Coding`.
DENSE, INT4 = tl.constexpr(-2), tl.constexpr(-1)
_FP8, _INT8, _MXFP4, _NVFP4, _TABLE, _TO_BFLOAT16, _TO_FLOAT16 = (
    tl.constexpr(coding.value) for coding in Coding
)


@triton.jit
def weight_tile(
    data, scales, extra, out_features, in_features, group_size, columns, tile,
    FORMAT: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """[COLUMNS, 128] of these outputs, from input `128 * tile` on. Past the edges it is finite.

    It is in fp32, or in a dense weight's own dtype.
    """
    if FORMAT == DENSE:
        k = tile * 128 + tl.arange(0, 128)[None, :]
        inside = (columns < out_features)[:, None] & (k < in_features)
        weights = tl.load(data + columns[:, None] * in_features + k, inside, 0.0)
    elif FORMAT == INT4:
        weights = int4_tile(
            data, scales, extra, columns, tile, out_features, in_features, group_size, COLUMNS, STEP
        )
    else:
        weights = _coded_tile(
            data, scales, extra, out_features, in_features, group_size, columns[:, None], tile,
            FORMAT, STEP, COLUMNS,
        )  # fmt: skip
    return weights


@triton.jit
def _from_float16_bits(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _from_e4m3(codes):
    """Over 256, since its bits are read as a float16's."""
    return _from_float16_bits((codes & 0x7F) << 7 | (codes & 0x80) << 8)


@triton.jit
def _coded_tile(
    data, scales, extra, out_features, in_features, group_size, columns, tile,
    FORMAT: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    inside = columns < out_features
    if FORMAT <= _INT8:
        at = tile * 128 + tl.arange(0, 128)[None, :]
        codes = tl.load(data + columns * in_features + at, inside & (at < in_features), 0)
    else:
        at, width = tile * 64 + tl.arange(0, 64)[None, :], in_features // 2
        pairs = tl.load(data + columns * width + at, inside & (at < width), 0)
        codes = tl.join(pairs & 15, pairs >> 4)
    codes = tl.reshape(codes, (COLUMNS, 128 // STEP, STEP)).to(tl.int32)
    k = tile * 128 + tl.arange(0, 128 // STEP)[None, :] * STEP
    group = columns * tl.cdiv(in_features, group_size) + k // group_size
    used = inside & (k < in_features)
    factors = tl.load(scales + group, used, 0)
    if FORMAT == _FP8:
        values, factors = _from_e4m3(codes), factors * 256.0
    elif FORMAT == _INT8:
        # A GPU converts integers slowly, but from 1024 on a float16's low bits count in ones.
        zeros = tl.load(extra + group, used, 0).to(tl.float32) + 1024.0
        values = _from_float16_bits(codes | 0x6400) - zeros[:, :, None]
    elif FORMAT <= _NVFP4:
        values = _from_float16_bits((codes & 7) << 9 | (codes & 8) << 12)  # over 2 ** 14
        if FORMAT == _MXFP4:
            factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 16384.0
        else:
            of_outputs = tl.load(extra + columns, inside, 0.0) * (256.0 * 16384.0)
            factors = _from_e4m3(factors.to(tl.int32)) * of_outputs
    else:
        # Not a load for each code, which Triton would stage through shared memory tile by tile.
        table = tl.load(extra + tl.arange(0, 16))
        values = tl.reshape(tl.gather(table, tl.reshape(codes, (COLUMNS * 128,)), 0), codes.shape)
    weights = tl.reshape(values * factors[:, :, None], (COLUMNS, 128))
    if FORMAT == _TO_BFLOAT16:  # in integers, since a GPU before sm_80 has no such type
        bits = weights.to(tl.int32, bitcast=True)
        weights = (bits + 0x7FFF + (bits >> 16 & 1) & -0x10000).to(tl.float32, bitcast=True)
    elif FORMAT == _TO_FLOAT16:
        weights = weights.to(tl.float16).to(tl.float32)
    return weights


def arguments(weight: Matrix) -> tuple[Tensor, Tensor, Tensor, int, int, int]:
    """The first six of `weight_tile`'s, for a weight that the Triton backend packed."""
    outputs, inputs = weight.shape
    if isinstance(weight, Coded):
        return weight.codes, weight.scales, weight.extra, outputs, inputs, weight.group_size
    if isinstance(weight, TiledFourBit):
        return weight.words, weight.scales, weight.zeros, outputs, inputs, weight.group_size
    assert isinstance(weight, Tensor)
    return weight, weight, weight, outputs, inputs, TILE_INPUTS


def constants(weight: Matrix) -> dict[str, int]:
    """Its FORMAT, and the STEP of inputs within a tile that are sure to share a scale."""
    if isinstance(weight, Coded | TiledFourBit):
        code = weight.coding.value if isinstance(weight, Coded) else INT4.value
        return {"FORMAT": code, "STEP": math.gcd(weight.group_size, TILE_INPUTS)}
    return {"FORMAT": DENSE.value, "STEP": TILE_INPUTS}


def stack(weights: Sequence[Matrix]) -> Matrix | None:
    """Packed weights of one shape as one matrix, in which each has an equal share of the rows.

    None if they are stored in different ways, or if their inputs are reordered.
    """
    if len(dense := [w for w in weights if isinstance(w, Tensor)]) == len(weights):
        return torch.cat(dense)
    coded = [w for w in weights if isinstance(w, Coded) and w.order is None]
    if len(coded) == len(weights):
        return Coded.joined(coded)
    tiled = [w for w in weights if isinstance(w, TiledFourBit) and w.order is None]
    if len(tiled) < len(weights) or len({w.group_size for w in tiled}) > 1:
        return None
    padding = (0, -tiled[0].shape[0] % TILE_OUTPUTS)
    return replace(
        tiled[0],
        words=torch.cat([w.words for w in tiled]),
        scales=torch.cat([functional.pad(w.scales, padding) for w in tiled], dim=1),
        zeros=torch.cat([functional.pad(w.zeros, padding) for w in tiled], dim=1),
        affine=None,
    )


def unstack(stacked: Matrix, count: int, outputs: int) -> list[Matrix]:
    """The weights of a `stack`, as views of it. Only int4's scales and zeros are copied."""
    total = stacked.shape[0]
    shares = [slice(start, start + outputs) for start in range(0, total, total // count)]
    if isinstance(stacked, Tensor):
        return [stacked[share] for share in shares]
    if not isinstance(stacked, TiledFourBit):
        return [stacked.outputs(share) for share in shares]
    return [
        replace(
            stacked,
            words=words,
            scales=stacked.scales[:, share].contiguous(),
            zeros=stacked.zeros[:, share].contiguous(),
        )
        for share, words in zip(shares, stacked.words.chunk(count), strict=True)
    ]
