"""x W^T for `Coded` weights, which lie as they do in a checkpoint. It needs no FP8 instructions.

Small steps widen in registers. Large ones widen the whole weight, and use cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.coded.weight import Coded
from lorafleet_kernels.triton import four_bit
from lorafleet_kernels.triton.weight_tiles import arguments, constants, weight_tile

WIDEN_TILE = {"COLUMNS": 32}


@triton.jit(do_not_specialize=["tokens"])
def coded_product(
    y, x, tokens, data, scales, extra, out_features, in_features, group_size,
    FORMAT: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """y[split, token, output], where a split takes every so many tiles of the inputs."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, split = (rows < tokens)[None, :], tl.program_id(2)
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for tile in range(split, tl.cdiv(in_features, 128), tl.num_programs(2)):
        k = tile * 128 + tl.arange(0, 128)[:, None]
        inputs = tl.load(x + rows[None, :] * in_features + k, live & (k < in_features), 0.0)
        weights = weight_tile(
            data, scales, extra, out_features, in_features, group_size, columns, tile,
            FORMAT, STEP, COLUMNS,
        )  # fmt: skip
        total = tl.dot(weights.to(inputs.dtype), inputs, total, input_precision="ieee")
    out = y + (split * tokens + rows)[None, :] * out_features + columns[:, None]
    tl.store(out, total.to(y.dtype.element_ty), live & (columns < out_features)[:, None])


@triton.jit
def widen_coded(
    dense, data, scales, extra, out_features, in_features, group_size,
    FORMAT: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """dense[output, input], for a product that cuBLAS makes."""
    tile, columns = tl.program_id(0), tl.program_id(1).to(tl.int64) * COLUMNS
    columns += tl.arange(0, COLUMNS)
    weights = weight_tile(
        data, scales, extra, out_features, in_features, group_size, columns, tile,
        FORMAT, STEP, COLUMNS,
    )  # fmt: skip
    k = tile * 128 + tl.arange(0, 128)[None, :]
    inside = (columns < out_features)[:, None] & (k < in_features)
    tl.store(dense + columns[:, None] * in_features + k, weights.to(dense.dtype.element_ty), inside)


def tile(tokens: int, group_size: int, dtype: torch.dtype, tensor_cores: bool) -> dict[str, int]:
    """The rows and the columns that one program takes."""
    sizes = four_bit.tile(tokens, group_size, dtype, tensor_cores)
    return {name: sizes[name] for name in ("ROWS", "COLUMNS")}


def linear(x: Tensor, weight: Coded, *, tensor_cores: bool, split: bool) -> Tensor:
    """With `split`, programs share the inputs of a weight whose outputs would not fill a GPU."""
    sizes = tile(len(x), weight.group_size, x.dtype, tensor_cores) | constants(weight)
    given = (weight.ordered(x), len(x), *arguments(weight))
    return four_bit.launch(coded_product, x, weight.shape[0], given, sizes, split)


def linear_in_cublas(x: Tensor, weight: Coded) -> Tensor:
    outputs, inputs = weight.shape
    dense = x.new_empty(outputs, inputs)
    grid = triton.cdiv(inputs, four_bit.TILE_INPUTS), triton.cdiv(outputs, WIDEN_TILE["COLUMNS"])
    widen_coded[grid](dense, *arguments(weight), **constants(weight), **WIDEN_TILE)
    return functional.linear(weight.ordered(x), dense)
