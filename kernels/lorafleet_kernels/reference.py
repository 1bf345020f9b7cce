"""Every operation in plain torch."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.coded.weight import Coded
from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.stack import RunStack, Stack
from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    NO_AFFINE,
    PLAIN_HEADS,
    AttentionBatch,
    Entries,
    HeadLayout,
    KVCache,
    LoraBatch,
    LoraWeights,
    PagedSequences,
    Projection,
    Runs,
    Scoring,
    TableWriter,
    plan_attention,
    plan_lora,
)
from lorafleet_kernels.weights import FourBit, Int8, Matrix, PackedWeight


class ReferenceKernels(Kernels):
    """What the tuned backends are compared with, and fall back to. They inherit the rest."""

    name = "reference"

    def plan_lora(
        self,
        weights: LoraWeights,
        runs: Runs,
        max_rank: int,
        entries: Entries,
        writer: TableWriter | None = None,
    ) -> LoraBatch | None:
        return plan_lora(weights, runs, max_rank, writer)

    def plan_attention(
        self, sequences: PagedSequences, writer: TableWriter | None = None
    ) -> AttentionBatch:
        return plan_attention(sequences, writer)

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> PackedWeight:
        out_features, in_features = weight.shape
        if isinstance(weight, FourBit | Coded):
            order = None if weight.order is None else weight.order.to(self.device)
            weight = replace(
                weight.map(lambda part: part.to(self.device).contiguous()), order=order
            )
        elif isinstance(weight, Tensor):
            weight = weight.to(self.device, self.dtype)
        bias = None if bias is None else bias.to(self.device, self.activation_dtype)
        return PackedWeight(weight, bias, out_features, in_features)

    def keep(self, layer: PackedWeight) -> PackedWeight:
        return layer

    def stack(self, stack: Stack) -> RunStack | None:
        return None

    def packed_bytes(self, out_features: int, in_features: int) -> int:
        return out_features * in_features * self.dtype.itemsize

    def unpack(self, layer: PackedWeight, rows: slice) -> Tensor:
        if isinstance(layer.weight, Tensor):
            return layer.weight[rows].float()
        return layer.weight.outputs(rows).dense()

    def rows(self, layer: PackedWeight, ids: Tensor) -> Tensor:
        if isinstance(layer.weight, Int8):
            return layer.weight.outputs(ids).dense()
        assert isinstance(layer.weight, Tensor)
        return layer.weight[ids].float()

    def linear(self, x: Tensor, layer: PackedWeight) -> Tensor:
        weight = layer.weight
        if isinstance(weight, Int8):
            return weight.product(x) if layer.bias is None else weight.product(x) + layer.bias
        if isinstance(weight, FourBit) and weight.int8_inputs:
            x = weight.rounded(x)
        if isinstance(weight, FourBit | Coded):
            weight = weight.dense()
        return functional.linear(x, weight.to(x.dtype), layer.bias)

    def project(
        self, x: Tensor, layer: PackedWeight, projection: Projection, batch: LoraBatch | None
    ) -> Tensor:
        y = self.linear(x, layer)
        if batch is not None:
            self.add_lora(y, x, projection, batch)
        return y

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, batch: LoraBatch) -> None:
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
        wide = x.float()
        return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain

    def add_norm(self, residual: Tensor, delta: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        if delta is not None:
            residual += delta
        return self.norm(residual, gain, eps).to(self.activation_dtype)

    def norm_heads(
        self, qkv: Tensor, first: int, heads: int, gain: Tensor, eps: float, step: int = 1
    ) -> None:
        width = gain.shape[-1]
        chosen = qkv[:, first * width :].unfold(1, width, step * width)[:, :heads]
        chosen.copy_(self.norm(chosen, gain.unsqueeze(-2), eps))

    def gate(self, gate_up: Tensor, gelu: bool, factor: float = 1.0) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        opened = functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)
        return (opened if factor == 1 else opened * factor) * up

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: Tensor,
        interleaved: bool,
        cache: KVCache,
        batch: AttentionBatch,
        layout: HeadLayout = PLAIN_HEADS,
    ) -> Tensor:
        (heads, kv_heads), step = layout.counts(qkv, cache), layout.query_step
        all_heads = qkv.unflatten(1, (-1, cache.values.shape[3]))
        q, k, v = all_heads.split([heads * step, kv_heads, kv_heads], dim=1)
        if layout.stores:
            blocks, places = batch.cache_slots // BLOCK_TOKENS, batch.cache_slots % BLOCK_TOKENS
            cache.keys[blocks, :, :, places] = _rotated(k, angles, interleaved).to(self.dtype)
            cache.values[blocks, :, places] = v.to(self.dtype)
        q = _rotated(q[:, ::step], angles, interleaved)
        return (q * angles[:, None, -1:] if angles.shape[1] % 2 else q).to(qkv.dtype).contiguous()

    def attention(
        self,
        q: Tensor,
        cache: KVCache,
        batch: AttentionBatch,
        rule: Scoring,
        sinks: Tensor | None = None,
        gated_qkv: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty_like(q)
        group = q.shape[1] // cache.keys.shape[1]
        for first, count, position, table in batch.chunks.tolist():
            oldest = max(0, position + 1 - rule.window)
            seen = torch.arange(oldest, position + count, device=q.device)
            blocks, places = batch.block_tables[table + seen // BLOCK_TOKENS], seen % BLOCK_TOKENS
            keys = cache.keys[blocks, :, :, places].float().repeat_interleave(group, dim=1)
            values = cache.values[blocks, :, places].float().repeat_interleave(group, dim=1)
            scores = torch.einsum("qhd,khd->hqk", q[first : first + count].float(), keys)
            scores *= rule.scale
            if rule.cap:
                scores = (scores / rule.cap).tanh() * rule.cap
            age = seen[-count:, None] - seen
            scores.masked_fill_((age < 0) | (age >= rule.window), -torch.inf)
            if sinks is not None:
                own = sinks.expand(len(q), -1)[first : first + count]
                scores = torch.cat([scores, own.T[:, :, None]], dim=2)
            weights = scores.softmax(-1)[:, :, : len(seen)]
            out[first : first + count] = torch.einsum("hqk,khd->qhd", weights, values)
        if gated_qkv is not None:
            out *= gated_qkv.unflatten(1, (-1, q.shape[2]))[:, 1 : 2 * q.shape[1] : 2].sigmoid()
        return out.flatten(1)


def _rotated(heads: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """A copy of [tokens, heads, dim] in fp32, turned by the angles."""
    pairs, rotated = angles.shape[1] // 2, heads.to(torch.float32, copy=True)
    cos, sin = angles[:, None, :pairs], angles[:, None, pairs : 2 * pairs]
    if interleaved:
        low, high = rotated[..., : 2 * pairs : 2], rotated[..., 1 : 2 * pairs : 2]
    else:
        low, high = rotated[..., :pairs], rotated[..., pairs : 2 * pairs]
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return rotated
