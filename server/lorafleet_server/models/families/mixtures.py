"""The families that are Llama with a mixture of experts for an MLP, or little more."""

from dataclasses import replace
from typing import Any

from lorafleet_kernels.experts.interface import Gating, Routing
from lorafleet_server.models.families.family import Family
from lorafleet_server.models.families.mixture_plans import ExpertsPlan, MixturePlan, RouterPlan
from lorafleet_server.models.families.plans import AttentionPlan, BlockPlan, MlpPlan
from lorafleet_server.models.spec import NoNativeFamily


def _parts(usual: BlockPlan) -> tuple[AttentionPlan, MlpPlan]:
    assert isinstance(usual.mixer, AttentionPlan) and isinstance(usual.mlp, MlpPlan)
    return usual.mixer, usual.mlp


def qwen_has_experts(config: Any, depth: int) -> bool:
    """Whether that layer of a Qwen model is a mixture, and not a plain MLP."""
    is_dense = depth in config.mlp_only_layers or config.num_experts < 1
    return not (is_dense or (depth + 1) % config.decoder_sparse_step)


def _qwen3(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    if not qwen_has_experts(config, depth):
        return usual
    # Qwen3-VL's class always renormalises, whatever its config says.
    renormalise = config.model_type != "qwen3_moe" or config.norm_topk_prob
    rule = Routing(config.num_experts_per_tok, renormalise=renormalise)
    return replace(usual, mlp=MixturePlan.of(config.num_experts, rule, _parts(usual)[1].gelu))


def _mixtral(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    rule, gelu = Routing(config.num_experts_per_tok), _parts(usual)[1].gelu
    return replace(usual, mlp=MixturePlan.of(config.num_local_experts, rule, gelu))


def _glm4(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    attention, mlp = _parts(usual)
    block = replace(usual, mixer=replace(attention, head_norms=config.use_qk_norm))
    if depth < config.first_k_dense_replace:
        return block
    rule = Routing(
        config.num_experts_per_tok,
        sigmoid=True,
        renormalise=config.norm_topk_prob,
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
    if (width := config.moe_intermediate_size * config.n_shared_experts) < 1:
        raise NoNativeFamily("its shared expert has no channels.")
    mixture = MixturePlan(
        RouterPlan(config.n_routed_experts, rule, correction="e_score_correction_bias"),
        ExpertsPlan(config.n_routed_experts, Gating(mlp.gelu)),
        replace(mlp, width=width, name="mlp.shared_experts"),
    )
    return replace(block, mlp=mixture)


def _granite(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    count, gelu = config.num_local_experts, _parts(usual)[1].gelu
    mixture = MixturePlan(
        RouterPlan(count, Routing(config.num_experts_per_tok), "block_sparse_moe.router"),
        ExpertsPlan(count, Gating(gelu), "block_sparse_moe.experts"),
    )
    return replace(usual, mlp=mixture)


def _gpt_oss(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    count = config.num_local_experts
    gating = Gating(alpha=config.swiglu_alpha, limit=config.swiglu_limit, offset=1.0)
    mixture = MixturePlan(
        RouterPlan(count, Routing(config.num_experts_per_tok), "mlp.router", bias="bias"),
        ExpertsPlan(count, gating, interleaved=True),
    )
    return replace(usual, mixer=replace(_parts(usual)[0], sinks=True), mlp=mixture)


GRANITE = Family(
    described_by_class=True,
    reads=("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
)

FAMILIES = {
    "qwen3_moe": Family(
        described_by_class=True, block=_qwen3, head_norms=True, windows="every layer"
    ),
    "qwen3_vl_moe_text": Family(described_by_class=True, block=_qwen3, head_norms=True),
    "mixtral": Family(described_by_class=True, block=_mixtral, windows="every layer"),
    "glm4_moe": Family(
        described_by_class=True,
        block=_glm4,
        reads=("partial_rotary_factor",),
        outgrows_float16=True,
    ),
    "granitemoe": replace(GRANITE, block=_granite),
    "gpt_oss": Family(
        described_by_class=True, block=_gpt_oss, windows="layer_types", outgrows_float16=True
    ),
}
MULTIMODAL = ("qwen3_vl_moe",)
