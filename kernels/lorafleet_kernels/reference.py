"""The kernels' interface, and its plain torch version. Tuned backends override what they tune."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.tables import BLOCK_TOKENS, AttentionBatch, KVCache, LoraBatch, Projection


@dataclass(frozen=True)
class Linear:
    """A base weight in the layout of the backend that packed it."""

    weight: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int


class Kernels:
    """All tensors are contiguous, and activations are [tokens, features]."""

    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights, adapters and the KV cache
        # CPUs compute in fp32: it is more exact, and their half-precision products are slow.
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Prepares a weight of [out, in] for `linear` and `rows`."""
        weight = weight.to(self.dtype).to(self.device, self.activation_dtype)
        return Linear(weight, self.as_activation(bias), weight.shape[0], weight.shape[1])

    def as_activation(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(self.device, self.activation_dtype)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return functional.linear(x, layer.weight, layer.bias)

    def rows(self, layer: Linear, ids: Tensor) -> Tensor:
        """Rows of the weight, so that a tied embedding shares the head's memory."""
        return layer.weight[ids]

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
        """Adds `scale * B(A x)` of each token's own adapter to `y`, for each fused module."""
        weights = batch.weights
        for first, count, slot in batch.chunks.tolist():
            tokens = slice(first, first + count)
            outputs = y[tokens].split(list(projection.widths), dim=1)
            for module, out in enumerate(outputs, projection.first_module):
                a_at, b_at, rank = weights.places[slot, module].tolist()
                if rank:
                    a = weights.arena[a_at : a_at + rank * x.shape[1]].view(rank, -1).float()
                    b = weights.arena[b_at : b_at + rank * out.shape[1]].view(rank, -1).float()
                    out += x[tokens].float() @ a.T @ b * weights.scales[slot, module]

    def add_norm(self, residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        """Adds `delta` to `residual` in place, and returns the sum's RMS norm."""
        if delta is not None:
            residual += delta
        wide = residual.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return normed.to(residual.dtype) * gain

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: AttentionBatch
    ) -> Tensor:
        """Rotates q and k, writes k and v to the cache, and returns q as [tokens, heads, dim].

        `rotary` is fp32 [positions, head_dim]: the cosines, then the sines.
        """
        _, kv_heads, _, head_dim = cache.values.shape
        heads = qkv.view(len(qkv), -1, head_dim)
        cos, sin = rotary[batch.positions, None].chunk(2, dim=-1)
        low, high = heads[:, :-kv_heads].float().chunk(2, dim=-1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
        blocks, places = batch.cache_slots // BLOCK_TOKENS, batch.cache_slots % BLOCK_TOKENS
        cache.keys[blocks, :, :, places] = rotated[:, -kv_heads:].to(self.dtype)
        cache.values[blocks, :, places] = heads[:, -kv_heads:].to(self.dtype)
        return rotated[:, :-kv_heads].to(qkv.dtype).contiguous()

    def attention(self, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float) -> Tensor:
        """Causal attention over each sequence's cached tokens, as [tokens, heads * dim]."""
        out = torch.empty_like(q)
        group = q.shape[1] // cache.keys.shape[1]
        for first, count, position, sequence in batch.chunks.tolist():
            seen = torch.arange(position + count, device=q.device)
            blocks, places = batch.block_tables[sequence, seen // BLOCK_TOKENS], seen % BLOCK_TOKENS
            keys = cache.keys[blocks, :, :, places].float().repeat_interleave(group, dim=1)
            values = cache.values[blocks, :, places].float().repeat_interleave(group, dim=1)
            scores = torch.einsum("qhd,khd->hqk", q[first : first + count].float(), keys) * scale
            scores.masked_fill_(seen > seen[position:, None], -torch.inf)
            out[first : first + count] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return out.flatten(1)
