"""The experts' products with LoRA, in two kernels: `shrink_rows` gives A x, and the other the rest.

A program takes one tile of `Groups`, whose rows share an expert, and goes through the adapters
that those rows have. Ranks and offsets are read on the device, so a captured launch serves any
adapters. Each sum has one owner and one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.experts.interface import ExpertLora
from lorafleet_kernels.experts.triton_routing import Groups
from lorafleet_kernels.tables import MATRIX_ALIGNMENT, Projection
from lorafleet_kernels.triton import weight_tiles
from lorafleet_kernels.triton.weight_tiles import weight_tile
from lorafleet_kernels.weights import Matrix

_RANKS = 16
_FEW_ROWS, _MANY_ROWS = 16, 64  # of a tile
_MOST_DECODE_TOKENS = 128  # the warm-up has a longer prompt, and so compiles for both tiles
_ADAPTER_PROGRAMS = 4  # that share a tile's adapters in the shrink

# Triton would compile again for sizes of 1 and for multiples of 16.
_ANY_SIZE = ["top_k", "rows_per_input", "first_module", "modules", "parts"]


@triton.jit
def _rows_of(tile, order, ROWS: tl.constexpr):
    """A tile's rows, and which of them exist."""
    live = tl.arange(0, ROWS) < tl.load(tile + 2)
    return tl.load(order + tl.load(tile + 1) + tl.arange(0, ROWS), live, 0).to(tl.int64), live


@triton.jit
def _factor(arena, directories, place, expert, size, WHICH: tl.constexpr, ALIGNMENT: tl.constexpr):
    """An expert's A (WHICH is 0) or B (1), as [rank, size], and the rank: 0 if it has no pair."""
    rank, directory = tl.load(place + 2), tl.load(place + 3)
    own = tl.load(directories + directory + 2 * expert + WHICH, (rank > 0) & (directory >= 0), 0)
    matrix = arena + tl.multiple_of(tl.load(place + WHICH), ALIGNMENT) + own * rank * size
    return matrix, tl.where(own < 0, 0, rank).to(tl.int32)


