"""From config.json to a `DecoderConfig`, with transformers' own defaults and rotary scalings."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorafleet_kernels.tables import NO_WINDOW, Scoring
from lorafleet_server.models.families import chatglm
from lorafleet_server.models.families.config import DecoderConfig
from lorafleet_server.models.families.family import Family
from lorafleet_server.models.families.llama_spec import llama_spec
from lorafleet_server.models.families.plans import AttentionPlan, BlockPlan, MlpPlan
from lorafleet_server.models.families.table import CAP_LOGITS, FAMILIES, MULTIMODAL, SAME_ON_TEXT
from lorafleet_server.models.layers.rotary import Rotary
from lorafleet_server.models.spec import ModelError, NoNativeFamily

_IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
_PLAIN_HEAD = {"final_logit_softcapping": None, "logits_scaling": 1.0}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def text_config(saved: Mapping[str, Any]) -> Any:
    """Returns transformers' config of the language model alone, for a native family."""
    kind = saved.get("model_type")
    if kind == "chatglm":
        return _build("glm", chatglm.as_glm(saved))
    if kind in MULTIMODAL:
        whole = _build(kind, saved)
        text = whole.get_text_config().to_dict()
        text["dtype"] = whole.dtype or text.get("dtype")
        text["tie_word_embeddings"] = bool(
            getattr(whole, "tie_word_embeddings", None) or text.get("tie_word_embeddings")
        )
        if kind not in CAP_LOGITS:  # they have a head of their own, which is a plain product
            text |= {field: plain for field, plain in _PLAIN_HEAD.items() if field in text}
        if (kind := text["model_type"]) in SAME_ON_TEXT:
            text["rope_parameters"] = on_one_axis(text["rope_parameters"])
        saved, kind = text, SAME_ON_TEXT.get(kind, kind)
    if kind not in FAMILIES:
        name = (saved.get("architectures") or [kind])[0]
        raise NoNativeFamily(
            f"the architecture {name} (model_type {kind}) has no native family. These have one: "
            f"{', '.join([*FAMILIES, 'chatglm'])}, and the text part of {', '.join(MULTIMODAL)}."
        )
    return _build("ministral" if kind == "mistral" and "layer_types" in saved else kind, saved)


