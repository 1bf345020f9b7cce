"""Causal attention over the paged cache, for prefill and decode in one launch.

A program takes rows of one chunk and one KV head. A row is a (token, query head) pair, so the
heads of a group share each load of the keys and values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.tables import BLOCK_TOKENS, CHUNK_TOKENS, AttentionBatch, KVCache, Scoring


@triton.jit(do_not_specialize=["table_stride", "window"])
def paged_attention(
    out, q, keys, values, chunks, tables,
    table_stride, heads, kv_heads, head_dim, scale, cap, window,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    chunk, kv_head = chunks + tl.program_id(0) * 4, tl.program_id(1)
    group, count = heads // kv_heads, tl.load(chunk + 1)
    if tl.program_id(2) * ROWS >= count * group:
        return
    rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)
    tokens = tl.load(chunk).to(tl.int64) + rows // group
    at = (tokens * heads + kv_head * group + rows % group)[:, None] * head_dim + dims[None, :]
    live = (rows < count * group)[:, None] & (dims < head_dim)[None, :]
    queries = tl.load(q + at, live, 0.0)
    positions = tl.load(chunk + 2) + tl.minimum(rows // group, count - 1)
    length = tl.load(chunk + 2) + count
    table = tables + tl.load(chunk + 3).to(tl.int64) * table_stride

    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, since a window may hide a whole tile
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, DIMS), tl.float32)
    for start in range(tl.maximum(tl.load(chunk + 2) + 1 - window, 0), length, KEYS):
        seen = start + tl.arange(0, KEYS)
        cached = seen < length  # the rest of a block may hold anything, NaN too
        blocks = tl.load(table + seen // BLOCK, cached, 0).to(tl.int64)
        pages = (blocks * kv_heads + kv_head) * head_dim * BLOCK
        k = tl.load(
            keys + (pages + seen % BLOCK)[None, :] + dims[:, None] * BLOCK,
            cached[None, :] & (dims < head_dim)[:, None],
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
            cached[:, None] & (dims < head_dim)[None, :],
            0.0,
        )
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        mass = mass * decay + tl.sum(weights, 1)
        peak = new_peak
    tl.store(out + at, (total / mass[:, None]).to(out.dtype.element_ty), live)


def tile(head_dim: int, dtype: torch.dtype) -> dict[str, int]:
    """Fewer keys at once for wide heads, to stay within the 64 KB of shared memory of a T4."""
    dims = max(16, triton.next_power_of_2(head_dim))
    keys = min(64, max(16, 8192 // (dims * dtype.itemsize)))
    return {"ROWS": 16, "KEYS": keys, "DIMS": dims, "BLOCK": BLOCK_TOKENS}


def attention(q: Tensor, cache: KVCache, batch: AttentionBatch, rule: Scoring) -> Tensor:
    _, heads, head_dim = q.shape
    kv_heads, sizes = cache.keys.shape[1], tile(head_dim, q.dtype)
    out = torch.empty_like(q)
    row_tiles = triton.cdiv(CHUNK_TOKENS * heads // kv_heads, sizes["ROWS"])
    paged_attention[len(batch.chunks), kv_heads, row_tiles](
        out, q, cache.keys, cache.values, batch.chunks, batch.block_tables,
        batch.block_tables.shape[1], heads, kv_heads, head_dim,
        float(rule.scale), float(rule.cap), rule.window, **sizes,
    )  # fmt: skip
    return out.flatten(1)
