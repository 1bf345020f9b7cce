"""Grouped-query attention with rotary positions, on the paged cache."""

from dataclasses import dataclass

from torch import Tensor

from lorafleet_kernels.tables import KVCache, Scoring
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.interface import LayerCache, PagedSpec
from lorafleet_server.models.layers.linear import Linear
from lorafleet_server.models.layers.norm import Norm
from lorafleet_server.models.layers.rotary import Rotary


@dataclass(frozen=True)
class Attention:
    """A `Mixer` that attends to all earlier tokens, or to those in a sliding window."""

    layer: int  # its place among the model's cache specs
    qkv: Linear
    out: Linear
    head_norms: tuple[Norm, ...]  # on q and k, in the families that have them
    heads: int
    cache_spec: PagedSpec
    scoring: Scoring
    rotary: Rotary
    interleaved_rotary: bool

    def __call__(
        self, x: Tensor, batch: ForwardBatch, cache: LayerCache, outputs_only: bool
    ) -> Tensor:
        kernels, tables = self.qkv.kernels, batch.attention[self.layer]
        assert isinstance(cache, KVCache) and tables
        qkv = self.qkv(x, batch.adapters)
        if self.head_norms:
            q_norm, k_norm = self.head_norms
            q_norm.on_heads(qkv, 0, self.heads, batch.adapters)
            k_norm.on_heads(qkv, self.heads, self.cache_spec.kv_heads, batch.adapters)
        angles = self.angles(batch)
        q = kernels.rotate_and_store(qkv, angles, self.interleaved_rotary, cache, tables)
        x = kernels.attention(q, cache, tables, self.scoring)
        if outputs_only:
            return self.out(x[batch.output_rows], batch.output_adapters)
        return self.out(x, batch.adapters)

    def angles(self, batch: ForwardBatch) -> Tensor:
        """The step's rotary angles, worked out once for all layers that share them."""
        angles: Tensor | None = batch.memo.get(id(self.rotary))
        if angles is None:
            angles = batch.memo[id(self.rotary)] = self.rotary.angles(batch.positions)
        return angles
