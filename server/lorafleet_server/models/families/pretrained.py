"""From config.json to a `DecoderConfig`, with transformers' own defaults and rotary scalings."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorafleet_kernels.tables import NO_WINDOW, Scoring
from lorafleet_server.models.families import chatglm
from lorafleet_server.models.families.config import AttentionKind, DecoderConfig
from lorafleet_server.models.families.table import FAMILIES, MULTIMODAL, SAME_ON_TEXT, Family
from lorafleet_server.models.layers.rotary import Rotary
from lorafleet_server.models.spec import ModelError, NoNativeFamily

_IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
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
        text["final_logit_softcapping"] = None  # which Gemma 3's multimodal class leaves out
        if (kind := text["model_type"]) in SAME_ON_TEXT:
            rope = text["rope_parameters"].items()
            text["rope_parameters"] = {k: v for k, v in rope if "mrope" not in f"{k} {v}"}
        saved, kind = text, SAME_ON_TEXT.get(kind, kind)
    if kind not in FAMILIES:
        name = (saved.get("architectures") or [kind])[0]
        raise NoNativeFamily(
            f"the architecture {name} (model_type {kind}) has no native family. These have one: "
            f"{', '.join([*FAMILIES, 'chatglm'])}, and the text part of {', '.join(MULTIMODAL)}."
        )
    return _build("ministral" if kind == "mistral" and "layer_types" in saved else kind, saved)


def _build(kind: str, saved: Mapping[str, Any]) -> Any:
    return CONFIG_MAPPING[kind].from_dict(copy.deepcopy({**saved, "model_type": kind}))


def model_config(config: Any, quantisation: str | None) -> DecoderConfig:
    """Translates the result of `text_config` into the numbers that our decoder needs."""
    family = FAMILIES[config.model_type]
    if getattr(config, "use_bidirectional_attention", False):
        raise ModelError("use_bidirectional_attention is set: it embeds text, and generates none.")
    heads, activation = config.num_attention_heads, getattr(config, family.activation_field)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if activation not in _IS_GELU:
        raise NoNativeFamily(f"the activation {activation} is not one of {', '.join(_IS_GELU)}.")
    if heads % config.num_key_value_heads or head_dim % 2:
        raise ModelError("the heads must be a multiple of the KV heads, and of an even size.")
    read = {field: getattr(config, field, None) for field in family.reads}
    types = _layer_types(config, family)
    scale = (read.get("query_pre_attn_scalar") or head_dim) ** -0.5
    attention, longest = {}, config.max_position_embeddings
    for kind in dict.fromkeys(types):
        window = config.sliding_window if kind == _SLIDING else NO_WINDOW
        own = kind if kind in config.rope_parameters else None  # Gemma 3 has one for each
        rotary, reach = _rotary(config, own, head_dim, "partial_rotary_factor" in read)
        scoring = Scoring(scale, read.get("attn_logit_softcapping") or 0.0, window)
        attention[kind], longest = AttentionKind(scoring, rotary), max(longest, reach)
    return DecoderConfig(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        layer_types=types,
        attention=attention,
        default_context=config.max_position_embeddings,
        longest_context=longest,
        norm_eps=config.rms_norm_eps,
        gelu=_IS_GELU[activation],
        logit_cap=read.get("final_logit_softcapping") or 0.0,
        tied_head=bool(config.tie_word_embeddings),
        biased=tuple(
            name
            for field, names in family.biases
            if not field or getattr(config, field)
            for name in names
        ),
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
        quantisation=quantisation,
    )


def _layer_types(config: Any, family: Family) -> tuple[str, ...]:
    if family.windows == "layer_types":
        types = tuple(config.layer_types)
    else:
        slides = family.windows == "every layer" and config.sliding_window is not None
        types = (_SLIDING if slides else _FULL,) * config.num_hidden_layers
    if not types or set(types) - {_FULL, _SLIDING}:
        raise NoNativeFamily(f"the layers are {sorted(set(types))}, not {_FULL} or {_SLIDING}.")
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