def on_one_axis(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Rotary parameters without those of an image's three axes, which on text are one."""
    return {key: value for key, value in rope.items() if "mrope" not in f"{key} {value}"}


def _build(kind: str, saved: Mapping[str, Any]) -> Any:
    return CONFIG_MAPPING[kind].from_dict(copy.deepcopy({**saved, "model_type": kind}))


def model_config(
    config: Any, quantisation: str | None, folder: Path | None = None
) -> DecoderConfig:
    """Translates the result of `text_config` into the numbers that our decoder needs.

    `folder` has the whole config.json, from which a wrapped model's modules get their paths.
    """
    family = FAMILIES[config.model_type]
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        raise ModelError("use_bidirectional_attention is set: it embeds text, and generates none.")
    if getattr(config, "is_causal", None) is False:
        raise ModelError("is_causal is false: it embeds text, and generates none.")
    read: dict[str, Any] = {field: getattr(config, field, None) for field in family.reads}
    blocks, longest = _blocks(config, family, read)
    if family.described_by_class:
        from lorafleet_server.models.transformers import architecture  # which takes seconds

        whole = architecture.read_config(folder) if folder else copy.deepcopy(config)
        spec = architecture.spec_of(architecture.build(whole))
    else:
        whole, spec = config, llama_spec(config, family, blocks, longest)
    wrapped = whole.model_type in MULTIMODAL
    placeholders = [getattr(whole, field, None) for field in family.placeholders if wrapped]
    scale = config.hidden_size**0.5 if family.scaled_embedding else 1.0
    return DecoderConfig(
        family=family,
        described=spec,
        blocks=blocks,
        hidden_size=config.hidden_size,
        norm_eps=config.rms_norm_eps,
        embedding_multiplier=read.get("embedding_multiplier", scale),
        logit_divisor=read.get("logits_scaling", 1.0),
        logit_cap=read.get("final_logit_softcapping") or 0.0,
        tied_head=spec.tied_head,
        layer_inputs=family.layer_inputs(config) if family.layer_inputs else None,
        placeholders=tuple(token for token in placeholders if token is not None),
        pad_token=getattr(config, "pad_token_id", None),
        quantisation=quantisation,
    )


def _blocks(
    config: Any, family: Family, read: Mapping[str, Any]
) -> tuple[tuple[BlockPlan, ...], int]:
    """Each layer's plan, and the longest context that any rotary scaling is meant to reach."""
    activation = getattr(config, family.activation_field)
    if activation not in _IS_GELU:
        raise NoNativeFamily(f"the activation {activation} is not one of {', '.join(_IS_GELU)}.")
    width = getattr(config, "intermediate_size", 0)  # which a model with only experts may lack
    mlp = MlpPlan(width, _IS_GELU[activation])
    types, longest = _layer_types(config, family), config.max_position_embeddings
    usual = {}
    for kind in dict.fromkeys(types):
        attention, reach = _attention(config, family, read, kind)
        norms, longest = ("input_layernorm", family.mlp_norm), max(longest, reach)
        multiplier = read.get("residual_multiplier", 1.0)
        usual[kind] = BlockPlan(attention, mlp, norms, family.output_norms, multiplier)
    blocks = [usual[kind] for kind in types]
    if family.block:
        blocks = [family.block(config, depth, block) for depth, block in enumerate(blocks)]
    return tuple(blocks), longest


def _attention(
    config: Any, family: Family, read: Mapping[str, Any], kind: str
) -> tuple[AttentionPlan, int]:
    """The attention of one type of layer, and the length that its rotary scaling reaches."""
    if "per_layer_config" in read:
        config = config.per_layer_config[kind]
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % kv_heads or head_dim % 2:
        raise ModelError("the heads must be a multiple of the KV heads, and of an even size.")
    scale = (read.get("query_pre_attn_scalar") or head_dim) ** -0.5
    scoring = Scoring(
        read.get("attention_multiplier", scale),
        read.get("attn_logit_softcapping") or 0.0,
        config.sliding_window if kind == _SLIDING else NO_WINDOW,
    )
    own = kind if kind in config.rope_parameters else None  # Gemma 3 has one for each
    rotary, reach = _rotary(config, own, head_dim, "partial_rotary_factor" in read)
    if family.scaled_queries:
        rotary = _with_scaled_queries(rotary, config.rope_parameters)
    interleaved, norms = family.interleaved_rotary, family.head_norms
    return AttentionPlan(heads, kv_heads, head_dim, scoring, rotary, interleaved, norms), reach


def _layer_types(config: Any, family: Family) -> tuple[str, ...]:
    if family.windows == "layer_types":
        types = tuple(config.layer_types)
    else:
        slides = family.windows == "every layer" and config.sliding_window is not None
        types = (_SLIDING if slides else _FULL,) * config.num_hidden_layers
    known = (_FULL, _SLIDING, *family.other_layer_types)
    if not types or set(types) - set(known):
        raise NoNativeFamily(f"the layers are {sorted(set(types))}, not {' or '.join(known)}.")
    if _SLIDING in types and (config.sliding_window or 0) < 1:
        raise ModelError(f"some layers slide, and sliding_window is {config.sliding_window}.")
    return types


def _rotary(config: Any, layer: str | None, head_dim: int, partial: bool) -> tuple[Rotary, int]:
    """A layer type's rotary embedding, and the length that its scaling is meant to reach."""
    rope = config.rope_parameters[layer] if layer else config.rope_parameters
    kind, factor = rope["rope_type"], rope.get("factor") or 1
    if kind == "default":
        width = int(head_dim * (rope.get("partial_rotary_factor", 1) if partial else 1))
        exponents = torch.arange(0, width, 2).float() / width
        return Rotary(tuple((1.0 / rope["rope_theta"] ** exponents).tolist())), 0
    if kind not in ROPE_INIT_FUNCTIONS:
        raise ModelError(f"the rotary scaling {kind} is not one of {list(ROPE_INIT_FUNCTIONS)}.")

    def scaled(length: int | None) -> tuple[tuple[float, ...], float]:
        values, magnitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer)
        if 2 * len(values) > head_dim or (2 * len(values) < head_dim and not partial):
            raise NoNativeFamily(
                f"the rotary scaling turns {2 * len(values)} of {head_dim} channels."
            )
        return tuple(values.tolist()), magnitude

    trained = config.max_position_embeddings
    if kind == "dynamic":
        return Rotary(*scaled(None), trained, dynamic_factor=factor), int(trained * factor)
    trained = rope.get("original_max_position_embeddings") or trained
    long = scaled(trained + 1)[0] if kind == "longrope" else ()
    return Rotary(*scaled(None), trained, long), 0 if kind == "llama3" else int(trained * factor)


def _with_scaled_queries(rotary: Rotary, rope: Mapping[str, Any]) -> Rotary:
    beta, length = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    if not beta:
        return rotary
    if not length or rotary.trained_length not in (0, length):
        raise NoNativeFamily(
            "llama_4_scaling_beta needs original_max_position_embeddings, as the length that the "
            "rotary scaling starts from."
        )
    return replace(rotary, trained_length=length, query_beta=beta)
