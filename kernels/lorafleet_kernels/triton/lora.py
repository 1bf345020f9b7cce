"""Batched multi-adapter LoRA in two kernels: `shrink` gives A x, and `expand` adds B of that.

A program takes one chunk of tokens, so it reads one adapter. Each sum has one owner and one
order: the shrink's partial sums are stored apart and added by the expand, never atomically.
Ranks and offsets are read on the device, so a captured launch serves any adapters.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.tables import CHUNK_TOKENS, MATRIX_ALIGNMENT, LoraBatch, Projection

_RANKS = 16
_RANK_PROGRAMS = 4  # the most that share a chunk's ranks; each takes a tile after another
_MOST_SPLITS, _SPLIT_FEATURES = 8, 512


# Triton would compile again for sizes of 1 and for multiples of 16, on some request's path.
@triton.jit(do_not_specialize=["first_module", "modules", "parts", "max_rank"])
def shrink(
    low, x, arena, places, chunks,
    first_module, modules, parts, max_rank, in_features,
    ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """low[token, part, split, rank] = x[token, split's inputs] . A[rank, split's inputs]"""
    chunk = chunks + tl.program_id(0) * 3
    part, split = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    place = places + (tl.load(chunk + 2).to(tl.int64) * modules + first_module + part) * 4
    rank, count = tl.load(place + 2).to(tl.int32), tl.load(chunk + 1)
    if (count == 0) | (tl.program_id(2) * RANKS >= rank):
        return
    rows = tl.arange(0, ROWS)
    tokens = tl.load(chunk).to(tl.int64) + rows
    live = rows < count
    matrix = arena + tl.multiple_of(tl.load(place), ALIGNMENT)

    for first in range(tl.program_id(2) * RANKS, rank, tl.num_programs(2) * RANKS):
        ranks = first + tl.arange(0, RANKS).to(tl.int64)
        a = matrix + ranks[None, :] * in_features
        total = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(split * DEPTH, in_features, SPLITS * DEPTH):
            k = start + tl.arange(0, DEPTH)
            inside = k < in_features
            inputs = tl.load(
                x + tokens[:, None] * in_features + k[None, :], live[:, None] & inside[None, :], 0.0
            )
            weights = tl.load(a + k[:, None], inside[:, None] & (ranks < rank)[None, :], 0.0)
            total = tl.dot(inputs, weights, total, input_precision="ieee")
        to = low + ((tokens[:, None] * parts + part) * SPLITS + split) * max_rank + ranks[None, :]
        tl.store(to, total, live[:, None] & (ranks < rank)[None, :])


@triton.jit(do_not_specialize=["first_module", "modules", "parts", "max_rank"])
def expand(
    y, low, arena, floats, places, scales, chunks,
    first_module, modules, parts, max_rank, width0, width1, width2,
    ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """y[token, part's columns] += scale * sum(low[token, part]) @ B, and then the affine."""
    chunk, part = chunks + tl.program_id(0) * 3, tl.program_id(1)
    entry = tl.load(chunk + 2).to(tl.int64) * modules + first_module + part
    rank, affine = tl.load(places + entry * 4 + 2).to(tl.int32), tl.load(places + entry * 4 + 3)
    width = tl.where(part == 0, width0, tl.where(part == 1, width1, width2))
    count = tl.load(chunk + 1)
    if (count == 0) | ((rank == 0) & (affine < 0)) | (tl.program_id(2) * COLUMNS >= width):
        return
    rows = tl.arange(0, ROWS)
    tokens = tl.load(chunk).to(tl.int64) + rows
    live = rows < count
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    b = arena + tl.multiple_of(tl.load(places + entry * 4 + 1), ALIGNMENT) + columns[None, :]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rank, RANKS):
        ranks = start + tl.arange(0, RANKS).to(tl.int64)
        partial = low + (tokens[:, None] * parts + part) * SPLITS * max_rank + ranks[None, :]
        shrunk = tl.zeros((ROWS, RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            shrunk += tl.load(
                partial + split * max_rank, live[:, None] & (ranks < rank)[None, :], 0.0
            )
        weights = tl.load(
            b + ranks[:, None] * width, (ranks < rank)[:, None] & inside[None, :], 0.0
        )
        total = tl.dot(shrunk.to(weights.dtype), weights, total, input_precision="ieee")

    first_column = tl.where(part > 0, width0, 0) + tl.where(part > 1, width1, 0)
    out = y + tokens[:, None] * (width0 + width1 + width2) + first_column + columns[None, :]
    mask = live[:, None] & inside[None, :]
    # The scale comes last and in fp32, where a large one cannot overflow fp16 on the way.
    total = tl.load(out, mask).to(tl.float32) + total * tl.load(scales + entry)
    if affine >= 0:
        gains = floats + affine + columns
        total = total * tl.load(gains, inside)[None, :] + tl.load(gains + width, inside)[None, :]
    tl.store(out, total.to(y.dtype.element_ty), mask)


def tiles(
    chunk_tokens: int, in_features: int, dtype: torch.dtype
) -> tuple[dict[str, int], dict[str, int]]:
    """Of the shrink and the expand. Decode has too few chunks to fill a GPU, so it splits more."""
    decode = chunk_tokens <= CHUNK_TOKENS
    splits = min(_MOST_SPLITS if decode else 2, triton.cdiv(in_features, _SPLIT_FEATURES))
    both = {"ROWS": chunk_tokens, "RANKS": _RANKS, "SPLITS": splits, "ALIGNMENT": MATRIX_ALIGNMENT}
    depth, columns = (256 // dtype.itemsize, 256) if decode else (128 // dtype.itemsize, 128)
    return both | {"DEPTH": depth}, both | {"COLUMNS": columns}


def add_lora(y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
    weights, parts, chunks = batch.weights, len(projection.widths), len(batch.chunks)
    inward, outward = tiles(batch.chunk_tokens, x.shape[1], x.dtype)
    low = x.new_empty(len(x), parts, inward["SPLITS"], batch.max_rank, dtype=torch.float32)
    sizes = (projection.first_module, weights.scales.shape[1], parts, batch.max_rank)
    rank_programs = min(_RANK_PROGRAMS, triton.cdiv(batch.max_rank, _RANKS))
    shrink[chunks, parts * inward["SPLITS"], rank_programs](
        low, x, weights.arena, weights.places, batch.chunks, *sizes, x.shape[1], **inward
    )
    expand[chunks, parts, triton.cdiv(max(projection.widths), outward["COLUMNS"])](
        y, low, weights.arena, weights.floats, weights.places, weights.scales, batch.chunks,
        *sizes, *projection.padded_widths, **outward,
    )  # fmt: skip
