"""ChatGLM3's own config, as that of transformers' `glm`, which computes the same function."""

from collections.abc import Mapping
from typing import Any

from lorafleet_server.models.spec import ModelError

# Its code has switches for other models too: (the value that `glm` stands for, its default).
_SWITCHES = {
    "rmsnorm": (True, True),
    "post_layer_norm": (True, True),
    "multi_query_attention": (True, False),
    "original_rope": (True, True),
    "add_bias_linear": (False, False),
    "apply_residual_connection_post_layernorm": (False, False),
    "pre_seq_len": (False, False),
    "quantization_bit": (False, False),
    "vision_config": (False, False),
}
_MOST_TOKENS = 100_000  # ChatGLM3 has 65,024, and GLM-4 151,552


def as_glm(saved: Mapping[str, Any]) -> dict[str, Any]:
    for field, (needed, default) in _SWITCHES.items():
        if bool(value := saved.get(field, default)) != needed:
            raise ModelError(f"this ChatGLM has {field}={value}, and only ChatGLM3's is supported.")
    if saved["padded_vocab_size"] > _MOST_TOKENS:
        raise ModelError("this is GLM-4 with a tokenizer in remote code. Use its -hf release.")
    return {
        "num_hidden_layers": saved["num_layers"],
        "hidden_size": saved["hidden_size"],
        "intermediate_size": saved["ffn_hidden_size"],
        "num_attention_heads": saved["num_attention_heads"],
        "num_key_value_heads": saved["multi_query_group_num"],
        "head_dim": saved["kv_channels"],
        "vocab_size": saved["padded_vocab_size"],
        "rms_norm_eps": saved["layernorm_epsilon"],
        "attention_bias": bool(saved.get("add_qkv_bias")),
        "max_position_embeddings": saved["seq_length"],
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0 * saved.get("rope_ratio", 1),
            "partial_rotary_factor": 0.5,
        },
        "tie_word_embeddings": False,
        "pad_token_id": saved.get("pad_token_id", 0),
        "eos_token_id": saved.get("eos_token_id", 2),
        "dtype": saved.get("dtype") or saved.get("torch_dtype"),
    }
