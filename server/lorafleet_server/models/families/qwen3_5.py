"""Qwen3.5, 3.6 and Qwen3-Next: linear attention in most layers, and gated attention in the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lorafleet_kernels.delta_rule.choose import choose_delta_rule
from lorafleet_kernels.delta_rule.interface import DeltaShape
from lorafleet_kernels.experts.interface import Routing
from lorafleet_server.models.cuts import Cut, Share, span
from lorafleet_server.models.families.family import Family
from lorafleet_server.models.families.mixture_plans import MixturePlan
from lorafleet_server.models.families.mixtures import qwen_has_experts
from lorafleet_server.models.families.plans import AttentionPlan, BlockPlan, MlpPlan
from lorafleet_server.models.layers.linear_attention import LinearAttention
from lorafleet_server.models.spec import ModelError, NoNativeFamily

if TYPE_CHECKING:
    from lorafleet_server.models.families.build import Builder

_LINEAR = "linear_attention"
_QKV, _Z, _B, _A, _QKVZ, _BA = (
    f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba")
)
_OUT, _CONV, _A_LOG, _DT_BIAS, _NORM = (
    f"linear_attn.{name}" for name in ("out_proj", "conv1d", "A_log", "dt_bias", "norm")
)


@dataclass(frozen=True)
class LinearAttentionPlan:
    """Linear attention. Ranks share its key heads, each with the value heads that it serves."""

    shape: DeltaShape

    def cuts(self, share: Share) -> Mapping[str, Cut]:
        shape, heads = self.shape, self._key_heads(share)
        keys, values = shape.key_heads * shape.key_dim, shape.group * shape.value_dim
        q, k = (span(heads, shape.key_dim, start) for start in (0, keys))
        qkv, by_head = Cut((q, k, span(heads, values, 2 * keys))), Cut((span(heads, shape.group),))
        cuts = {_CONV: qkv, _A_LOG: by_head, _DT_BIAS: by_head}
        cuts[_OUT] = Cut(inputs=span(heads, values))
        if shape.interleaved:
            qkvz, ba = span(heads, 2 * (shape.key_dim + values)), span(heads, 2 * shape.group)
            return cuts | {_QKVZ: Cut((qkvz,)), _BA: Cut((ba,))}
        return cuts | {_QKV: qkv, _Z: Cut((span(heads, values),)), _B: by_head, _A: by_head}

    def build(self, builder: "Builder") -> LinearAttention:
        heads = len(self._key_heads(builder.share))
        shape = replace(self.shape, key_heads=heads, value_heads=heads * self.shape.group)
        qkvz, ba = ([_QKVZ], [_BA]) if shape.interleaved else ([_QKV, _Z], [_B, _A])
        conv = builder.parameter(_CONV, lambda weight: weight.flatten(1).T)
        return LinearAttention(
            builder.linear(*qkvz),
            builder.linear(*ba),
            builder.linear(_OUT),
            (conv, builder.parameter(_A_LOG), builder.parameter(_DT_BIAS)),
            builder.norm(_NORM, offset=0.0),  # the family's one norm whose gain is not 1 + w
            choose_delta_rule(builder.modules.kernels, shape),
        )

    def _key_heads(self, share: Share) -> range:
        return share.equal(self.shape.key_heads, "key heads of linear attention")


def _linear_attention(config: Any) -> LinearAttentionPlan:
    shape = DeltaShape(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        interleaved=config.model_type == "qwen3_next",
    )
    if shape.value_heads % shape.key_heads:
        raise ModelError(
            f"linear_num_value_heads is {shape.value_heads}, which is not a multiple of "
            f"linear_num_key_heads, {shape.key_heads}."
        )
    if config.hidden_act not in ("silu", "swish") or shape.taps < 2:
        raise NoNativeFamily(
            "linear attention needs SiLU after a convolution of two taps or more, and it has "
            f"{config.hidden_act} after {shape.taps}."
        )
    return LinearAttentionPlan(shape)


def _dense(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    if config.layer_types[depth] == _LINEAR:
        return replace(usual, mixer=_linear_attention(config))
    assert isinstance(usual.mixer, AttentionPlan)
    return replace(usual, mixer=replace(usual.mixer, gated=True))


def _with_experts(config: Any, depth: int, usual: BlockPlan, renormalise: bool = True) -> BlockPlan:
    assert isinstance(usual.mlp, MlpPlan)
    rule = Routing(config.num_experts_per_tok, renormalise=renormalise)
    width = config.shared_expert_intermediate_size
    if width < 1:
        raise NoNativeFamily("its shared expert has no channels.")
    mixture = replace(
        MixturePlan.of(config.num_experts, rule, usual.mlp.gelu),
        shared=replace(usual.mlp, width=width, name="mlp.shared_expert"),
        shared_gate="mlp.shared_expert_gate",
    )
    return replace(_dense(config, depth, usual), mlp=mixture)


def _next(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    if not qwen_has_experts(config, depth):
        return _dense(config, depth, usual)
    return _with_experts(config, depth, usual, config.norm_topk_prob)


# On text, Qwen3.5's three rotary axes have the same position, which is plain rotary.
_QWEN3_5 = Family(
    described_by_class=True,
    block=_dense,
    windows="layer_types",
    other_layer_types=(_LINEAR,),
    head_norms=True,
    gain_offset=1.0,
    reads=("partial_rotary_factor",),
)
FAMILIES = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, block=_with_experts),
    "qwen3_next": replace(_QWEN3_5, block=_next),
}
MULTIMODAL = ("qwen3_5", "qwen3_5_moe")