@triton.jit(do_not_specialize=_ANY_SIZE)
def shrink_rows(
    shrunk, x, order, tiles, slots, arena, directories, places,
    top_k, rows_per_input, first_module, modules, parts, room, in_features,
    ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """shrunk[row, part, rank] = x[row's input] . A[rank], for the rows that have a pair."""
    tile, part = tiles + tl.program_id(0) * 3, tl.program_id(1)
    rows, live = _rows_of(tile, order, ROWS)
    left = tl.load(slots + rows // top_k, live, -1)
    inputs = x + (rows // rows_per_input * in_features)[:, None]
    slot, turn = tl.max(left), 0
    while slot >= 0:
        if turn % tl.num_programs(2) == tl.program_id(2):
            place = places + (slot.to(tl.int64) * modules + first_module + part) * 4
            a, rank = _factor(arena, directories, place, tl.load(tile), in_features, 0, ALIGNMENT)
            own = (left == slot)[:, None]
            for first in range(0, rank, RANKS):
                ranks = first + tl.arange(0, RANKS).to(tl.int64)[None, :]
                total, used = tl.zeros((ROWS, RANKS), tl.float32), ranks < rank
                for start in range(0, in_features, DEPTH):
                    k = start + tl.arange(0, DEPTH)
                    inside = k < in_features
                    values = tl.load(inputs + k[None, :], own & inside[None, :], 0.0)
                    at = a + ranks * in_features + k[:, None]
                    weights = tl.load(at, inside[:, None] & used, 0.0)
                    total = tl.dot(values, weights, total, input_precision="ieee")
                to = shrunk + ((rows * parts + part) * room)[:, None] + ranks
                tl.store(to, total.to(shrunk.dtype.element_ty), own & used)
        left = tl.where(left == slot, -1, left)
        slot, turn = tl.max(left), turn + 1


@triton.jit(do_not_specialize=[*_ANY_SIZE, "has_bias"])
def grouped_product(
    y, x, order, tiles, bias, shrunk, slots, arena, directories, places, lora_scales,
    data, scales, extra, out_features, in_features, group_size,
    expert_rows, width, has_bias, top_k, rows_per_input, first_module, modules, parts, room,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr, ALIGNMENT: tl.constexpr,
    FORMAT: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """y[row, part's columns] = scale * shrunk[row, part] @ B + x[row's input] @ W.T + bias

    The weights are one matrix, with `expert_rows` for each expert. With no `room` there is no LoRA.
    """
    tile = tiles + tl.program_id(1) * 3
    if tl.load(tile + 2) == 0:
        return
    expert, across = tl.load(tile).to(tl.int64), tl.cdiv(width, COLUMNS)
    part = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside = (columns < width)[:, None]
    rows, live = _rows_of(tile, order, ROWS)

    # LoRA comes first, so that its scale is applied in fp32 with no second accumulator.
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    left = tl.load(slots + rows // top_k, live & (room > 0), -1)
    entries = left.to(tl.int64) * modules + first_module + part
    factors, slot = tl.load(lora_scales + entries, left >= 0, 0.0), tl.max(left)
    while slot >= 0:
        place = places + (slot.to(tl.int64) * modules + first_module + part) * 4
        b, rank = _factor(arena, directories, place, expert, width, 1, ALIGNMENT)
        own, sums = (left == slot)[None, :], shrunk + ((rows * parts + part) * room)[None, :]
        for first in tl.range(0, rank, RANKS, num_stages=1):
            ranks = first + tl.arange(0, RANKS).to(tl.int64)
            used = ranks < rank
            low = tl.load(sums + ranks[:, None], own & used[:, None], 0.0)
            up = tl.load(b + ranks[None, :] * width + columns[:, None], inside & used[None, :], 0.0)
            total = tl.dot(up, low, total, input_precision="ieee")
        left = tl.where(left == slot, -1, left)
        slot = tl.max(left)
    total *= factors[None, :]

    outputs, inputs = part * width + columns, x + (rows // rows_per_input * in_features)[None, :]
    for step in range(tl.cdiv(in_features, 128)):
        k = step * 128 + tl.arange(0, 128)[:, None]
        values = tl.load(inputs + k, live[None, :] & (k < in_features), 0.0)
        weights = weight_tile(
            data, scales, extra, out_features, in_features, group_size,
            expert * expert_rows + outputs, step, FORMAT, STEP, COLUMNS,
        )  # fmt: skip
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    total += tl.load(bias + expert * parts * width + outputs[:, None], inside & (has_bias > 0), 0.0)
    out = y + (rows * parts * width)[None, :] + outputs[:, None]
    tl.store(out, total.to(y.dtype.element_ty), live[None, :] & inside)


def tile_rows(tokens: int, top_k: int, experts: int, wide: bool) -> int:
    """`wide` says that tensor cores take the products, and so that a thread holds little."""
    many = tokens > _MOST_DECODE_TOKENS or tokens * top_k > _FEW_ROWS * experts
    return _MANY_ROWS if wide and many else _FEW_ROWS


def tiles(rows: int, wide: bool) -> tuple[dict[str, int], dict[str, int]]:
    """Of the shrink and the product."""
    both = {"ROWS": rows, "RANKS": _RANKS, "ALIGNMENT": MATRIX_ALIGNMENT}
    depth = 256 if wide and rows == _FEW_ROWS else 64
    return both | {"DEPTH": depth}, both | {"COLUMNS": 64 if wide else 32}


def multiply(
    y: Tensor,
    x: Tensor,
    matrix: Matrix,
    experts: int,
    bias: Tensor | None,
    projection: Projection,
    groups: Groups,
    lora: ExpertLora,
    *,
    wide: bool,
) -> None:
    """Fills the rows of `y` that are in `groups`. A `max_rank` of 0 says that none has LoRA."""
    parts, width, weights = len(projection.widths), projection.widths[0], lora.weights
    room = triton.cdiv(lora.max_rank, _RANKS) * _RANKS
    shrunk = x.new_empty(len(y), parts, room)
    tables = lora.slots, weights.arena, weights.arena.view(torch.int32), weights.places
    modules = projection.first_module, weights.scales.shape[1]
    sizes = groups.top_k, len(y) // len(x), *modules, parts, room
    shrink, product = tiles(groups.tile_rows, wide)
    if room:
        # The interpreter's time goes by programs.
        programs = min(len(lora.slots), 2 if x.is_cpu else _ADAPTER_PROGRAMS)
        shrink_rows[len(groups.tiles), parts, programs](
            shrunk, x, groups.order, groups.tiles, *tables, *sizes, x.shape[1], **shrink
        )
    grouped_product[parts * triton.cdiv(width, product["COLUMNS"]), len(groups.tiles)](
        y, x, groups.order, groups.tiles, x if bias is None else bias, shrunk, *tables,
        weights.scales, *weight_tiles.arguments(matrix),
        matrix.shape[0] // experts, width, int(bias is not None), *sizes,
        **product, **weight_tiles.constants(matrix),
    )  # fmt: skip
