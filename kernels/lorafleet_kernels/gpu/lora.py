"""Batched multi-adapter LoRA in two kernels: `shrink` gives A x, and `expand` adds B of that.

A program takes one chunk of tokens, so it reads one adapter. Each sum has one owner and one
order: the shrink's partial sums are stored apart and added by the expand, never atomically.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.tables import CHUNK_TOKENS, LoraBatch, Projection

SPLITS = 4  # of the input features: a decode step has too few chunks to fill a GPU
SHRINK_TILE = {"ROWS": CHUNK_TOKENS, "RANKS": 16, "DEPTH": 128, "SPLITS": SPLITS}
EXPAND_TILE = {"ROWS": CHUNK_TOKENS, "RANKS": 16, "COLUMNS": 128, "SPLITS": SPLITS}


# Triton would compile again for sizes of 1 and for multiples of 16, on some request's path.
@triton.jit(do_not_specialize=["first_module", "modules", "parts", "max_rank"])
def shrink(
    low, x, arena, places, chunks,
    first_module, modules, parts, max_rank, in_features,
    ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """low[token, part, split, rank] = x[token, split's inputs] . A[rank, split's inputs]"""
    chunk = chunks + tl.program_id(0) * 3
    part, split = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    place = places + (tl.load(chunk + 2).to(tl.int64) * modules + first_module + part) * 4
    rank = tl.load(place + 2)
    if tl.program_id(2) * RANKS >= rank:
        return
    rows = tl.arange(0, ROWS)
    tokens = tl.load(chunk).to(tl.int64) + rows
    live = rows < tl.load(chunk + 1)
    ranks = tl.program_id(2).to(tl.int64) * RANKS + tl.arange(0, RANKS)
    a = arena + tl.load(place) + ranks[None, :] * in_features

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
):  # fmt: skip
    """y[token, part's columns] += scale * sum(low[token, part]) @ B, and then the affine."""
    chunk, part = chunks + tl.program_id(0) * 3, tl.program_id(1)
    entry = tl.load(chunk + 2).to(tl.int64) * modules + first_module + part
    rank, affine = tl.load(places + entry * 4 + 2).to(tl.int32), tl.load(places + entry * 4 + 3)
    width = tl.where(part == 0, width0, tl.where(part == 1, width1, width2))
    if ((rank == 0) & (affine < 0)) | (tl.program_id(2) * COLUMNS >= width):
        return
    rows = tl.arange(0, ROWS)
    tokens = tl.load(chunk).to(tl.int64) + rows
    live = rows < tl.load(chunk + 1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    b = arena + tl.load(places + entry * 4 + 1) + columns[None, :]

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


def add_lora(y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
    weights, parts, chunks = batch.weights, len(projection.widths), len(batch.chunks)
    low = x.new_empty(len(x), parts, SPLITS, batch.max_rank, dtype=torch.float32)
    sizes = (projection.first_module, weights.scales.shape[1], parts, batch.max_rank)
    shrink[chunks, parts * SPLITS, triton.cdiv(batch.max_rank, SHRINK_TILE["RANKS"])](
        low, x, weights.arena, weights.places, batch.chunks, *sizes, x.shape[1], **SHRINK_TILE
    )
    expand[chunks, parts, triton.cdiv(max(projection.widths), EXPAND_TILE["COLUMNS"])](
        y, low, weights.arena, weights.floats, weights.places, weights.scales, batch.chunks,
        *sizes, *projection.three_widths, **EXPAND_TILE,
    )  # fmt: skip
