"""x W^T for 4-bit weights, which are widened in registers.

A step of the sum lies within one group. It multiplies by whole numbers, which every dtype holds
exactly, and takes the group's scale afterwards in fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.weights import GROUP_STEP, FourBit

WIDEN_TILE = {"COLUMNS": 128, "DEPTH": 16}


@triton.jit(do_not_specialize=["tokens"])
def four_bit_product(
    y, x, words, scales, zeros,
    tokens, out_features, in_features, group_size,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, inside = rows < tokens, columns < out_features

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, in_features, DEPTH):
        k = start + tl.arange(0, DEPTH)
        used = k < in_features
        inputs = tl.load(
            x + rows[:, None] * in_features + k[None, :], live[:, None] & used[None, :], 0.0
        )
        packed = tl.load(
            words + (k // 8)[:, None] * out_features + columns[None, :],
            used[:, None] & inside[None, :],
            0,
        )
        group = start // group_size * out_features + columns
        zero = tl.load(zeros + group, inside, 0).to(tl.int32)
        levels = ((packed >> (k % 8 * 4)[:, None]) & 15) - zero[None, :]
        product = tl.dot(inputs, levels.to(inputs.dtype), input_precision="ieee")
        total += product * tl.load(scales + group, inside, 0.0)[None, :]
    out = y + rows[:, None] * out_features + columns[None, :]
    tl.store(out, total.to(y.dtype.element_ty), live[:, None] & inside[None, :])


@triton.jit
def widen(
    dense, words, scales, zeros, out_features, in_features, group_size,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """dense[input, output], for a product that torch makes."""
    k = tl.program_id(0).to(tl.int64) * DEPTH + tl.arange(0, DEPTH)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (k < in_features) & (columns < out_features)
    packed = tl.load(words + k // 8 * out_features + columns, inside, 0)
    group = k // group_size * out_features + columns
    zero = tl.load(zeros + group, inside, 0).to(tl.int32)
    levels = ((packed >> (k % 8 * 4).to(tl.int32)) & 15) - zero
    values = levels.to(tl.float32) * tl.load(scales + group, inside, 0.0)
    tl.store(dense + k * out_features + columns, values.to(dense.dtype.element_ty), inside)


def tile(tokens: int, group_size: int) -> dict[str, int]:
    depth = GROUP_STEP if group_size % 32 else 32
    return {"ROWS": 16 if tokens <= 16 else 64, "COLUMNS": 64, "DEPTH": depth}


def linear(x: Tensor, weight: FourBit) -> Tensor:
    out_features, sizes = weight.shape[0], tile(len(x), weight.group_size)
    y = torch.empty(len(x), out_features, dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(len(x), sizes["ROWS"]), triton.cdiv(out_features, sizes["COLUMNS"]))
    four_bit_product[grid](
        y, weight.ordered(x), weight.words, weight.scales, weight.zeros,
        len(x), out_features, weight.in_features, weight.group_size, **sizes,
    )  # fmt: skip
    return y


def linear_in_torch(x: Tensor, weight: FourBit) -> Tensor:
    outputs, inputs = weight.shape
    dense = x.new_empty(inputs, outputs)
    grid = (triton.cdiv(inputs, WIDEN_TILE["DEPTH"]), triton.cdiv(outputs, WIDEN_TILE["COLUMNS"]))
    widen[grid](
        dense, weight.words, weight.scales, weight.zeros, outputs, inputs, weight.group_size,
        **WIDEN_TILE,
    )  # fmt: skip
    return weight.ordered(x) @ dense
