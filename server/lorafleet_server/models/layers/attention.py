"""Grouped-query attention with rotary positions, on the paged cache."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from lorafleet_kernels.tables import HeadLayout, KVCache, Scoring
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.interface import LayerCache, PagedSpec, SharedSpec
from lorafleet_server.models.layers.linear import Linear
from lorafleet_server.models.layers.norm import Gain, Norm
from lorafleet_server.models.layers.rotary import Rotary


@dataclass(frozen=True)
class Attention:
    """A `Mixer` that attends to all earlier tokens, or to those in a sliding window."""

    layer: int  # its place among the model's cache specs
    qkv: Linear
    out: Linear
    head_norms: tuple[Norm, ...]  # on q and any k, in the families that have them
    heads: int
    cache_spec: PagedSpec | SharedSpec  # with another layer's cache, `qkv` has only q
    scoring: Scoring
    rotary: Rotary
    interleaved_rotary: bool
    _: KW_ONLY
    gated: bool = False  # each head of q is followed by a gate for its output
    sinks: Gain | None = None  # one more score for each head, with no value behind it
    norms_across_heads: bool = False  # `head_norms` take all of q and all of k, not each head
    value_norm_eps: float | None = None  # of a norm with no weight, on each head of v
    key_is_value: bool = False  # `qkv` has no v, which is k before its norm and rotary

    @property
    def is_plain(self) -> bool:
        """Whether it has none of the options, so that a `Stack` computes the same."""
        flags = (self.gated, self.norms_across_heads, self.key_is_value, not self._layout.stores)
        return not any(flags) and self.sinks is None and self.value_norm_eps is None

    def __call__(
        self, x: Tensor, batch: ForwardBatch, cache: LayerCache, outputs_only: bool
    ) -> Tensor:
        kernels, tables = self.qkv.kernels, batch.attention[self.layer]
        assert isinstance(cache, KVCache) and tables
        qkv = self.qkv(x, batch.adapters)
        if self.key_is_value and self._layout.stores:
            qkv = torch.cat([qkv, qkv[:, self.qkv.projection.widths[0] :]], dim=1)
        if self.head_norms or self.value_norm_eps is not None:
            self._norm_heads(qkv, batch.adapters)
        angles, interleaved = self.angles(batch), self.interleaved_rotary
        q = kernels.rotate_and_store(qkv, angles, interleaved, cache, tables, self._layout)
        sinks = self.sinks.of(x, batch.adapters) if self.sinks else None
        x = kernels.attention(q, cache, tables, self.scoring, sinks, qkv if self.gated else None)
        if outputs_only:
            return self.out(x[batch.output_rows], batch.output_adapters)
        return self.out(x, batch.adapters)

    def angles(self, batch: ForwardBatch) -> Tensor:
        """The step's rotary angles, worked out once for all layers that share them."""
        angles: Tensor | None = batch.memo.get(id(self.rotary))
        if angles is None:
            angles = batch.memo[id(self.rotary)] = self.rotary.angles(batch.positions)
        return angles

    @functools.cached_property
    def _layout(self) -> HeadLayout:
        return HeadLayout(self.gated, stores=isinstance(self.cache_spec, PagedSpec))

    @functools.cached_property
    def _unit_gain(self) -> Tensor:
        assert isinstance(self.cache_spec, PagedSpec)
        return torch.ones(self.cache_spec.head_dim, device=self.qkv.kernels.device)

    def _norm_heads(self, qkv: Tensor, adapters: AdapterBatch) -> None:
        kv_heads = self.cache_spec.kv_heads if isinstance(self.cache_spec, PagedSpec) else 0
        step = self._layout.query_step
        first_key = self.heads * step
        if self.norms_across_heads and self.out.all_reduce:
            _norm_across_ranks(qkv, self.head_norms, adapters, self.out.all_reduce)
        elif self.norms_across_heads:
            self.head_norms[0].on_heads(qkv, 0, 1, adapters)
            self.head_norms[1].on_heads(qkv, first_key // kv_heads, 1, adapters)
        elif self.head_norms:
            self.head_norms[0].on_heads(qkv, 0, self.heads, adapters, step)
            if kv_heads:
                self.head_norms[1].on_heads(qkv, first_key, kv_heads, adapters)
        if kv_heads and (eps := self.value_norm_eps) is not None:
            self.qkv.kernels.norm_heads(qkv, first_key + kv_heads, kv_heads, self._unit_gain, eps)


def _norm_across_ranks(
    qkv: Tensor,
    norms: tuple[Norm, ...],
    adapters: AdapterBatch,
    all_reduce: Callable[[Tensor], None],
) -> None:
    """Norms q and k in place, where each rank has some of their heads.

    The ranks' parts are equally wide and equally often repeated, so the mean of their means is the
    whole's. A column of ones counts the ranks.
    """
    widths = [len(norm.gain) for norm in norms]
    parts = qkv[:, : sum(widths)].split(widths, dim=1)
    means = [part.float().square().mean(1) for part in parts]
    sums = torch.stack([*means, torch.ones_like(means[0])], dim=1)
    all_reduce(sums)
    squares = (sums[:, :-1] / sums[:, -1:]).split(1, dim=1)
    for norm, part, square in zip(norms, parts, squares, strict=True):
        part.copy_(part * (square + norm.eps).rsqrt() * norm.of(qkv, adapters))
