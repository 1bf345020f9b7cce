"""The numbers that the decoder needs. Plain data, which crosses between processes."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_kernels.tables import Scoring
from lorafleet_server.models.families.table import Family
from lorafleet_server.models.layers.rotary import Rotary
from lorafleet_server.models.spec import ModelSpec

# A layer's linears, in groups that share an input and run as one product.
PRODUCTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
ATTENTION_NORM, FINAL_NORM = "input_layernorm", "norm"
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True)
class AttentionKind:
    """How the layers of one type attend."""

    scoring: Scoring
    rotary: Rotary


@dataclass(frozen=True)
class DecoderConfig:
    """A model of a native family, in numbers."""

    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layer_types: tuple[str, ...]
    attention: Mapping[str, AttentionKind]  # by the layer's type
    default_context: int
    longest_context: int  # more than the default where rotary scaling stretches it
    norm_eps: float
    gelu: bool
    logit_cap: float
    tied_head: bool
    biased: tuple[str, ...]  # such as "q_proj"
    checkpoint_dtype: str
    quantisation: str | None  # a key of `quantised.FORMATS`

    @property
    def layers(self) -> int:
        return len(self.layer_types)

    def linears(self) -> dict[str, list[int]]:
        """[outputs, inputs] by canonical name."""
        hidden, inner = self.hidden_size, self.intermediate_size
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {
            "qkv": ([q, hidden], [kv, hidden], [kv, hidden]),
            "out": ([hidden, q],),
            "gate_up": ([inner, hidden], [inner, hidden]),
            "down": ([hidden, inner],),
        }
        return {
            f"layers.{layer}.{name}": shape
            for layer in range(self.layers)
            for group, names in PRODUCTS.items()
            for name, shape in zip(names, shapes[group], strict=True)
        } | {HEAD: [self.vocab_size, hidden]}

    def biases(self) -> list[str]:
        """The linear modules that have a bias."""
        return [name for name in self.linears() if name.rpartition(".")[2] in self.biased]

    def norms(self) -> dict[str, list[int]]:
        """Each norm, and the shape of its weight."""
        family = self.family
        widths = dict.fromkeys(
            (ATTENTION_NORM, family.mlp_norm, *family.output_norms), self.hidden_size
        ) | dict.fromkeys(HEAD_NORMS if family.head_norms else (), self.head_dim)
        return {
            f"layers.{layer}.{name}": [width]
            for layer in range(self.layers)
            for name, width in widths.items()
        } | {FINAL_NORM: [self.hidden_size]}

    def other_weights(self) -> dict[str, list[int]]:
        """The modules that are not linear, and the shapes of their weights."""
        return {EMBEDDING: [self.vocab_size, self.hidden_size]} | self.norms()

    def shapes(self) -> dict[str, list[int]]:
        """The shape of every module's weight."""
        return self.linears() | self.other_weights()

    def spec(self) -> ModelSpec:
        """What the engine and validation know of this model."""
        return ModelSpec(
            vocab_size=self.vocab_size,
            default_context=self.default_context,
            longest_context=self.longest_context,
            checkpoint_dtype=self.checkpoint_dtype,
            linears=self.linears(),
            other_weights=self.other_weights(),
            biases=self.biases(),
            tied_head=self.tied_head,
        )
