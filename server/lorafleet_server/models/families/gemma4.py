"""Gemma 4: dense, with per-layer inputs and shared caches, or with experts beside the MLP."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from lorafleet_kernels.experts.interface import Gating, Routing
from lorafleet_server.models.cuts import Cut, Share
from lorafleet_server.models.families.family import Family
from lorafleet_server.models.families.mixture_plans import ExpertsPlan, RouterPlan
from lorafleet_server.models.families.plans import AttentionPlan, BlockPlan, MlpPlan
from lorafleet_server.models.layers.embedding import Embedding
from lorafleet_server.models.layers.gemma4_block import ExpertsBeside, Gemma4Block
from lorafleet_server.models.layers.layer_inputs import InputGate, LayerInputs
from lorafleet_server.models.spec import ModelError, NoNativeFamily

if TYPE_CHECKING:
    from lorafleet_server.models.families.build import Builder

_TABLE = "embed_tokens_per_layer"


@dataclass(frozen=True)
class LayerInputsPlan:
    """The per-layer inputs, `width` wide for each block. They are whole on every rank."""

    width: int

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        return {}

    def build(self, builder: "Builder") -> LayerInputs:
        modules = builder.modules
        return LayerInputs(
            Embedding(modules, _TABLE, builder.checkpoint.plain(_TABLE)),
            torch.tensor(self.width**0.5).to(modules.kernels.dtype).item(),  # as the embedding's
            builder.linear("per_layer_model_projection"),
            builder.norm("per_layer_projection_norm"),
        )


@dataclass(frozen=True)
class ExpertsBesidePlan:
    """The experts that run beside a block's MLP, and their router."""

    router: RouterPlan
    experts: ExpertsPlan

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        return self.experts.cuts(share)

    def build(self, builder: "Builder") -> ExpertsBeside:
        dense, routed = (builder.norm(f"post_feedforward_layernorm_{n}") for n in (1, 2))
        return ExpertsBeside(
            builder.norm("router.scale"),
            self.router.build(builder),
            builder.gain("router.per_expert_scale"),
            self.experts.build(builder),
            builder.norm("pre_feedforward_layernorm_2"),
            (dense, routed),
        )


@dataclass(frozen=True, kw_only=True)
class Gemma4Plan(BlockPlan):
    """One of its blocks."""

    experts: ExpertsBesidePlan | None
    has_input: bool  # a per-layer one
    gelu: bool

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        return {**super().cuts(share), **(self.experts.cuts(share) if self.experts else {})}

    def build(self, builder: "Builder") -> Gemma4Block:
        return Gemma4Block(
            **vars(super().build(builder)),
            scalar=builder.gain("layer_scalar"),
            experts=self.experts.build(builder) if self.experts else None,
            input_gate=self._input_gate(builder) if self.has_input else None,
        )

    def _input_gate(self, builder: "Builder") -> InputGate:
        return InputGate(
            builder.depth,
            builder.linear("per_layer_input_gate"),
            builder.linear("per_layer_projection"),
            builder.norm("post_per_layer_input_norm"),
            self.gelu,
        )


def _block(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    attention, mlp = usual.mixer, usual.mlp
    assert isinstance(attention, AttentionPlan) and isinstance(mlp, MlpPlan)
    source = _cache_source(config, depth)
    attention = replace(
        attention,
        scoring=replace(attention.scoring, scale=1.0),
        value_norm_eps=config.rms_norm_eps,
        key_is_value=config.attention_k_eq_v and config.layer_types[depth] == "full_attention",
        cache_of=source,
    )
    if source is not None and config.use_double_wide_mlp:
        mlp = replace(mlp, width=2 * mlp.width)
    experts = None
    is_unified = config.model_type == "gemma4_unified_text"  # whose class has neither option
    if not is_unified and config.enable_moe_block:
        experts = ExpertsBesidePlan(
            RouterPlan(config.num_experts, Routing(config.top_k_experts), "router.proj"),
            ExpertsPlan(config.num_experts, Gating(mlp.gelu), "experts"),
        )
    return Gemma4Plan(
        attention,
        mlp,
        usual.input_norms,
        usual.output_norms,
        experts=experts,
        has_input=not is_unified and bool(config.hidden_size_per_layer_input),
        gelu=mlp.gelu,
    )


def _cache_source(config: Any, depth: int) -> int | None:
    """For one of the last layers, which have no cache: the last of its type that has one."""
    kind, owners = config.layer_types[depth], config.num_hidden_layers - config.num_kv_shared_layers
    if depth < owners:
        return None
    alike = [layer for layer in range(owners) if config.layer_types[layer] == kind]
    if not alike:
        raise ModelError(
            f"num_kv_shared_layers is {config.num_kv_shared_layers}, which leaves no {kind} layer "
            "with keys and values to share."
        )
    return alike[-1]


def _layer_inputs(config: Any) -> LayerInputsPlan | None:
    if not config.hidden_size_per_layer_input:
        return None
    if config.vocab_size_per_layer_input != config.vocab_size:
        raise NoNativeFamily("vocab_size_per_layer_input differs from vocab_size.")
    return LayerInputsPlan(config.hidden_size_per_layer_input)


_UNIFIED = Family(
    described_by_class=True,
    block=_block,
    mlp_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    head_norms=True,
    windows="layer_types",
    activation_field="hidden_activation",
    reads=("final_logit_softcapping", "per_layer_config"),
    scaled_embedding=True,
    outgrows_float16=True,
    placeholders=("image_token_id", "video_token_id", "audio_token_id"),
    unused=("embed_vision.", "embed_audio."),
)
FAMILIES = {
    "gemma4_text": replace(_UNIFIED, layer_inputs=_layer_inputs),
    "gemma4_unified_text": _UNIFIED,
}
MULTIMODAL = ("gemma4", "gemma4_unified")
