"""Batched multi-adapter LoRA in two kernels: `shrink` gives A x, and `expand` adds B of that.

A program takes every so many chunks of tokens, each of one adapter, until it meets the table's
padding. Each sum has one owner and one order: the shrink's partial sums are stored apart and added
by the expand, never atomically.

Ranks and offsets are read on the device, so a captured launch serves any adapters.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.tables import CHUNK_TOKENS, MATRIX_ALIGNMENT, Projection
from lorafleet_kernels.triton.tables import (
    PROMPT_CHUNK,
    TritonLoraBatch,
    decode_programs,
    prompt_programs,
)

_RANKS = 16
_RANK_PROGRAMS = 4  # the most that share a chunk's ranks; each takes a tile after another
_MOST_SPLITS, _SPLIT_FEATURES = 8, 512
_ROOM = 2048  # sums for each token and part. A high rank fits by having fewer splits.


# Triton would compile again for sizes of 1 and for multiples of 16, on some request's path.
_ANY_SIZE = ["chunk_count", "first_module", "modules", "parts", "room"]


@triton.jit(do_not_specialize=_ANY_SIZE)
def shrink(
    low, x, arena, places, chunks,
    chunk_count, first_module, modules, parts, room, in_features,
    ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """low[token, part, split, rank] = x[token, split's inputs] . A[rank, split's inputs]"""
    index, part, split = tl.program_id(0), tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    count = tl.load(chunks + index * 3 + 1)
    while count > 0:
        chunk = chunks + index * 3
        place = places + (tl.load(chunk + 2).to(tl.int64) * modules + first_module + part) * 4
        rank = tl.load(place + 2).to(tl.int32)
        splits = tl.minimum(room // tl.maximum(rank, 1), SPLITS)
        if (tl.program_id(2) * RANKS < rank) & (split < splits):
            rows = tl.arange(0, ROWS)[:, None]
            tokens, live = tl.load(chunk).to(tl.int64) + rows, rows < count
            matrix = arena + tl.multiple_of(tl.load(place), ALIGNMENT)
            for first in range(tl.program_id(2) * RANKS, rank, tl.num_programs(2) * RANKS):
                ranks = first + tl.arange(0, RANKS).to(tl.int64)[None, :]
                a, own, used = matrix + ranks * in_features, x + tokens * in_features, ranks < rank
                total = tl.zeros((ROWS, RANKS), tl.float32)
                for start in range(split * DEPTH, in_features, splits * DEPTH):
                    k = start + tl.arange(0, DEPTH)
                    inside = k < in_features
                    inputs = tl.load(own + k[None, :], live & inside[None, :], 0.0)
                    weights = tl.load(a + k[:, None], inside[:, None] & used, 0.0)
                    total = tl.dot(inputs, weights, total, input_precision="ieee")
                to = low + (tokens * parts + part) * room + split * rank + ranks
                tl.store(to, total, live & used)
        index += tl.num_programs(0)
        count = tl.load(chunks + index * 3 + 1, index < chunk_count, 0)


@triton.jit(do_not_specialize=_ANY_SIZE)
def expand(
    y, low, arena, floats, places, scales, chunks,
    chunk_count, first_module, modules, parts, room, width0, width1, width2,
    ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """y[token, part's columns] += scale * sum(low[token, part]) @ B, and then the affine."""
    index, part = tl.program_id(0), tl.program_id(1)
    width = tl.where(part == 0, width0, tl.where(part == 1, width1, width2))
    count = tl.load(chunks + index * 3 + 1, tl.program_id(2) * COLUMNS < width, 0)
    while count > 0:
        chunk = chunks + index * 3
        entry = tl.load(chunk + 2).to(tl.int64) * modules + first_module + part
        place = places + entry * 4
        rank, affine = tl.load(place + 2).to(tl.int32), tl.load(place + 3)
        if (rank > 0) | (affine >= 0):
            rows = tl.arange(0, ROWS)[:, None]
            tokens, live = tl.load(chunk).to(tl.int64) + rows, rows < count
            columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            inside = columns < width
            b = arena + tl.multiple_of(tl.load(place + 1), ALIGNMENT) + columns

            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for start in range(0, rank, RANKS):
                ranks = start + tl.arange(0, RANKS).to(tl.int64)
                partial = low + (tokens * parts + part) * room + ranks[None, :]
                shrunk = tl.zeros((ROWS, RANKS), tl.float32)
                used = live & (ranks < rank)[None, :]
                for split in tl.static_range(SPLITS):
                    stored = used & ((split + 1) * rank <= room)
                    shrunk += tl.load(partial + split * rank, stored, 0.0)
                weights = tl.load(b + ranks[:, None] * width, (ranks < rank)[:, None] & inside, 0.0)
                total = tl.dot(shrunk.to(weights.dtype), weights, total, input_precision="ieee")

            first_column = tl.where(part > 0, width0, 0) + tl.where(part > 1, width1, 0)
            out = y + tokens * (width0 + width1 + width2) + first_column + columns
            # The scale comes last and in fp32, where a large one cannot overflow fp16 on the way.
            total = tl.load(out, live & inside).to(tl.float32) + total * tl.load(scales + entry)
            if affine >= 0:
                gains = floats + affine + columns
                total = total * tl.load(gains, inside) + tl.load(gains + width, inside)
            tl.store(out, total.to(y.dtype.element_ty), live & inside)
        index += tl.num_programs(0)
        count = tl.load(chunks + index * 3 + 1, index < chunk_count, 0)


def tiles(
    chunk_tokens: int, in_features: int, dtype: torch.dtype
) -> tuple[dict[str, int], dict[str, int]]:
    """Of the shrink and the expand. Decode has too few chunks to fill a GPU, so it splits more."""
    decode = chunk_tokens <= CHUNK_TOKENS
    splits = min(_MOST_SPLITS if decode else 2, triton.cdiv(in_features, _SPLIT_FEATURES))
    both = {"ROWS": chunk_tokens, "RANKS": _RANKS, "SPLITS": splits, "ALIGNMENT": MATRIX_ALIGNMENT}
    depth, columns = (256 // dtype.itemsize, 256) if decode else (128 // dtype.itemsize, 128)
    return both | {"DEPTH": depth}, both | {"COLUMNS": columns}


def scratch(x: Tensor, projection: Projection, batch: TritonLoraBatch) -> Tensor:
    """Room for the shrink's sums, [tokens, parts, room]."""
    room = min(_MOST_SPLITS * batch.max_rank, max(_ROOM, batch.max_rank))
    return x.new_empty(len(x), len(projection.widths), room, dtype=torch.float32)


def shrink_into(low: Tensor, x: Tensor, projection: Projection, batch: TritonLoraBatch) -> None:
    weights, (_, parts, room) = batch.weights, low.shape
    rank_programs = min(_RANK_PROGRAMS, triton.cdiv(batch.max_rank, _RANKS))
    for chunks, chunk_tokens, programs in _tables(batch, len(low)):
        sizes, _ = tiles(chunk_tokens, x.shape[1], x.dtype)
        shrink[programs, parts * sizes["SPLITS"], rank_programs](
            low, x, weights.arena, weights.places, chunks, len(chunks),
            projection.first_module, weights.scales.shape[1], parts, room, x.shape[1], **sizes,
        )  # fmt: skip


def expand_onto(
    y: Tensor, low: Tensor, in_features: int, projection: Projection, batch: TritonLoraBatch
) -> None:
    weights, (_, parts, room) = batch.weights, low.shape
    for chunks, chunk_tokens, programs in _tables(batch, len(low)):
        _, sizes = tiles(chunk_tokens, in_features, y.dtype)
        expand[programs, parts, triton.cdiv(max(projection.widths), sizes["COLUMNS"])](
            y, low, weights.arena, weights.floats, weights.places, weights.scales, chunks,
            len(chunks), projection.first_module, weights.scales.shape[1], parts, room,
            *projection.padded_widths, **sizes,
        )  # fmt: skip


def _tables(batch: TritonLoraBatch, tokens: int) -> list[tuple[Tensor, int, int]]:
    """The tables that have rows, each with the most tokens in a chunk, and its programs."""
    both = (
        (batch.chunks, CHUNK_TOKENS, decode_programs(batch.chunks)),
        (batch.prompt_chunks, PROMPT_CHUNK, prompt_programs(batch.prompt_chunks, tokens)),
    )
    return [table for table in both if len(table[0])]
