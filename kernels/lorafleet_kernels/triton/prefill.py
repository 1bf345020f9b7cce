"""Prompts through torch's kernels, for sm_70 and sm_75, whose tensor cores Triton does not use.

Shapes and offsets come from the host's copy of the tables, so nothing here waits for the device.
"""

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    NO_AFFINE,
    KVCache,
    LoraWeights,
    Projection,
    Scoring,
)
from lorafleet_kernels.triton.tables import LongRun, TritonAttentionBatch

QUERIES = 256  # at once, since each has a row of the mask as long as its context


def add_lora(
    y: Tensor, x: Tensor, projection: Projection, weights: LoraWeights, run: LongRun
) -> None:
    inputs, outputs = x[run.tokens], y[run.tokens].split(list(projection.widths), dim=1)
    for module, out in enumerate(outputs, projection.first_module):
        a_at, b_at, rank, affine_at = run.places[module].tolist()
        if rank:
            a = weights.arena[a_at : a_at + rank * x.shape[1]].view(rank, -1)
            b = weights.arena[b_at : b_at + rank * out.shape[1]].view(rank, -1)
            # As alpha, the scale is applied in fp32, where a large one cannot overflow fp16.
            out.addmm_(inputs @ a.T, b, alpha=run.scales[module].item())
        if affine_at != NO_AFFINE:
            gain, shift = weights.floats[affine_at:][: 2 * out.shape[1]].chunk(2)
            out.copy_(torch.addcmul(shift, out, gain))


def attend(
    out: Tensor, q: Tensor, cache: KVCache, batch: TritonAttentionBatch, rule: Scoring
) -> None:
    """Fills the prompts' rows of `out`. torch's kernel has no sinks, and cannot cap scores."""
    kv_heads = cache.keys.shape[1]
    for first, count, position, table in batch.prompts:
        skipped, end = max(0, position + 1 - rule.window) // BLOCK_TOKENS, position + count
        blocks = batch.block_tables[table + skipped : table + -(-end // BLOCK_TOKENS)]
        seen = torch.arange(skipped * BLOCK_TOKENS, end, dtype=torch.int32, device=q.device)
        keys = cache.keys.index_select(0, blocks).permute(1, 0, 3, 2).contiguous()
        values = cache.values.index_select(0, blocks).transpose(0, 1).contiguous()
        for done in range(0, count, QUERIES):
            tokens = min(QUERIES, count - done)
            rows, visible = slice(first + done, first + done + tokens), len(seen) - count + done
            age = seen[visible : visible + tokens, None] - seen[: visible + tokens]
            # KV heads are the batch and a group is the heads: the fused kernel has no groups.
            queries = q[rows].unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
            k, v = (
                pages.flatten(1, 2)[:, None, : visible + tokens].expand(
                    -1, queries.shape[1], -1, -1
                )
                for pages in (keys, values)
            )
            mixed = functional.scaled_dot_product_attention(
                queries, k, v, (age >= 0) & (age < rule.window), scale=rule.scale
            )
            out[rows].unflatten(1, (kv_heads, -1)).copy_(mixed.permute(2, 0, 1, 3))
