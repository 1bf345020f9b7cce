"""The native families, by the `model_type` of transformers."""

from dataclasses import replace
from typing import Any

from lorafleet_server.models.families import gemma4, mixtures, qwen3_5
from lorafleet_server.models.families.family import QKV, Family
from lorafleet_server.models.families.plans import AttentionPlan, BlockPlan
from lorafleet_server.models.layers.rotary import NO_ROTARY


def _olmo3(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    """It norms each branch's output and not its input, and q and k across all their heads."""
    assert isinstance(usual.mixer, AttentionPlan)
    return replace(usual, mixer=replace(usual.mixer, norms_across_heads=True), input_norms=())


def _smollm3(config: Any, depth: int, usual: BlockPlan) -> BlockPlan:
    assert isinstance(usual.mixer, AttentionPlan)
    turns = config.no_rope_layers[depth]  # despite its name, 1 is a layer with rotary
    return usual if turns else replace(usual, mixer=replace(usual.mixer, rotary=NO_ROTARY))


_PLAIN = Family()
_MLP_BIAS = ("mlp_bias", ("gate_proj", "up_proj", "down_proj"))
_GEMMA = Family(gain_offset=1.0, scaled_embedding=True, outgrows_float16=True)
_GEMMA_2 = replace(
    _GEMMA,
    mlp_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    windows="layer_types",
    activation_field="hidden_activation",
    reads=("query_pre_attn_scalar", "final_logit_softcapping"),
)
_GLM = Family(
    biases=(("attention_bias", QKV),),
    reads=("partial_rotary_factor",),
    interleaved_rotary=True,
)

FAMILIES = {
    "llama": Family(biases=(*_PLAIN.biases, _MLP_BIAS)),
    "mistral": Family(biases=(), windows="every layer"),
    "ministral": Family(biases=(), windows="layer_types"),
    "qwen2": Family(biases=(("", QKV),), windows="layer_types"),
    "qwen3": Family(head_norms=True, windows="layer_types"),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA_2, reads=(*_GEMMA_2.reads, "attn_logit_softcapping")),
    "gemma3_text": replace(_GEMMA_2, head_norms=True),
    "phi3": Family(
        biases=(),
        windows="every layer",
        reads=("partial_rotary_factor",),
    ),
    "glm": _GLM,
    "glm4": replace(
        _GLM, output_norms=("post_self_attn_layernorm", "post_mlp_layernorm"), outgrows_float16=True
    ),
    "granite": mixtures.GRANITE,
    "ministral3": Family(described_by_class=True, windows="every layer", scaled_queries=True),
    "olmo3": Family(
        described_by_class=True,
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        head_norms=True,
        windows="layer_types",
        block=_olmo3,
    ),
    "smollm3": Family(described_by_class=True, windows="layer_types", block=_smollm3),
    **gemma4.FAMILIES,
    **mixtures.FAMILIES,
    **qwen3_5.FAMILIES,
}

# Multimodal classes that, given only text, are their language model and no more.
MULTIMODAL = (
    "gemma3",
    "idefics3",
    "llava",
    "mistral3",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_vl",
    *gemma4.MULTIMODAL,
    *mixtures.MULTIMODAL,
    *qwen3_5.MULTIMODAL,
)
CAP_LOGITS = gemma4.MULTIMODAL  # those that apply their language model's cap
# On text, the three rotary axes of these have the same position, which is plain rotary.
SAME_ON_TEXT = {"qwen2_5_vl_text": "qwen2", "qwen2_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
