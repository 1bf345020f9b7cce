"""Causal attention over the paged cache: one tiling for single tokens, and one for prompts.

A program takes rows of one chunk and one KV head. A row is a (token, query head) pair, so the
heads of a group share each load of the keys and values. Lengths are read on the device.

Single tokens are too few to fill a GPU, so their keys are split between programs as the table says
(`tables.share_splits`), and `merge` adds a token's splits in order.

torch's `varlen_attn` cannot take the prompts: the FlashAttention 2 under it needs pages of a
multiple of 256 tokens, and keys that are not transposed.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_kernels.tables import BLOCK_TOKENS, KVCache, Scoring
from lorafleet_kernels.triton.tables import PROMPT_CHUNK, TritonAttentionBatch, prompt_programs

_BITS = tl.constexpr(1 / math.log(2))


@triton.jit
def _add_keys(
    peak, mass, total, queries, positions, keys, values, table, stride, start, end,
    scale, cap, window,
    MASKED: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """One tile of the online softmax. Unless MASKED, every row sees all of its keys."""
    seen, dims = start + tl.arange(0, KEYS), tl.arange(0, DIMS)
    key_mask, value_mask = (dims < HEAD_DIM)[:, None], (dims < HEAD_DIM)[None, :]
    if MASKED:
        # Keys are loaded in whole blocks, which lets the loads be wide. The rest of a block may
        # hold anything, NaN too: its scores are replaced, and its values are not loaded.
        held = seen < (end + BLOCK - 1) // BLOCK * BLOCK
        key_mask, value_mask = key_mask & held[None, :], value_mask & (seen < end)[:, None]
        blocks = tl.load(table + seen // BLOCK, held, 0)
    else:
        blocks = tl.load(table + seen // BLOCK)
    pages = blocks.to(tl.int64) * stride
    k = tl.load(keys + (pages + seen % BLOCK)[None, :] + dims[:, None] * BLOCK, key_mask, 0.0)
    scores = tl.dot(queries, k, input_precision="ieee") * scale
    if cap > 0:
        scores = (2 * tl.sigmoid(scores * (2 / cap)) - 1) * cap
    if MASKED:
        age = positions[:, None] - seen[None, :]
        scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    places = (pages + seen % BLOCK * HEAD_DIM)[:, None] + dims[None, :]
    v = tl.load(values + places, value_mask, 0.0)
    total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
    return new_peak, mass * decay + tl.sum(weights, 1), total


@triton.jit
def _attend(
    out, sums, weights_of, q, keys, values, chunk, count, tables,
    stride, heads, kv_heads, scale, cap, window, sinks, sink_stride,
    SINGLE: tl.constexpr, UNMASKED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    DIMS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """This program's rows of one chunk, or with SINGLE of one split."""
    group, first_row = heads // kv_heads, tl.program_id(2) * ROWS
    position, kv_head = tl.load(chunk + 2), tl.program_id(1)
    earliest = position + first_row // group
    begin = tl.maximum(earliest + 1 - window, 0) // BLOCK * BLOCK
    end = position + tl.minimum((first_row + ROWS - 1) // group + 1, count)
    if SINGLE:
        splits = tl.load(chunk + 5)
        share = ((end - begin - 1) // (splits * KEYS) + 1) * KEYS
        begin += tl.load(chunk + 4) * share
        end = tl.minimum(begin + share, end)
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, DIMS)
    tokens, head = tl.load(chunk).to(tl.int64) + rows // group, kv_head * group + rows % group
    at = (tokens * heads + head)[:, None] * HEAD_DIM + dims[None, :]
    live = (rows < count * group)[:, None] & (dims < HEAD_DIM)[None, :]
    queries = tl.load(q + at, live, 0.0)
    positions = position + tl.minimum(rows // group, count - 1)
    table = tables + tl.load(chunk + 3)
    keys += kv_head * HEAD_DIM * BLOCK
    values += kv_head * HEAD_DIM * BLOCK

    # A sink is a key that comes before all others, in a token's first split.
    has_sink = (rows < count * group) & (sink_stride >= 0)
    if SINGLE:
        has_sink &= tl.load(chunk + 4) == 0
    sink = tl.load(sinks + tokens * sink_stride + head, has_sink, float("-inf"))
    peak = tl.maximum(sink * _BITS, -1e30)  # finite, since a window may hide a whole tile
    mass = has_sink.to(tl.float32)
    total = tl.zeros((ROWS, DIMS), tl.float32)
    # The tiles that every row sees whole lie between the window's edge and the diagonal.
    clear_from, clear = begin, 0
    if UNMASKED:
        clear_from += tl.cdiv(tl.maximum(end - window - begin, 0), KEYS) * KEYS
        clear = tl.maximum(earliest + 1 - clear_from, 0) // KEYS * KEYS
        for start in range(clear_from, clear_from + clear, KEYS):
            peak, mass, total = _add_keys(
                peak, mass, total, queries, positions, keys, values, table, stride, start, end,
                scale, cap, window, False, KEYS, DIMS, HEAD_DIM, BLOCK,
            )  # fmt: skip
    for start in range(begin, end - clear, KEYS):
        peak, mass, total = _add_keys(
            peak, mass, total, queries, positions, keys, values, table, stride,
            start + tl.where(start < clear_from, 0, clear) if UNMASKED else start, end,
            scale, cap, window, True, KEYS, DIMS, HEAD_DIM, BLOCK,
        )  # fmt: skip
    if SINGLE and splits > 1:
        part = tl.program_id(0).to(tl.int64) * heads + head
        tl.store(sums + part[:, None] * HEAD_DIM + dims[None, :], total, live)
        tl.store(weights_of + part * 2, peak, rows < group)
        tl.store(weights_of + part * 2 + 1, mass, rows < group)
    else:
        tl.store(out + at, (total / mass[:, None]).to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["window", "sink_stride"])
def single_attention(
    out, sums, weights_of, q, keys, values, splits, tables,
    stride, heads, kv_heads, scale, cap, window, sinks, sink_stride,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one split. `stride` is from block to block."""
    split = splits + tl.program_id(0) * 6
    if tl.load(split + 1) > 0:
        _attend(
            out, sums, weights_of, q, keys, values, split, 1, tables,
            stride, heads, kv_heads, scale, cap, window, sinks, sink_stride,
            True, False, ROWS, KEYS, DIMS, HEAD_DIM, BLOCK,
        )  # fmt: skip


@triton.jit(do_not_specialize=["chunk_count", "window", "sink_stride"])
def prompt_attention(
    out, q, keys, values, chunks, tables, chunk_count,
    stride, heads, kv_heads, scale, cap, window, sinks, sink_stride,
    UNMASKED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes every so many chunks, until it meets the table's padding."""
    index = tl.program_id(0)
    count = tl.load(chunks + index * 4 + 1)
    while count > 0:
        if tl.program_id(2) * ROWS < count * (heads // kv_heads):
            _attend(
                out, None, None, q, keys, values, chunks + index * 4, count, tables,
                stride, heads, kv_heads, scale, cap, window, sinks, sink_stride,
                False, UNMASKED, ROWS, KEYS, DIMS, HEAD_DIM, BLOCK,
            )  # fmt: skip
        index += tl.num_programs(0)
        count = tl.load(chunks + index * 4 + 1, index < chunk_count, 0)


@triton.jit
def merge(
    out, sums, weights_of, splits, heads,
    SPLITS: tl.constexpr, HEADS: tl.constexpr, DIMS: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """The program of a token's first split adds them all."""
    first = tl.program_id(0).to(tl.int64)
    count = tl.load(splits + first * 6 + 5)
    if (count < 2) | (tl.load(splits + first * 6 + 4) > 0):
        return
    head, dims = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIMS)
    live = (head < heads)[:, None] & (dims < HEAD_DIM)[None, :]
    peak = tl.full((HEADS,), -1e30, tl.float32)
    mass = tl.zeros((HEADS,), tl.float32)
    total = tl.zeros((HEADS, DIMS), tl.float32)
    for start in range(0, count, SPLITS):
        split = start + tl.arange(0, SPLITS)[:, None]
        part, used = (first + split) * heads + head[None, :], (split < count) & (head < heads)
        peaks = tl.load(weights_of + part * 2, used, -1e30)
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(peaks - new_peak[None, :])
        parts = tl.load(sums + part[:, :, None] * HEAD_DIM + dims, used[:, :, None] & live, 0.0)
        total = total * decay[:, None] + tl.sum(weights[:, :, None] * parts, 0)
        mass = mass * decay + tl.sum(weights * tl.load(weights_of + part * 2 + 1, used, 1.0), 0)
        peak = new_peak
    token = tl.load(splits + first * 6).to(tl.int64)
    at = (token * heads + head)[:, None] * HEAD_DIM + dims[None, :]
    tl.store(out + at, (total / mass[:, None]).to(out.dtype.element_ty), live)


def merge_tile(head_dim: int) -> dict[str, int]:
    dims = max(16, triton.next_power_of_2(head_dim))
    return {"SPLITS": 8, "HEADS": 4, "DIMS": dims, "HEAD_DIM": head_dim}


def tile(single: bool, head_dim: int, dtype: torch.dtype, tensor_cores: bool) -> dict[str, int]:
    """Fewer keys and rows for wide heads, to fit the shared memory of a T4 or an L4."""
    dims = merge_tile(head_dim)["DIMS"]
    wide = tensor_cores and dtype.itemsize == 2
    rows = (16 if single else min(64, 16384 // dims)) if wide else min(16, 4096 // dims)
    return {
        "ROWS": rows,
        "KEYS": min(64, max(16, (16384 if wide else 8192) // (dims * dtype.itemsize))),
        "DIMS": dims,
        "HEAD_DIM": head_dim,
        "BLOCK": BLOCK_TOKENS,
        # The block table's loads take half of the stages, so five give the keys two buffers.
        "num_stages": 2 if dims > 128 else 5 if wide and single else 3,
    }


def attend_singles(
    out: Tensor,
    q: Tensor,
    cache: KVCache,
    batch: TritonAttentionBatch,
    rule: Scoring,
    sinks: Tensor | None,
    *,
    tensor_cores: bool,
    split: bool,
) -> None:
    """Fills the single tokens' rows of `out`. Without `split`, each must have one split."""
    (_, heads, head_dim), kv_heads, count = q.shape, cache.keys.shape[1], len(batch.splits)
    sums, weights = (q.new_empty(count, heads, n, dtype=torch.float32) for n in (head_dim, 2))
    sizes = tile(True, head_dim, q.dtype, tensor_cores)
    single_attention[count, kv_heads, triton.cdiv(heads // kv_heads, sizes["ROWS"])](
        out, sums, weights, q, cache.keys, cache.values, batch.splits, batch.block_tables,
        cache.keys.stride(0), heads, kv_heads, *_in_bits(rule), rule.window,
        *_with_stride(sinks, q), **sizes,
    )  # fmt: skip
    if split:
        sizes = merge_tile(head_dim)
        grid = count, triton.cdiv(heads, sizes["HEADS"])
        merge[grid](out, sums, weights, batch.splits, heads, **sizes)


def attend_prompts(
    out: Tensor,
    q: Tensor,
    cache: KVCache,
    batch: TritonAttentionBatch,
    rule: Scoring,
    sinks: Tensor | None,
    *,
    tensor_cores: bool,
    unmasked: bool,
) -> None:
    """Fills the prompts' rows of `out`."""
    (tokens, heads, head_dim), kv_heads, chunks = q.shape, cache.keys.shape[1], batch.chunks
    sizes = tile(False, head_dim, q.dtype, tensor_cores)
    row_tiles = triton.cdiv(min(tokens, PROMPT_CHUNK) * heads // kv_heads, sizes["ROWS"])
    prompt_attention[prompt_programs(chunks, tokens), kv_heads, row_tiles](
        out, q, cache.keys, cache.values, chunks, batch.block_tables, len(chunks),
        cache.keys.stride(0), heads, kv_heads, *_in_bits(rule), rule.window,
        *_with_stride(sinks, q), UNMASKED=unmasked, **sizes,
    )  # fmt: skip


def _with_stride(sinks: Tensor | None, q: Tensor) -> tuple[Tensor, int]:
    """The sinks, and their stride from token to token. With -1 the pointer is never read."""
    if sinks is None:
        return q.new_empty(0, dtype=torch.float32), -1
    return sinks, sinks.shape[1] if sinks.dim() == 2 else 0


def _in_bits(rule: Scoring) -> tuple[float, float]:
    """The scale and the cap for a softmax in powers of 2, which a GPU has as one instruction."""
    return rule.scale / math.log(2), rule.cap / math.log(2)
