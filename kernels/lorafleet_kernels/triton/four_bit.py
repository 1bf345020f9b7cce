"""x W^T for 4-bit weights, in three ways that read one copy of them.

The copy is laid out for torch's int4 kernel, which takes the smallest steps where it fits. Large
steps widen the weight and use cuBLAS. Our own kernel takes the rest, and widens in registers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.weights import FourBit, pack_nibbles, unpack_nibbles

TILE_OUTPUTS, TILE_INPUTS = 8, 128  # of the layout
TORCH_TOKENS = 16  # torch's kernel reads the whole weight again for each 16
TORCH_GROUPS = (32, 64, 128, 256)
_PROGRAMS, _MOST_SPLITS, _SPLIT_INPUTS = 512, 8, 512
SUM_TILE = {"ELEMENTS": 1024}


@dataclass(frozen=True, kw_only=True)
class TiledFourBit(FourBit):
    """A 4-bit weight whose words are int32 [outputs / 8, inputs / 128, 32, 4], padded to tiles.

    In a tile, nibble `4 h + i` of word `[4 n + q, j]` is output `n`'s input `32 j + 8 i + 2 q + h`,
    which is the order in which tensor cores take them.
    """

    # For torch's kernel, if it fits: bfloat16 [groups, outputs, 2], a scale and the value of an 8.
    affine: Tensor | None

    @classmethod
    def of(cls, plain: FourBit, for_torch: bool) -> "TiledFourBit":
        (outputs, inputs), group = plain.shape, plain.group_size
        padding = (0, -outputs % TILE_OUTPUTS, 0, -len(plain.words) % (TILE_INPUTS // 8))
        nibbles = unpack_nibbles(functional.pad(plain.words, padding))
        # [input tile, j, i, q, h, output tile, n] to [h, i, output tile, input tile, n, q, j]
        nibbles = nibbles.view(-1, 4, 4, 4, 2, nibbles.shape[1] // TILE_OUTPUTS, TILE_OUTPUTS)
        nibbles = nibbles.permute(4, 2, 5, 0, 6, 3, 1)
        words = pack_nibbles(nibbles.reshape(8, -1)).view(*nibbles.shape[2:4], 32, 4)
        whole = not (outputs % TILE_OUTPUTS or inputs % TILE_INPUTS or inputs % group)
        affine = None
        if for_torch and whole and group in TORCH_GROUPS:
            eights = (8 - plain.zeros.float()) * plain.scales
            affine = torch.stack([plain.scales, eights], dim=2).bfloat16()
        return cls(words, plain.scales, plain.zeros, group, inputs, plain.order, affine=affine)

    @property
    def shape(self) -> tuple[int, int]:
        return self.scales.shape[1], self.in_features

    @property
    def nbytes(self) -> int:
        return super().nbytes + (0 if self.affine is None else self.affine.nbytes)

    def outputs(self, rows: slice) -> FourBit:
        """These consecutive outputs, in the plain layout."""
        start, stop, _ = rows.indices(self.shape[0])
        tiles = self.words[start // TILE_OUTPUTS : -(-stop // TILE_OUTPUTS)]
        nibbles = unpack_nibbles(tiles.view(1, -1)).view(2, 4, *tiles.shape[:2], TILE_OUTPUTS, 4, 4)
        nibbles = nibbles.permute(3, 6, 1, 5, 0, 2, 4).flatten(5).flatten(0, 4)
        words = pack_nibbles(nibbles[: self.in_features, start % TILE_OUTPUTS :][:, : stop - start])
        scales, zeros = self.scales[:, rows], self.zeros[:, rows]
        return FourBit(words, scales, zeros, self.group_size, self.in_features, self.order)

    def dense(self) -> Tensor:
        return self.outputs(slice(None)).dense()


@triton.jit
def _tile(
    words, scales, zeros, columns, tile, out_features, in_features, group_size,
    BFLOAT: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """These outputs' nibbles less their zeros, in 16 bits, and a scale for each STEP of them."""
    inside = columns < out_features
    first = (columns // 8 * tl.cdiv(in_features, 128) + tile) * 128 + columns % 8 * 16
    packed = tl.load(words + first[:, None] + tl.arange(0, 16)[None, :], inside[:, None], 0)
    packed = tl.permute(tl.reshape(packed, (COLUMNS, 4, 4)), (0, 2, 1))
    pairs = packed[:, :, None, :] >> 4 * tl.arange(0, 4)[None, None, :, None] & 0x000F000F
    k = tile * 128 + tl.arange(0, 128 // STEP) * STEP
    group = (k // group_size)[None, :] * out_features + columns[:, None]
    used = inside[:, None] & (k < in_features)[None, :]
    # A GPU converts integers slowly. But from 128 on in bfloat16, and from 1024 on in float16, the
    # low bits count in ones, so adding to the bits of 160 or of 1056 converts two nibbles at once.
    offset = ((0x4320 if BFLOAT else 0x6420) - tl.load(zeros + group, used, 0).to(tl.int32)) * 65537
    pairs = tl.reshape(pairs, (COLUMNS, 128 // STEP, STEP // 2)) + offset[:, :, None]
    bits = tl.reshape(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), (COLUMNS, 128))
    if BFLOAT:
        levels = bits.to(tl.bfloat16, bitcast=True) - 160.0
    else:
        levels = bits.to(tl.float16, bitcast=True) - 1056.0
    return levels, tl.load(scales + group, used, 0.0)


@triton.jit
def _scaled(levels, factors, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    by_step = tl.reshape(levels, (COLUMNS, 128 // STEP, STEP)).to(tl.float32)
    return tl.reshape(by_step * factors[:, :, None], (COLUMNS, 128))


@triton.jit
def int4_tile(
    words, scales, zeros, columns, tile, out_features, in_features, group_size,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """These outputs' weights for 128 inputs, in fp32."""
    levels, factors = _tile(
        words, scales, zeros, columns, tile, out_features, in_features, group_size,
        False, COLUMNS, STEP,
    )  # fmt: skip
    return _scaled(levels, factors, COLUMNS, STEP)


@triton.jit(do_not_specialize=["tokens"])
def four_bit_product(
    y, x, words, scales, zeros, tokens, out_features, in_features, group_size,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """y[split, token, output], where a split takes every so many tiles of the inputs."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, split = (rows < tokens)[None, :], tl.program_id(2)
    # The weights are the left operand, which an H100's tensor cores can take from registers.
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for tile in range(split, tl.cdiv(in_features, 128), tl.num_programs(2)):
        k = tile * 128 + tl.arange(0, 128)[:, None]
        inputs = tl.load(x + rows[None, :] * in_features + k, live & (k < in_features), 0.0)
        levels, factors = _tile(
            words, scales, zeros, columns, tile, out_features, in_features, group_size,
            inputs.dtype == tl.bfloat16, COLUMNS, STEP,
        )  # fmt: skip
        if STEP == 128:  # one scale, so it can wait for the sum
            total += tl.dot(levels.to(inputs.dtype), inputs, input_precision="ieee") * factors
        else:
            weights = _scaled(levels, factors, COLUMNS, STEP).to(inputs.dtype)
            total = tl.dot(weights, inputs, total, input_precision="ieee")
    out = y + (split * tokens + rows)[None, :] * out_features + columns[:, None]
    tl.store(out, total.to(y.dtype.element_ty), live & (columns < out_features)[:, None])


@triton.jit(do_not_specialize=["tokens", "count"])
def add_splits(y, sums, tokens, out_features, count, ELEMENTS: tl.constexpr):
    size = tokens * out_features
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    total = tl.zeros((ELEMENTS,), tl.float32)
    for split in range(count):
        total += tl.load(sums + split * size + at, at < size, 0.0)
    tl.store(y + at, total.to(y.dtype.element_ty), at < size)


@triton.jit
def widen(
    dense, words, scales, zeros, out_features, in_features, group_size,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """dense[output, input], for a product that cuBLAS makes."""
    tile, columns = tl.program_id(0), tl.program_id(1).to(tl.int64) * COLUMNS
    columns += tl.arange(0, COLUMNS)
    weights = int4_tile(
        words, scales, zeros, columns, tile, out_features, in_features, group_size, COLUMNS, STEP
    )
    k = tile * 128 + tl.arange(0, 128)[None, :]
    inside = (columns < out_features)[:, None] & (k < in_features)
    tl.store(dense + columns[:, None] * in_features + k, weights.to(dense.dtype.element_ty), inside)


def widen_tile(group_size: int) -> dict[str, int]:
    return {"COLUMNS": 64, "STEP": math.gcd(group_size, TILE_INPUTS)}


def tile(tokens: int, group_size: int, dtype: torch.dtype, tensor_cores: bool) -> dict[str, int]:
    """Smaller without tensor cores, where a thread holds its operands whole."""
    if tensor_cores and dtype.itemsize == 2:
        return widen_tile(group_size) | {"ROWS": 16 if tokens <= 16 else 64}
    return widen_tile(group_size) | {"ROWS": 16, "COLUMNS": 32}


def most_tokens(dtype: torch.dtype, tensor_cores: bool) -> int:
    """Above this, widening once for each tile of tokens costs more than a pass through memory."""
    return 128 if tensor_cores and dtype.itemsize == 2 else 64


def linear(x: Tensor, weight: TiledFourBit, *, tensor_cores: bool, split: bool) -> Tensor:
    """With `split`, programs share the inputs of a weight whose outputs would not fill a GPU."""
    (outputs, inputs), sizes = weight.shape, tile(len(x), weight.group_size, x.dtype, tensor_cores)
    tensors = (weight.ordered(x), weight.words, weight.scales, weight.zeros)
    given = (*tensors, len(x), outputs, inputs, weight.group_size)
    return launch(four_bit_product, x, outputs, given, sizes, split)


def launch(
    product: Any, x: Tensor, outputs: int, given: Sequence[Any], sizes: dict[str, int], split: bool
) -> Tensor:
    """Runs a kernel that writes y[split, token, output] from `given`, and adds its splits up."""
    grid = (triton.cdiv(len(x), sizes["ROWS"]), triton.cdiv(outputs, sizes["COLUMNS"]))
    splits = max(1, min(_MOST_SPLITS, _PROGRAMS // grid[1], x.shape[1] // _SPLIT_INPUTS) * split)
    y = x.new_empty(len(x), outputs)
    sums = y if splits == 1 else x.new_empty(splits, *y.shape, dtype=torch.float32)
    product[(*grid, splits)](sums, *given, **sizes)
    if splits > 1:
        programs = triton.cdiv(y.numel(), SUM_TILE["ELEMENTS"])
        add_splits[(programs,)](y, sums, len(x), outputs, splits, **SUM_TILE)
    return y


def linear_in_cublas(x: Tensor, weight: TiledFourBit) -> Tensor:
    (outputs, inputs), sizes = weight.shape, widen_tile(weight.group_size)
    dense = x.new_empty(outputs, inputs)
    widen[triton.cdiv(inputs, TILE_INPUTS), triton.cdiv(outputs, sizes["COLUMNS"])](
        dense, weight.words, weight.scales, weight.zeros, outputs, inputs, weight.group_size,
        **sizes,
    )  # fmt: skip
    return functional.linear(weight.ordered(x), dense)


def linear_in_torch(x: Tensor, weight: TiledFourBit) -> Tensor:
    """For bfloat16 on sm_80 or later, and a weight that has an `affine`."""
    assert weight.affine is not None
    return torch._weight_int4pack_mm(
        weight.ordered(x), weight.words, weight.group_size, weight.affine
    )
