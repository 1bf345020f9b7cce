"""How each family differs from Llama, by the `model_type` of transformers."""

from dataclasses import dataclass, replace
from typing import Literal

_QKV = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True)
class Family:
    """What sets a family of decoders apart. The defaults are those of Llama."""

    mlp_norm: str = "post_attention_layernorm"  # the name of the norm before the MLP
    output_norms: tuple[str, ...] = ()  # of those after attention and after the MLP, if any
    head_norms: bool = False  # on q and k
    gain_offset: float = 0.0  # added to each norm's weight
    # Linears with a bias, by the config field that turns it on. "" is always on.
    biases: tuple[tuple[str, tuple[str, ...]], ...] = (("attention_bias", (*_QKV, "o_proj")),)
    # Which layers have a sliding window: none, all, or those that the config's `layer_types` names.
    windows: Literal["none", "every layer", "layer_types"] = "none"
    activation_field: str = "hidden_act"  # the config's field that names the activation
    reads: tuple[str, ...] = ()  # optional config fields that it honours, and other families ignore
    scaled_embedding: bool = False  # by the square root of the hidden size
    outgrows_float16: bool = False  # its MLP's output may overflow fp16
    interleaved_rotary: bool = False  # neighbouring channels turn together, and not the two halves
    fused: tuple[str, ...] = ()  # layers that its class in transformers holds as one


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
    biases=(("attention_bias", _QKV),),
    reads=("partial_rotary_factor",),
    interleaved_rotary=True,
    fused=("gate_up_proj",),
)

FAMILIES = {
    "llama": Family(biases=(*_PLAIN.biases, _MLP_BIAS)),
    "mistral": Family(biases=(), windows="every layer"),
    "ministral": Family(biases=(), windows="layer_types"),
    "qwen2": Family(biases=(("", _QKV),), windows="layer_types"),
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
}

# Multimodal classes that, given only text, are their language model and no more.
MULTIMODAL = ("gemma3", "idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl")
# On text, the three rotary axes of these have the same position, which is plain rotary.
SAME_ON_TEXT = {"qwen2_5_vl_text": "qwen2", "qwen2_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
