"""Canonical module names, from the paths that checkpoints and adapters use."""

import re
from collections.abc import Sequence

EMBEDDING, HEAD = "embed_tokens", "lm_head"
TINKER_HEAD = "unembed_tokens"
# What some families hold as one layer, and its parts in the order of its outputs.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}

_DECODER = re.compile(r"((model|language_model|text_model)\.)*")
_OTHER_MODALITY = re.compile(
    r"(model\.)*(vision_tower|vision_model|visual|audio_tower|connector|multi_modal_projector"
    r"|mm_projector|image_newline)(\.|$)"
)
_CHATGLM = {
    "transformer.embedding.word_embeddings": EMBEDDING,
    "transformer.encoder.final_layernorm": "norm",
    "transformer.output_layer": HEAD,
    "transformer.encoder.layers": "layers",
    "self_attention.query_key_value": "self_attn.qkv_proj",
    "self_attention.dense": "self_attn.o_proj",
    "mlp.dense_h_to_4h": "mlp.gate_up_proj",
    "mlp.dense_4h_to_h": "mlp.down_proj",
}


def canonical(path: str) -> str:
    """Returns a module's name, such as `layers.0.mlp.up_proj`, whichever class wraps the decoder.

    A fused layer stays fused. Bloom and Falcon share some of ChatGLM's names, and so get ours for
    them too; stored artifacts have those names, and `BaseDescription.paths` leads back.
    """
    if path.startswith("transformer."):
        for theirs, ours in _CHATGLM.items():
            path = path.replace(theirs, ours)
        return path
    prefix = _DECODER.match(path)
    name = path[prefix.end() if prefix else 0 :]
    return HEAD if name == TINKER_HEAD else name


def path_of(module: str, example: str) -> str:
    """Reverses `canonical`, for the class in which another module has the path `example`."""
    if example.startswith("transformer."):
        for theirs, ours in _CHATGLM.items():
            module = re.sub(rf"(?<!\w){re.escape(ours)}(?!\w)", theirs, module)
        return module
    return module if module == HEAD else example.removesuffix(canonical(example)) + module


def unfused(module: str) -> list[str]:
    """The members of a fused layer, in the order of its outputs. Any other module is its own."""
    parent, _, name = module.rpartition(".")
    return [f"{parent}.{part}" for part in FUSED[name]] if name in FUSED else [module]


def kind(module: str) -> str:
    """The name that a module shares with its like in every layer: `layers.*.mlp.up_proj`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


def may_be_fused(module: str) -> bool:
    """Whether some architectures hold this module as part of a fused layer."""
    return any(module.endswith(parts) for parts in FUSED.values())


def is_stack(module: str, shape: Sequence[int]) -> bool:
    """Whether it is a matrix for each of a layer's routed experts."""
    return len(shape) == 3 and ".experts." in module


def is_other_modality(path: str) -> bool:
    """Whether it belongs to a part of a multimodal model that text never passes through."""
    return _OTHER_MODALITY.match(path) is not None


def is_rotary_constant(path: str) -> bool:
    """Whether it is the rotary frequencies, which old checkpoints store and the config gives."""
    return path.endswith(("rotary_emb.inv_freq", "rotary_pos_emb.inv_freq"))
