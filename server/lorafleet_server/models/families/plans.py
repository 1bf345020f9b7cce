"""Plans: a layer's parts in numbers. Each says how it is cut among ranks, and builds its layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from lorafleet_kernels.selftest import AttentionShape
from lorafleet_kernels.tables import Scoring
from lorafleet_server.models.cuts import Cut, Share, span
from lorafleet_server.models.interface import PagedSpec, SharedSpec
from lorafleet_server.models.layers.attention import Attention
from lorafleet_server.models.layers.block import Block, FeedForward, Mixer
from lorafleet_server.models.layers.mlp import GatedMlp
from lorafleet_server.models.layers.rotary import Rotary

if TYPE_CHECKING:
    from lorafleet_server.models.families.build import Builder

Q, K, V, OUT = (f"self_attn.{name}_proj" for name in "qkvo")
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_SINKS = "self_attn.sinks"

Layer = TypeVar("Layer", covariant=True)


class Plan(Protocol[Layer]):
    """A part of a block. It is plain data, and names its modules as they are within the block."""

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        """A rank's part of each module that is not whole on every rank. May raise `Indivisible`."""

    def build(self, builder: "Builder") -> Layer:
        """Makes the layer, at the size of `builder.share`."""


@dataclass(frozen=True)
class AttentionPlan:
    """Grouped-query attention. Ranks share its heads."""

    heads: int
    kv_heads: int
    head_dim: int
    scoring: Scoring
    rotary: Rotary
    interleaved_rotary: bool = False
    head_norms: bool = False  # on q and k
    # The rest are explained in `Attention`.
    gated: bool = False
    sinks: bool = False
    norms_across_heads: bool = False
    value_norm_eps: float | None = None
    key_is_value: bool = False
    cache_of: int | None = None  # an earlier layer, whose keys and values it reads

    def shape(self, share: Share) -> AttentionShape:
        """A rank's heads and KV heads, and their size."""
        heads, kv_heads = self._heads(share)
        return len(heads), len(kv_heads), self.head_dim

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        (heads, kv_heads), size = self._heads(share), self.head_dim
        q = Cut((span(heads, 2 * size if self.gated else size),))
        kv = Cut((span(kv_heads, size),))
        cuts = {Q: q, K: kv, V: kv, OUT: Cut(inputs=span(heads, size)), _SINKS: Cut((span(heads),))}
        return cuts | dict(zip(HEAD_NORMS, (q, kv), strict=True) if self.norms_across_heads else ())

    def build(self, builder: "Builder") -> Attention:
        heads, kv_heads, head_dim = self.shape(builder.share)
        cache: PagedSpec | SharedSpec = PagedSpec(kv_heads, head_dim, self.scoring.window)
        inputs, norms = [Q, K] if self.key_is_value else [Q, K, V], list(HEAD_NORMS)
        if self.cache_of is not None:
            cache, inputs, norms = SharedSpec(self.cache_of), inputs[:1], norms[:1]
        return Attention(
            builder.depth,
            builder.linear(*inputs),
            builder.linear(OUT),
            tuple(builder.norm(name) for name in norms if self.head_norms),
            heads,
            cache,
            self.scoring,
            self.rotary,
            self.interleaved_rotary,
            gated=self.gated,
            sinks=builder.gain(_SINKS) if self.sinks else None,
            norms_across_heads=self.norms_across_heads,
            value_norm_eps=self.value_norm_eps,
            key_is_value=self.key_is_value,
        )

    def _heads(self, share: Share) -> tuple[range, range]:
        return share.equal(self.heads, "heads"), share.equal_or_repeated(self.kv_heads, "KV heads")


@dataclass(frozen=True)
class MlpPlan:
    """A gated MLP. Ranks share its channels."""

    width: int
    gelu: bool = False
    name: str = "mlp"

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        channels, (gate, up, down) = span(share.channels(self.width)), self.modules
        return {gate: Cut((channels,)), up: Cut((channels,)), down: Cut(inputs=channels)}

    def build(self, builder: "Builder", summed: bool = True) -> GatedMlp:
        """If it is not `summed`, its caller must add up the ranks' results."""
        gate, up, down = self.modules
        gate_up, scale = builder.linear(gate, up), builder.headroom
        return GatedMlp(gate_up, builder.linear(down, input_scale=scale, summed=summed), self.gelu)

    @property
    def modules(self) -> list[str]:
        return [f"{self.name}.{part}_proj" for part in ("gate", "up", "down")]


@dataclass(frozen=True)
class BlockPlan:
    """One decoder layer: a mixer, a feed-forward part, and the names of the norms around them."""

    mixer: Plan[Mixer]
    mlp: Plan[FeedForward]
    input_norms: tuple[str, ...]
    output_norms: tuple[str, ...] = ()
    residual_multiplier: float = 1.0

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        return {**self.mixer.cuts(share), **self.mlp.cuts(share)}

    def build(self, builder: "Builder") -> Block:
        return Block(
            self.mixer.build(builder),
            self.mlp.build(builder),
            tuple(map(builder.norm, self.input_norms)),
            tuple(map(builder.norm, self.output_norms)),
            self.residual_multiplier,
            builder.modules.kernels.activation_dtype,
        )
