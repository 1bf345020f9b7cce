"""Compares a backend with the reference on random inputs, at start-up and in the tests."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    MATRIX_ALIGNMENT,
    NO_AFFINE,
    KVCache,
    LoraWeights,
    Projection,
    Scoring,
    group_by_adapter,
    plan_attention,
)
from lorafleet_kernels.weights import FourBit, PackedWeight, pack_nibbles

# The largest error allowed, as a share of the largest value: a few roundings of each type.
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


class KernelMismatch(Exception):
    pass


def compare(what: str, ours: Tensor, plain: Tensor, dtype: torch.dtype) -> None:
    error = (ours.float() - plain.float()).abs().max().item()
    allowed = _TOLERANCE[dtype] * plain.abs().max().item()
    if not error <= allowed:
        raise KernelMismatch(f"{what} by {error:.3g} (allowed: {allowed:.3g})")


def _aligned(offset: int) -> int:
    return offset + -offset % MATRIX_ALIGNMENT


class SelfTest:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.reference = ReferenceKernels(kernels.device, kernels.dtype)
        self.reference.activation_dtype = kernels.activation_dtype
        self._generator = torch.Generator().manual_seed(0)

    def run(self, heads: int, kv_heads: int, head_dim: int) -> None:
        """Every operation, on awkward sizes and on the model's own heads."""
        for tokens in (1, 3, 17):
            self.linear(tokens, out_features=67, in_features=50, bias=True)
        for tokens in (3, 17):
            self.four_bit(tokens, out_features=67, in_features=72, group_size=32)
        self.lora(72, (40, 19, 19), [(1, 0, 3), (40, 8, 0)], [(1, 0), (2, None), (19, 1), (1, 0)])
        self.pointwise(tokens=3, width=70)
        spans = [(0, 19), (37, 1), (14, 5)]
        self.attention(heads, kv_heads, head_dim, spans, Scoring(head_dim**-0.5))
        self.attention(heads, kv_heads, head_dim, spans, Scoring(0.2, cap=3.0, window=9))
        if self.kernels.device.type == "cuda":  # which has other kernels for these sizes
            self.four_bit(70, out_features=67, in_features=72, group_size=32)
            self.lora(1040, (272, 48), [(16, 70), (8, 8)], [(1, 0), (2, None), (3, 1)])
            for span in ((700, 1), (9, 70)):  # apart, or the prompt's larger values hide errors
                self.attention(heads, kv_heads, head_dim, [span], Scoring(head_dim**-0.5))

    def linear(self, tokens: int, out_features: int, in_features: int, bias: bool) -> None:
        x, weight = self._random(tokens, in_features), self._random(out_features, in_features)
        ours, plain = self._product(x, weight, self._random(out_features) if bias else None)
        ids = torch.arange(out_features, device=x.device).flip(0)
        self._compare("rows", self.kernels.rows(ours, ids), self.reference.rows(plain, ids))

    def four_bit(self, tokens: int, out_features: int, in_features: int, group_size: int) -> None:
        def nibbles(rows: int) -> Tensor:
            return torch.randint(16, (rows, out_features), generator=self._generator).byte()

        groups = -(-in_features // group_size)
        scales = self._random(groups, out_features).float().cpu() / 8
        order = torch.randperm(in_features, generator=self._generator)
        words = pack_nibbles(nibbles(in_features))
        weight = FourBit(words, scales, nibbles(groups), group_size, in_features, order)
        self._product(self._random(tokens, in_features), weight, self._random(out_features))

    def lora(
        self,
        in_features: int,
        widths: tuple[int, ...],
        ranks: Sequence[Sequence[int]],
        runs: Sequence[tuple[int, int | None]],
    ) -> None:
        """`ranks` is [adapter][module], and `runs` is (tokens, adapter or None).

        Every other module has an affine too.
        """
        device = self.kernels.device
        places = torch.zeros(len(ranks), 1 + len(widths), 4, dtype=torch.int64)
        scales, end = torch.zeros(places.shape[:2]), 0
        for slot, (part, width) in itertools.product(range(len(ranks)), enumerate(widths)):
            rank = ranks[slot][part]
            b_at = _aligned(end + rank * in_features)
            places[slot, 1 + part] = torch.tensor([end, b_at, rank, NO_AFFINE])
            scales[slot, 1 + part] = (1 + slot / 8 + part / 4) / (in_features * rank + 1) ** 0.5
            end = _aligned(b_at + rank * width)
        matrices = self._random(end + 2).to(self.kernels.dtype)
        affines = self._random(2 * max(widths) + len(ranks)).float()
        for slot in range(len(ranks)):
            places[slot, 1 + slot % 2 :: 2, 3] = matrices.nbytes // 4 + slot
        arena = torch.cat([matrices, affines.view(matrices.dtype)])
        weights = LoraWeights(arena, places.to(device), scales.to(device))
        max_rank = max(1, *map(max, ranks))
        if (plain_batch := group_by_adapter(weights, runs, max_rank)) is None:
            return
        entries = {slot: (places[slot], scales[slot]) for slot in range(len(ranks))}
        batch = self.kernels.group(weights, runs, max_rank, entries)
        assert batch is not None
        tokens = sum(count for count, _ in runs)
        x, ours = self._random(tokens, in_features), self._random(tokens, sum(widths))
        plain = ours.clone()
        self.kernels.add_lora(ours, x, Projection(1, widths), batch)
        self.reference.add_lora(plain, x, Projection(1, widths), plain_batch)
        self._compare("add_lora", ours, plain)
        weight = self._random(sum(widths), in_features) / in_features**0.5
        ours = self.kernels.project(x, self.kernels.pack(weight), Projection(1, widths), batch)
        layer = self.reference.pack(weight)
        plain = self.reference.project(x, layer, Projection(1, widths), plain_batch)
        self._compare("project", ours, plain)

    def pointwise(self, tokens: int, width: int) -> None:
        kernels, reference = self.kernels, self.reference
        ours = self._random(tokens, width).float()
        plain = ours.clone()
        for delta, rows in ((None, ()), (self._random(tokens, width), (tokens,))):
            gain = self._random(*rows, width).float()
            normed = kernels.add_norm(ours, delta, gain, 1e-2)
            self._compare("add_norm", normed, reference.add_norm(plain, delta, gain, 1e-2))
            self._compare("add_norm's residual", ours, plain)
            self._compare("norm", kernels.norm(ours, gain, 1e-2), reference.norm(plain, gain, 1e-2))
            qkv = self._random(tokens, 4 * width)
            expected = qkv.clone()
            kernels.norm_heads(qkv, 1, 2, gain, 1e-2)
            reference.norm_heads(expected, 1, 2, gain, 1e-2)
            self._compare("norm_heads", qkv, expected)
        gate_up = self._random(tokens, 2 * width) * 4
        gate_up[0] = 2  # far below 0, torch's own GELU is mostly rounding
        for kind in ((False, 1.0), (True, 0.25)):
            self._compare("gate", kernels.gate(gate_up, *kind), reference.gate(gate_up, *kind))

    def attention(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        spans: Sequence[tuple[int, int]],
        rule: Scoring,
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
        qkv = self._random(len(batch.cache_slots), (heads + 2 * kv_heads) * head_dim)
        for pairs, interleaved in ((-(-head_dim // 4), True), (head_dim // 2, False)):
            turns = self._random(len(qkv), pairs).float() * 3
            given = (qkv, torch.cat([turns.cos(), turns.sin()], dim=1), interleaved)
            q = self.kernels.rotate_and_store(*given, ours, batch)
            self._compare("rotary", q, self.reference.rotate_and_store(*given, plain, batch))
            self._compare("stored keys", ours.keys.nan_to_num(), plain.keys.nan_to_num())
            self._compare("stored values", ours.values.nan_to_num(), plain.values.nan_to_num())

        new = [(*span, table) for span, table in zip(spans, tables, strict=True)]
        batch = plan_attention(new, device)
        q = self._random(len(batch.cache_slots), heads, head_dim)
        mixed = self.kernels.attention(q, ours, self.kernels.plan(new), rule)
        self._compare("attention", mixed, self.reference.attention(q, ours, batch, rule))

    def _product(
        self, x: Tensor, weight: Tensor | FourBit, bias: Tensor | None
    ) -> tuple[PackedWeight, PackedWeight]:
        ours, plain = self.kernels.pack(weight, bias), self.reference.pack(weight, bias)
        self._compare("linear", self.kernels.linear(x, ours), self.reference.linear(x, plain))
        rows = slice(weight.shape[0] // 2, None)
        self._compare("unpack", self.kernels.unpack(ours, rows), self.reference.unpack(plain, rows))
        return ours, plain

    def _random(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        return values.to(self.kernels.device, self.kernels.activation_dtype)

    def _compare(self, operation: str, ours: Tensor, plain: Tensor) -> None:
        compare(f"{operation} differs from the reference", ours, plain, plain.dtype)
