"""Compares a backend with the reference on random inputs, at start-up and in the tests."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.reference import ReferenceKernels
from lorafleet_kernels.stack import LayerWeights, Stack
from lorafleet_kernels.tables import (
    BLOCK_TOKENS,
    MATRIX_ALIGNMENT,
    NO_AFFINE,
    NO_WINDOW,
    AttentionBatch,
    Entries,
    HeadLayout,
    KVCache,
    LoraBatch,
    LoraWeights,
    PagedSequences,
    Projection,
    Scoring,
    plan_attention,
    plan_lora,
)
from lorafleet_kernels.weights import FourBit, Int8, Matrix, PackedWeight, pack_nibbles

# The largest error allowed, as a share of the largest value: a few roundings of each type.
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}

AttentionShape = tuple[int, int, int]  # heads, KV heads, and a head's size


class KernelMismatch(Exception):
    """Two ways to compute the same thing disagree by more than rounding explains."""


def compare(what: str, ours: Tensor, plain: Tensor, dtype: torch.dtype) -> None:
    """Raises `KernelMismatch` unless `ours` equals `plain` up to rounding in `dtype`."""
    error = (ours.float() - plain.float()).abs().max().item()
    allowed = _TOLERANCE[dtype] * plain.abs().max().item()
    if not error <= allowed:
        raise KernelMismatch(f"{what} by {error:.3g} (allowed: {allowed:.3g})")


def _aligned(offset: int) -> int:
    return offset + -offset % MATRIX_ALIGNMENT


class SelfTest:
    """Checks one backend's operations. Each check raises `KernelMismatch` if it fails."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.reference = ReferenceKernels(kernels.device, kernels.dtype)
        self.reference.activation_dtype = kernels.activation_dtype
        self._generator = torch.Generator().manual_seed(0)

    def run(self, shapes: Sequence[AttentionShape]) -> None:
        """Runs every start-up check, and stops at the first that fails."""
        for _, check in self.checks(shapes):
            check()

    def checks(
        self, shapes: Sequence[AttentionShape], four_bit: bool = True
    ) -> Iterator[tuple[str, Callable[[], object]]]:
        """The start-up checks, on awkward sizes and the model's own heads, by operation.

        A check relies only on its own operation and on those before it.
        """
        gpu = self.kernels.device.type == "cuda"  # which has other kernels for larger sizes
        for tokens in (1, 3, 17):
            yield "linear", partial(self.linear, tokens, 67, 50, bias=True)
        if four_bit:
            for tokens in (3, 17, 70) if gpu else (3, 17):
                yield "linear", partial(self.four_bit, tokens, 67, 72, group_size=32)
        ranks, runs = [(1, 0, 3), (40, 8, 0)], [(1, 0), (2, None), (19, 1), (1, 0)]
        yield "add_lora", partial(self.lora, 72, (40, 19, 19), ranks, runs)
        if gpu:
            runs = [(1, 0), (2, None), (3, 1)]
            yield "add_lora", partial(self.lora, 1040, (272, 48), [(16, 70), (8, 8)], runs)
        for check in (self.norm, self.norm_heads, self.gate):
            yield check.__name__, partial(check, tokens=3, width=70)
        spans = [(0, 19), (37, 1), (14, 5)]
        for shape in dict.fromkeys(shapes):
            plain, capped = Scoring(shape[2] ** -0.5), Scoring(0.2, cap=3.0, window=9)
            yield "rotate_and_store", partial(self.rotary, *shape, [19])
            yield "rotate_and_store", partial(self.rotary_options, *shape)
            for rule in (plain, capped):
                yield "attention", partial(self.attention, *shape, spans, rule)
            yield "attention", partial(self.attention, *shape, [(2, 1), (0, 10)], plain, True)
            if gpu:  # apart, or the prompt's larger values hide errors
                for span in ((700, 1), (9, 70)):
                    yield "attention", partial(self.attention, *shape, [span], plain)
                yield "attention", partial(self.attention, *shape, [(300, 1)], plain, True)
            for extras in (False, True):
                yield "stack", partial(self.stack, *shape, extras)

    def integer_products(self) -> None:
        """The start-up checks of a backend that multiplies in integers, on each of its tilings."""
        for tokens in (1, 2, 3, 5, 17):
            self.linear(tokens, 67, 50, bias=True, int8=True)
        for tokens, inputs in itertools.product((1, 17), (72, 96)):
            self.four_bit(tokens, 67, inputs, group_size=64, int8_inputs=True)

    def linear(
        self, tokens: int, out_features: int, in_features: int, bias: bool, int8: bool = False
    ) -> None:
        x, values = self._random(tokens, in_features), self._random(out_features, in_features)
        weight = Int8.of(values) if int8 else values
        ours, plain = self._product(x, weight, self._random(out_features) if bias else None)
        ids = torch.arange(out_features, device=x.device).flip(0)
        self._compare("rows", self.kernels.rows(ours, ids), self.reference.rows(plain, ids))

    def four_bit(
        self,
        tokens: int,
        out_features: int,
        in_features: int,
        group_size: int,
        int8_inputs: bool = False,
    ) -> None:
        def nibbles(rows: int) -> Tensor:
            return torch.randint(16, (rows, out_features), generator=self._generator).byte()

        groups = -(-in_features // group_size)
        scales = self._random(groups, out_features).float().cpu() / 8
        order = torch.randperm(in_features, generator=self._generator)
        words = pack_nibbles(nibbles(in_features))
        weight = FourBit(
            words, scales, nibbles(groups), group_size, in_features, order, int8_inputs
        )
        self._product(self._random(tokens, in_features), weight, self._random(out_features))

    def lora(
        self,
        in_features: int,
        widths: tuple[int, ...],
        ranks: Sequence[Sequence[int]],
        runs: Sequence[tuple[int, int | None]],
    ) -> None:
        """`ranks` is [adapter][module], and `runs` is (tokens, adapter or None)."""
        weights, entries = self._adapters(in_features, widths, ranks)
        max_rank = max(1, *map(max, ranks))
        if (plain_batch := plan_lora(weights, runs, max_rank)) is None:
            return
        batch = self.kernels.plan_lora(weights, runs, max_rank, entries)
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

    def norm(self, tokens: int, width: int) -> None:
        kernels, reference = self.kernels, self.reference
        ours = self._random(tokens, width).float()
        plain = ours.clone()
        for delta, rows in ((None, ()), (self._random(tokens, width), (tokens,))):
            gain = self._random(*rows, width).float()
            normed = kernels.add_norm(ours, delta, gain, 1e-2)
            self._compare("add_norm", normed, reference.add_norm(plain, delta, gain, 1e-2))
            self._compare("add_norm's residual", ours, plain)
            self._compare("norm", kernels.norm(ours, gain, 1e-2), reference.norm(plain, gain, 1e-2))

    def norm_heads(self, tokens: int, width: int) -> None:
        for rows, step in (((), 1), ((tokens,), 2)):
            gain, ours = self._random(*rows, width).float(), self._random(tokens, 4 * width)
            plain = ours.clone()
            self.kernels.norm_heads(ours, 1, 2, gain, 1e-2, step)
            self.reference.norm_heads(plain, 1, 2, gain, 1e-2, step)
            self._compare("norm_heads", ours, plain)

    def gate(self, tokens: int, width: int) -> None:
        gate_up = self._random(tokens, 2 * width) * 4
        gate_up[0] = 2  # far below 0, torch's own GELU is mostly rounding
        for kind in ((False, 1.0), (True, 0.25)):
            ours = self.kernels.gate(gate_up, *kind)
            self._compare("gate", ours, self.reference.gate(gate_up, *kind))

    def pointwise(self, tokens: int, width: int) -> None:
        for check in (self.norm, self.norm_heads, self.gate):
            check(tokens, width)

    def rotary(
        self, heads: int, kv_heads: int, head_dim: int, lengths: Sequence[int]
    ) -> tuple[KVCache, list[list[int]]]:
        """Stores sequences of these lengths, and returns the cache and their block tables."""
        tables = self._block_tables(lengths)
        ours, plain = (self._cache(1 + sum(map(len, tables)), kv_heads, head_dim) for _ in range(2))
        whole = [(0, length, table) for length, table in zip(lengths, tables, strict=True)]
        batch = plan_attention(PagedSequences.of(whole, self.kernels.device))
        qkv = self._random(sum(lengths), (heads + 2 * kv_heads) * head_dim)
        for pairs, interleaved in ((-(-head_dim // 4), True), (head_dim // 2, False)):
            angles = self._angles(len(qkv), pairs)
            self._rotate(qkv, angles, interleaved, (ours, plain), batch, HeadLayout())
        return ours, tables

    def rotary_options(self, heads: int, kv_heads: int, head_dim: int) -> None:
        """A gated q, no turn at all, a factor for q, and a layer that stores nothing."""
        caches = self._cache(2, kv_heads, head_dim), self._cache(2, kv_heads, head_dim)
        batch = plan_attention(PagedSequences.of([(15, 3, [1, 0])], self.kernels.device))
        for layout, count, pairs, factors in (
            (HeadLayout(gated=True), 2 * heads + 2 * kv_heads, head_dim // 4, 1),
            (HeadLayout(), heads + 2 * kv_heads, 0, 0),
            (HeadLayout(stores=False), heads, head_dim // 2, 0),
        ):
            angles = torch.cat([self._angles(3, pairs), self._random(3, factors).float()], dim=1)
            self._rotate(self._random(3, count * head_dim), angles, False, caches, batch, layout)

    def attention(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        spans: Sequence[tuple[int, int]],
        rule: Scoring,
        extras: bool = False,
    ) -> None:
        """`spans` is (cached tokens, new tokens) of each sequence. `extras` are sinks and gates."""
        cache, tables = self.rotary(heads, kv_heads, head_dim, [sum(span) for span in spans])
        new = []
        for (cached, count), table in zip(spans, tables, strict=True):
            freed = max(0, cached + 1 - rule.window) // BLOCK_TOKENS
            new.append((cached, count, [0] * freed + table[freed:]))
        paged = PagedSequences.of(new, self.kernels.device)
        batch = plan_attention(paged)
        q = self._random(len(batch.cache_slots), heads, head_dim)
        options: list[tuple[Tensor | None, Tensor | None]] = [(None, None)]
        if extras:
            # A sink weighs about as much as all the keys, so that a fault in either shows.
            level = math.log(max(map(sum, spans)))
            sinks = self._random(len(q), heads).float() + level
            qkv = self._random(len(q), 2 * (heads + kv_heads) * head_dim)
            options = [(sinks[0], None), (sinks, qkv)]
        for more in options:
            mixed = self.kernels.attention(
                q, cache, self.kernels.plan_attention(paged), rule, *more
            )
            plain = self.reference.attention(q, cache, batch, rule, *more)
            self._compare("attention", mixed, plain)

    def stack(self, heads: int, kv_heads: int, head_dim: int, extras: bool) -> None:
        """Compares whole layers in one call with the backend's own operations, one at a time.

        `extras` turns on all that is optional: more norms, GELU, capped scores and adapters.
        """
        kernels, hidden, tokens = self.kernels, 40, 20
        rules = [Scoring(0.1, 3.0 * extras, window) for window in (9, 9, NO_WINDOW)]
        layers = [self._layer(hidden, heads, kv_heads, head_dim, rule, extras) for rule in rules]
        stack = Stack(layers, heads, 1e-2, gelu=extras, interleaved_rotary=extras)
        if (run := kernels.stack(stack)) is None:
            return
        # Matrices for the largest product, so that every smaller one can read them too.
        size = max(2 * hidden, heads * head_dim)
        weights, entries = self._adapters(size, (size,) * 7, [(3, 0, 1, 2, 1, 5, 4)])
        lora = kernels.plan_lora(weights, [(18, 0), (2, None)], 5, entries) if extras else None
        sliding = kernels.plan_attention(
            PagedSequences.of([(0, 19, [1, 2]), (0, 1, [3])], kernels.device)
        )
        full = kernels.plan_attention(
            PagedSequences.of([(0, 19, [3, 1]), (0, 1, [2])], kernels.device)
        )
        angles = [self._angles(tokens, head_dim // 2) for _ in layers]
        start, results = self._random(tokens, hidden), []
        for forward in (run, partial(_run_layers, kernels, stack)):
            residual = start.clone()
            caches = [self._cache(4, kv_heads, head_dim) for _ in layers]
            delta = forward(residual, caches, angles, [sliding, sliding, full], lora)
            keys = torch.cat([cache.keys for cache in caches]).nan_to_num()
            results.append((residual, delta, keys))
        for what, ours, plain in zip(("residual", "output", "cache"), *results, strict=True):
            compare(f"the stack's {what} differs from its operations'", ours, plain, kernels.dtype)

    def _layer(
        self, hidden: int, heads: int, kv_heads: int, head_dim: int, rule: Scoring, extras: bool
    ) -> LayerWeights:
        def product(
            first_module: int, inputs: int, *widths: int
        ) -> tuple[PackedWeight, Projection]:
            weight = self.kernels.pack(self._random(sum(widths), inputs) / inputs**0.5)
            return weight, Projection(first_module, widths)

        def gains(width: int, present: bool) -> list[Tensor]:
            return [self._random(width).float() for _ in range(2 * present)]

        q, kv, inner = heads * head_dim, kv_heads * head_dim, hidden + 8
        attention = [product(1, hidden, q, kv, kv), product(4, q, hidden)]
        mlp = [product(5, hidden, inner, inner), product(7, inner, hidden)]
        norms = gains(hidden, True), gains(hidden, extras), gains(head_dim, extras)
        return LayerWeights(attention + mlp, *norms, rule)

    def _adapters(
        self, in_features: int, widths: tuple[int, ...], ranks: Sequence[Sequence[int]]
    ) -> tuple[LoraWeights, Entries]:
        """Random adapters on the modules from 1 on. Every other module has an affine too."""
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
        entries = {slot: (places[slot], scales[slot]) for slot in range(len(ranks))}
        return LoraWeights(arena, places.to(device), scales.to(device)), entries

    def _block_tables(self, lengths: Sequence[int]) -> list[list[int]]:
        """Shuffled, and without block 0, which stands for a freed block."""
        counts = [-(-length // BLOCK_TOKENS) for length in lengths]
        shuffled = 1 + torch.randperm(sum(counts), generator=self._generator)
        return [blocks.tolist() for blocks in shuffled.split(counts)]

    def _cache(self, blocks: int, kv_heads: int, head_dim: int) -> KVCache:
        """Full of NaN, which shows if a kernel uses a place that was never written."""
        dtype, device = self.kernels.dtype, self.kernels.device
        spaced = KVCache.empty(blocks, kv_heads + 1, head_dim, dtype, device)
        return KVCache(*(part.fill_(torch.nan)[:, 1:] for part in (spaced.keys, spaced.values)))

    def _angles(self, tokens: int, pairs: int) -> Tensor:
        turns = self._random(tokens, pairs).float() * 3
        return torch.cat([turns.cos(), turns.sin()], dim=1)

    def _rotate(
        self,
        qkv: Tensor,
        angles: Tensor,
        interleaved: bool,
        caches: tuple[KVCache, KVCache],
        batch: AttentionBatch,
        layout: HeadLayout,
    ) -> None:
        (ours, plain), given = caches, (qkv, angles, interleaved)
        q = self.kernels.rotate_and_store(*given, ours, batch, layout)
        self._compare("rotary", q, self.reference.rotate_and_store(*given, plain, batch, layout))
        self._compare("stored keys", ours.keys.nan_to_num(), plain.keys.nan_to_num())
        self._compare("stored values", ours.values.nan_to_num(), plain.values.nan_to_num())

    def _product(
        self, x: Tensor, weight: Matrix, bias: Tensor | None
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


def _run_layers(
    kernels: Kernels,
    stack: Stack,
    residual: Tensor,
    caches: Sequence[KVCache],
    angles: Sequence[Tensor],
    attention: Sequence[AttentionBatch],
    lora: LoraBatch | None,
) -> Tensor:
    """What a `RunStack` must compute."""
    delta, eps = torch.zeros_like(residual), stack.eps
    for layer, cache, turns, batch in zip(stack.layers, caches, angles, attention, strict=True):
        qkv, out, gate_up, down = layer.products
        x = kernels.project(kernels.add_norm(residual, delta, layer.gains[0], eps), *qkv, lora)
        if layer.head_gains:
            kernels.norm_heads(x, 0, stack.heads, layer.head_gains[0], eps)
            kernels.norm_heads(x, stack.heads, cache.keys.shape[1], layer.head_gains[1], eps)
        q = kernels.rotate_and_store(x, turns, stack.interleaved_rotary, cache, batch)
        delta = kernels.project(kernels.attention(q, cache, batch, layer.scoring), *out, lora)
        if layer.output_gains:
            delta = kernels.norm(delta, layer.output_gains[0], eps)
        x = kernels.project(kernels.add_norm(residual, delta, layer.gains[1], eps), *gate_up, lora)
        delta = kernels.project(kernels.gate(x, stack.gelu), *down, lora)
        if layer.output_gains:
            delta = kernels.norm(delta, layer.output_gains[1], eps)
    return delta
