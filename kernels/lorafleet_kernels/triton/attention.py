"""Causal attention over the paged cache: one tiling for single tokens, and one for prompts.

A program takes rows of one chunk and one KV head. A row is a (token, query head) pair, so the
heads of a group share each load of the keys and values. A single token's keys are split between
programs, and `merge` adds their sums in order. Lengths are read on the device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.tables import BLOCK_TOKENS, AttentionBatch, KVCache, Scoring

_PROGRAMS = 1024  # a few for each multiprocessor of a large GPU
_FEWEST_SPLITS, _MOST_SPLITS = 4, 32
_SHARE_STEP = 128  # keys; a split has a multiple of this, so a short context is not split


@triton.jit
def _share(position, window, splits, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """Where the block of a token's first visible key starts, and how many keys a split takes."""
    first = tl.maximum(position + 1 - window, 0) // BLOCK * BLOCK
    return first, ((position - first) // (splits * STEP) + 1) * STEP


@triton.jit(do_not_specialize=["table_stride", "window", "splits"])
def paged_attention(
    out, sums, weights_of, q, keys, values, chunks, tables,
    table_stride, heads, kv_heads, head_dim, scale, cap, window, splits,
    SINGLE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """With SINGLE it takes the chunks of one token, and else the longer ones."""
    chunk = chunks + tl.program_id(0) * 4
    count = tl.load(chunk + 1)
    if (count != 1) if SINGLE else (count < 2):
        return
    group, position, kv_head = heads // kv_heads, tl.load(chunk + 2), tl.program_id(1)
    if SINGLE:
        split, first_row = tl.program_id(2) % splits, tl.program_id(2) // splits * ROWS
        begin, share = _share(position, window, splits, BLOCK, STEP)
        begin += split * share
        end = tl.minimum(begin + share, position + 1)
        idle = begin >= end
    else:
        first_row = tl.program_id(2) * ROWS
        begin = tl.maximum(position + first_row // group + 1 - window, 0) // BLOCK * BLOCK
        end = position + tl.minimum((first_row + ROWS - 1) // group + 1, count)
        idle = first_row >= count * group
    if idle:
        return
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, DIMS)
    tokens, head = tl.load(chunk).to(tl.int64) + rows // group, kv_head * group + rows % group
    at = (tokens * heads + head)[:, None] * head_dim + dims[None, :]
    live = (rows < count * group)[:, None] & (dims < head_dim)[None, :]
    queries = tl.load(q + at, live, 0.0)
    positions = position + tl.minimum(rows // group, count - 1)
    table = tables + tl.load(chunk + 3).to(tl.int64) * table_stride
    # Keys are loaded in whole blocks, which lets the loads be wide. The rest of a block may hold
    # anything, NaN too: its scores are replaced, and its values are not loaded.
    blocks_end = (end + BLOCK - 1) // BLOCK * BLOCK

    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, since a window may hide a whole tile
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, DIMS), tl.float32)
    for start in range(begin, end, KEYS):
        seen = start + tl.arange(0, KEYS)
        blocks = tl.load(table + seen // BLOCK, seen < blocks_end, 0).to(tl.int64)
        pages = (blocks * kv_heads + kv_head) * head_dim * BLOCK
        k = tl.load(
            keys + (pages + seen % BLOCK)[None, :] + dims[:, None] * BLOCK,
            (seen < blocks_end)[None, :] & (dims < head_dim)[:, None],
            0.0,
        )
        scores = tl.dot(queries, k, input_precision="ieee") * scale
        if cap > 0:
            scores = (2 * tl.sigmoid(scores * (2 / cap)) - 1) * cap
        age = positions[:, None] - seen[None, :]
        scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        v = tl.load(
            values + (pages + seen % BLOCK * head_dim)[:, None] + dims[None, :],
            (seen < end)[:, None] & (dims < head_dim)[None, :],
            0.0,
        )
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        mass = mass * decay + tl.sum(weights, 1)
        peak = new_peak
    if SINGLE:
        part = (tl.program_id(0).to(tl.int64) * splits + split) * heads + head
        tl.store(sums + part[:, None] * head_dim + dims[None, :], total, live)
        tl.store(weights_of + part * 2, peak, rows < group)
        tl.store(weights_of + part * 2 + 1, mass, rows < group)
    else:
        tl.store(out + at, (total / mass[:, None]).to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["window", "splits"])
def merge(
    out, sums, weights_of, chunks, heads, head_dim, window, splits,
    HEADS: tl.constexpr, DIMS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    chunk = chunks + tl.program_id(0) * 4
    if tl.load(chunk + 1) != 1:
        return
    position = tl.load(chunk + 2)
    first, share = _share(position, window, splits, BLOCK, STEP)
    head, dims = (
        tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None],
        tl.arange(0, DIMS)[None, :],
    )
    live = (head < heads) & (dims < head_dim)
    peak = tl.full((HEADS, 1), -1e30, tl.float32)
    mass = tl.zeros((HEADS, 1), tl.float32)
    total = tl.zeros((HEADS, DIMS), tl.float32)
    for split in range((position - first) // share + 1):
        part = (tl.program_id(0).to(tl.int64) * splits + split) * heads + head
        its_peak = tl.load(weights_of + part * 2, head < heads, 0.0)
        new_peak = tl.maximum(peak, its_peak)
        decay, weight = tl.exp(peak - new_peak), tl.exp(its_peak - new_peak)
        total = total * decay + weight * tl.load(sums + part * head_dim + dims, live, 0.0)
        mass = mass * decay + weight * tl.load(weights_of + part * 2 + 1, head < heads, 1.0)
        peak = new_peak
    at = (tl.load(chunk).to(tl.int64) * heads + head) * head_dim + dims
    tl.store(out + at, (total / mass).to(out.dtype.element_ty), live)


def merge_tile(head_dim: int) -> dict[str, int]:
    dims = max(16, triton.next_power_of_2(head_dim))
    return {"HEADS": 4, "DIMS": dims, "BLOCK": BLOCK_TOKENS, "STEP": _SHARE_STEP}


def tile(single: bool, head_dim: int, dtype: torch.dtype, tensor_cores: bool) -> dict[str, int]:
    """Fewer keys at once for wide heads, to fit the shared memory of a T4 or an L4."""
    dims = merge_tile(head_dim)["DIMS"]
    wide = tensor_cores and dtype.itemsize == 2
    return {
        "SINGLE": single,
        "ROWS": 64 if wide and not single else 16,
        "KEYS": min(64, max(16, (16384 if wide else 8192) // (dims * dtype.itemsize))),
        "DIMS": dims,
        "BLOCK": BLOCK_TOKENS,
        "STEP": _SHARE_STEP,
        "num_stages": 2 if dims > 128 else 3,
    }


def attend(
    out: Tensor,
    q: Tensor,
    cache: KVCache,
    batch: AttentionBatch,
    rule: Scoring,
    *,
    single: bool,
    tensor_cores: bool,
) -> None:
    """Fills the rows of `out` whose chunks have a single token, or else those of the others."""
    _, heads, head_dim = q.shape
    chunks, kv_heads = len(batch.chunks), cache.keys.shape[1]
    sizes = tile(single, head_dim, q.dtype, tensor_cores)
    splits, tokens = 1, 1
    if single:
        worthwhile = triton.cdiv(batch.context, _SHARE_STEP)
        wanted = max(_FEWEST_SPLITS, _PROGRAMS // (chunks * kv_heads))
        splits = min(_MOST_SPLITS, wanted, worthwhile)
    else:
        tokens = min(batch.chunk_tokens, max(count for _, count, _, _ in batch.prompts))
    parts = chunks * splits * heads if single else 1
    sums, weights = (q.new_empty(parts, width, dtype=torch.float32) for width in (head_dim, 2))
    rows = tokens * heads // kv_heads
    paged_attention[chunks, kv_heads, triton.cdiv(rows, sizes["ROWS"]) * splits](
        out, sums, weights, q, cache.keys, cache.values, batch.chunks, batch.block_tables,
        1, heads, kv_heads, head_dim,
        float(rule.scale), float(rule.cap), rule.window, splits, **sizes,
    )  # fmt: skip
    if single:
        sizes = merge_tile(head_dim)
        merge[chunks, triton.cdiv(heads, sizes["HEADS"])](
            out, sums, weights, batch.chunks, heads, head_dim, rule.window, splits, **sizes
        )
