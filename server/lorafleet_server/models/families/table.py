"""The native families, by the `model_type` of transformers."""

from dataclasses import replace

from lorafleet_server.models.families import mixtures, qwen3_5
from lorafleet_server.models.families.family import QKV, Family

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
    fused=("gate_up_proj",),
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
        fused=("qkv_proj", "gate_up_proj"),
    ),
    "glm": _GLM,
    "glm4": replace(
        _GLM, output_norms=("post_self_attn_layernorm", "post_mlp_layernorm"), outgrows_float16=True
    ),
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
    *qwen3_5.MULTIMODAL,
)
# On text, the three rotary axes of these have the same position, which is plain rotary.
SAME_ON_TEXT = {"qwen2_5_vl_text": "qwen2", "qwen2_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
