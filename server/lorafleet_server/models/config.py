"""The few numbers that the decoder needs, from the config that transformers gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MODEL_TYPES = ("llama",)
ROTARY_TYPES = ("default", "linear", "llama3")
# A layer's linears, in groups that share an input and run as one product.
FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
NORMS = ("input_layernorm", "post_attention_layernorm")


class ModelError(Exception):
    """The base model cannot be served. The message is for the person who started the pod."""


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rotary: Mapping[str, Any]
    tied_head: bool
    attention_bias: bool
    mlp_bias: bool
    checkpoint_dtype: str

    def linears(self) -> dict[str, list[int]]:
        """[outputs, inputs] by canonical name. The order numbers the modules for the kernels."""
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
            for group, names in FUSED.items()
            for name, shape in zip(names, shapes[group], strict=True)
        } | {"lm_head": [self.vocab_size, hidden]}

    def other_weights(self) -> dict[str, list[int]]:
        norms = [f"layers.{layer}.{name}" for layer in range(self.layers) for name in NORMS]
        embedding = {"embed_tokens": [self.vocab_size, self.hidden_size]}
        return embedding | {name: [self.hidden_size] for name in [*norms, "norm"]}


def refuse_unknown_architecture(saved: Mapping[str, Any]) -> None:
    """Takes config.json as saved, before transformers looks for a class or for remote code."""
    if saved.get("model_type") not in MODEL_TYPES:
        name = (saved.get("architectures") or [saved.get("model_type")])[0]
        raise ModelError(f"the architecture {name} is not supported; only the Llama family is.")
    if saved.get("quantization_config"):
        method = saved["quantization_config"].get("quant_method")
        raise ModelError(f"the model is quantised ({method}). Use its unquantised version.")


def from_transformers(config: Mapping[str, Any]) -> ModelConfig:
    rotary = config["rope_parameters"]
    if rotary["rope_type"] not in ROTARY_TYPES or rotary.get("partial_rotary_factor", 1) != 1:
        raise ModelError(f"the rotary scaling {rotary} is not one of {', '.join(ROTARY_TYPES)}.")
    if config["hidden_act"] != "silu":
        raise ModelError(f"the activation {config['hidden_act']} is not supported; only silu is.")
    if config["num_attention_heads"] % config["num_key_value_heads"] or config["head_dim"] % 2:
        raise ModelError("the heads must be a multiple of the KV heads, and of an even size.")
    return ModelConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        max_positions=config["max_position_embeddings"],
        norm_eps=config["rms_norm_eps"],
        rotary=rotary,
        tied_head=config["tie_word_embeddings"],
        attention_bias=config["attention_bias"],
        mlp_bias=config["mlp_bias"],
        checkpoint_dtype=str(config.get("dtype")),
    )
