"""Compares a backend with the reference on random inputs, at start-up and in the tests."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from lorafleet_kernels.reference import Kernels
from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    KVCache,
    LoraWeights,
    Projection,
    group_by_adapter,
    plan_attention,
)

# The largest error allowed, as a share of the largest value: a few roundings of each type.
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


class KernelMismatch(Exception):
    pass


class SelfTest:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.reference = Kernels(kernels.device, kernels.dtype)
        self.reference.activation_dtype = kernels.activation_dtype
        self._generator = torch.Generator().manual_seed(0)

    def run(self, heads: int, kv_heads: int, head_dim: int) -> None:
        """Every operation, on awkward sizes and on the model's own heads."""
        self.linear(tokens=17, out_features=67, in_features=50, bias=True)
        self.lora(72, (40, 19, 19), [(1, 0, 3), (40, 8, 0)], [(1, 0), (2, None), (19, 1), (1, 0)])
        self.pointwise(tokens=3, width=70)
        self.attention(heads, kv_heads, head_dim, [(0, 19), (37, 1), (14, 5)])

    def linear(self, tokens: int, out_features: int, in_features: int, bias: bool) -> None:
        x, weight = self._random(tokens, in_features), self._random(out_features, in_features)
        offsets = self._random(out_features) if bias else None
        ours, plain = self.kernels.pack(weight, offsets), self.reference.pack(weight, offsets)
        self._compare("linear", self.kernels.linear(x, ours), self.reference.linear(x, plain))
        ids = torch.arange(out_features, device=x.device).flip(0)
        self._compare("rows", self.kernels.rows(ours, ids), self.reference.rows(plain, ids))

    def lora(
        self,
        in_features: int,
        widths: tuple[int, ...],
        ranks: Sequence[Sequence[int]],
        runs: Sequence[tuple[int, int | None]],
    ) -> None:
        """`ranks` is [adapter][module], and `runs` is (tokens, adapter or None)."""
        device = self.kernels.device
        places = torch.zeros(len(ranks), 1 + len(widths), 3, dtype=torch.int64)
        scales, end = torch.zeros(places.shape[:2]), 0
        for slot, (part, width) in itertools.product(range(len(ranks)), enumerate(widths)):
            rank = ranks[slot][part]
            places[slot, 1 + part] = torch.tensor([end, end + rank * in_features, rank])
            scales[slot, 1 + part] = (1 + slot / 8 + part / 4) / (in_features * rank + 1) ** 0.5
            end += rank * (in_features + width)
        arena = self._random(end + 1).to(self.kernels.dtype)
        weights = LoraWeights(arena, places.to(device), scales.to(device))
        batch = group_by_adapter(weights, runs, max(1, *map(max, ranks)))
        if batch is None:
            return
        tokens = sum(count for count, _ in runs)
        x, ours = self._random(tokens, in_features), self._random(tokens, sum(widths))
        plain = ours.clone()
        self.kernels.add_lora(ours, x, Projection(1, widths), batch)
        self.reference.add_lora(plain, x, Projection(1, widths), batch)
        self._compare("add_lora", ours, plain)

    def pointwise(self, tokens: int, width: int) -> None:
        ours, gain = self._random(tokens, width), self._random(width)
        plain = ours.clone()
        for delta in (None, self._random(tokens, width)):
            normed = self.kernels.add_norm(ours, delta, gain, 1e-2)
            self._compare("add_norm", normed, self.reference.add_norm(plain, delta, gain, 1e-2))
            self._compare("add_norm's residual", ours, plain)
        gate_up = self._random(tokens, 2 * width) * 4
        gated = self.kernels.silu_gate(gate_up)
        self._compare("silu_gate", gated, self.reference.silu_gate(gate_up))

    def attention(
        self, heads: int, kv_heads: int, head_dim: int, spans: Sequence[tuple[int, int]]
    ) -> None:
        """`spans` is (cached tokens, new tokens) of each sequence."""
        device, dtype = self.kernels.device, self.kernels.dtype
        counts = [-(-sum(span) // BLOCK_TOKENS) for span in spans]
        shuffled = torch.randperm(sum(counts), generator=self._generator)
        tables = [blocks.tolist() for blocks in shuffled.split(counts)]
        ours, plain = (KVCache.empty(sum(counts), kv_heads, head_dim, dtype, device) for _ in "ab")
        for pages in (ours.keys, ours.values, plain.keys, plain.values):
            pages.fill_(torch.nan)  # what lies past a sequence's end must never be used

        whole = [(0, sum(span), table) for span, table in zip(spans, tables, strict=True)]
        batch = plan_attention(whole, device)
        qkv = self._random(len(batch.positions), (heads + 2 * kv_heads) * head_dim)
        angles = self._random(max(map(sum, spans)), head_dim // 2).float() * 3
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
        q = self.kernels.rotate_and_store(qkv, rotary, ours, batch)
        self._compare("rotary", q, self.reference.rotate_and_store(qkv, rotary, plain, batch))
        self._compare("stored keys", ours.keys.nan_to_num(), plain.keys.nan_to_num())
        self._compare("stored values", ours.values.nan_to_num(), plain.values.nan_to_num())

        batch = plan_attention([(*s, t) for s, t in zip(spans, tables, strict=True)], device)
        q, scale = self._random(len(batch.positions), heads, head_dim), head_dim**-0.5
        mixed = self.kernels.attention(q, ours, batch, scale)
        self._compare("attention", mixed, self.reference.attention(q, ours, batch, scale))

    def _random(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        return values.to(self.kernels.device, self.kernels.activation_dtype)

    def _compare(self, operation: str, ours: Tensor, plain: Tensor) -> None:
        error = (ours.float() - plain.float()).abs().max().item()
        allowed = _TOLERANCE[plain.dtype] * plain.abs().max().item()
        if not error <= allowed:
            raise KernelMismatch(
                f"{operation} differs from the reference by {error:.3g} (allowed: {allowed:.3g})"
            )
