"""The kernels' interface, and its plain torch version. Tuned backends override what they tune."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.stack import RunStack, Stack
from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    NO_AFFINE,
    AttentionBatch,
    Entries,
    KVCache,
    LoraBatch,
    LoraWeights,
    Projection,
    Runs,
    Scoring,
    Spans,
    group_by_adapter,
    plan_attention,
)
from lorafleet_kernels.weights import FourBit, PackedWeight

# Records what a function launches, and returns a function that launches the same again.
Capture = Callable[[Callable[[], object]], Callable[[], None]]


class Kernels:
    """All tensors are contiguous, and activations are [tokens, features].

    A norm's gain is fp32, and either one vector or a vector for each token.
    """

    name = "reference"
    capture: Capture | None = None  # only kernels that never read a tensor on the host have it

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights, adapters and the KV cache
        # CPUs compute in fp32: it is more exact, and their half-precision products are slow.
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype

    def group(
        self, weights: LoraWeights, runs: Runs, max_rank: int, entries: Entries
    ) -> LoraBatch | None:
        """The tables for `add_lora`, or None if no token has an adapter."""
        return group_by_adapter(weights, runs, max_rank)

    def plan(self, sequences: Spans) -> AttentionBatch:
        """The tables for `rotate_and_store` and `attention`."""
        return plan_attention(sequences, self.device)

    def pack(self, weight: Tensor | FourBit, bias: Tensor | None = None) -> PackedWeight:
        """Prepares a weight of [out, in]."""
        out_features, in_features = weight.shape
        if isinstance(weight, FourBit):
            order = None if weight.order is None else weight.order.to(self.device)
            weight = replace(
                weight.map(lambda part: part.to(self.device).contiguous()), order=order
            )
        else:
            weight = weight.to(self.device, self.dtype)
        bias = None if bias is None else bias.to(self.device, self.activation_dtype)
        return PackedWeight(weight, bias, out_features, in_features)

    def keep(self, layer: PackedWeight) -> PackedWeight:
        """A packed layer, moved to where it is best held for as long as the model is."""
        return layer

    def stack(self, stack: Stack) -> RunStack | None:
        """None if they must run one operation at a time. A stack's activations are fp32."""
        return None

    def packed_bytes(self, out_features: int, in_features: int) -> int:
        """The most that `pack` makes of an unquantised weight."""
        return out_features * in_features * self.dtype.itemsize

    def unpack(self, layer: PackedWeight, rows: slice) -> Tensor:
        """A run of the weight's rows, in fp32."""
        if isinstance(layer.weight, FourBit):
            return layer.weight.outputs(rows).dense()
        return layer.weight[rows].float()

    def rows(self, layer: PackedWeight, ids: Tensor) -> Tensor:
        """Any rows of an unquantised weight, in fp32, so that a tied embedding shares the head."""
        assert isinstance(layer.weight, Tensor)
        return layer.weight[ids].float()

    def linear(self, x: Tensor, layer: PackedWeight) -> Tensor:
        weight = layer.weight.dense() if isinstance(layer.weight, FourBit) else layer.weight
        return functional.linear(x, weight.to(x.dtype), layer.bias)

    def project(
        self, x: Tensor, layer: PackedWeight, projection: Projection, batch: LoraBatch | None
    ) -> Tensor:
        y = self.linear(x, layer)
        if batch is not None:
            self.add_lora(y, x, projection, batch)
        return y

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
        """Makes `y` into `gain * (y + scale * B(A x)) + shift`, by each token's own adapter."""
        weights = batch.weights
        for first, count, slot in batch.chunks.tolist():
            tokens = slice(first, first + count)
            outputs = y[tokens].split(list(projection.widths), dim=1)
            for module, out in enumerate(outputs, projection.first_module):
                a_at, b_at, rank, affine_at = weights.places[slot, module].tolist()
                if rank:
                    a = weights.arena[a_at : a_at + rank * x.shape[1]].view(rank, -1).float()
                    b = weights.arena[b_at : b_at + rank * out.shape[1]].view(rank, -1).float()
                    out += x[tokens].float() @ a.T @ b * weights.scales[slot, module]
                if affine_at != NO_AFFINE:
                    gain, shift = weights.floats[affine_at:][: 2 * out.shape[1]].chunk(2)
                    out.copy_(out * gain + shift)

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """The RMS norm, in fp32."""
        wide = x.float()
        return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain

    def add_norm(self, residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        """Adds `delta` to `residual` in place, and returns the sum's norm.

        The residual is fp32 everywhere, since Gemma's outgrows fp16.
        """
        if delta is not None:
            residual += delta
        return self.norm(residual, gain, eps).to(self.activation_dtype)

    def norm_heads(self, qkv: Tensor, first: int, heads: int, gain: Tensor, eps: float) -> None:
        """Norms some of the heads in place, each on its own."""
        chosen = qkv.unflatten(1, (-1, gain.shape[-1]))[:, first : first + heads]
        chosen.copy_(self.norm(chosen, gain.unsqueeze(-2), eps))

    def gate(self, gate_up: Tensor, gelu: bool, factor: float = 1.0) -> Tensor:
        """`activation(gate) * up * factor`, with SiLU or with GELU's tanh form."""
        gate, up = gate_up.chunk(2, dim=-1)
        opened = functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)
        return (opened if factor == 1 else opened * factor) * up

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, interleaved: bool, cache: KVCache, batch: AttentionBatch
    ) -> Tensor:
        """Rotates q and k, writes k and v to the cache, and returns q as [tokens, heads, dim].

        `angles` is fp32 [tokens, width]: the cosines, then the sines. A head's first `width`
        channels turn, in pairs of i and i + width / 2, or if interleaved of 2i and 2i + 1.
        """
        _, kv_heads, _, head_dim = cache.values.shape
        heads, width = qkv.view(len(qkv), -1, head_dim), angles.shape[1]
        cos, sin = angles[:, None].chunk(2, dim=-1)
        rotated = heads[:, :-kv_heads].to(torch.float32, copy=True)
        turned = rotated[..., :width]
        low, high = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
        blocks, places = batch.cache_slots // BLOCK_TOKENS, batch.cache_slots % BLOCK_TOKENS
        cache.keys[blocks, :, :, places] = rotated[:, -kv_heads:].to(self.dtype)
        cache.values[blocks, :, places] = heads[:, -kv_heads:].to(self.dtype)
        return rotated[:, :-kv_heads].to(qkv.dtype).contiguous()

    def attention(self, q: Tensor, cache: KVCache, batch: AttentionBatch, rule: Scoring) -> Tensor:
        """Causal attention over each sequence's cached tokens, as [tokens, heads * dim]."""
        out = torch.empty_like(q)
        group = q.shape[1] // cache.keys.shape[1]
        for first, count, position, sequence in batch.chunks.tolist():
            seen = torch.arange(position + count, device=q.device)
            blocks, places = batch.block_tables[sequence, seen // BLOCK_TOKENS], seen % BLOCK_TOKENS
            keys = cache.keys[blocks, :, :, places].float().repeat_interleave(group, dim=1)
            values = cache.values[blocks, :, places].float().repeat_interleave(group, dim=1)
            scores = torch.einsum("qhd,khd->hqk", q[first : first + count].float(), keys)
            scores *= rule.scale
            if rule.cap:
                scores = (scores / rule.cap).tanh() * rule.cap
            age = seen[position:, None] - seen
            scores.masked_fill_((age < 0) | (age >= rule.window), -torch.inf)
            out[first : first + count] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return out.flatten(1)
