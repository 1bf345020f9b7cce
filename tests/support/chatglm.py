"""A tiny `glm` model and its adapters, written again as ChatGLM3's own code saves them."""

import io
import json

import sentencepiece
import torch

from support import models

PIECES = 300
VOCAB = PIECES + 20
NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "model.layers": "transformer.encoder.layers",
    "self_attn.q_proj": "self_attention.query_key_value",
    "self_attn.o_proj": "self_attention.dense",
    "mlp.gate_up_proj": "mlp.dense_h_to_4h",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}
CONFIG = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"},
    "num_layers": 2,
    "hidden_size": 72,
    "ffn_hidden_size": 150,
    "kv_channels": 12,
    "num_attention_heads": 6,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "padded_vocab_size": VOCAB,
    "layernorm_epsilon": 1e-5,
    "add_qkv_bias": True,
    "seq_length": 512,
    "rope_ratio": 5,
    "torch_dtype": "float16",
    "eos_token_id": 2,
}


def respelled(tensors):
    """q, k and v must share their `lora_A`, if they have one."""
    found = {}
    for key, tensor in tensors.items():
        if "q_proj" in key and "lora_A" not in key:
            tensor = torch.cat([tensors[key.replace("q_proj", f"{n}_proj")] for n in "qkv"])
        if "k_proj" not in key and "v_proj" not in key:
            for ours, theirs in NAMES.items():
                key = key.replace(ours, theirs)
            found[key] = tensor
    return found


def make_base(folder):
    """Returns the `glm` model's folder, and ChatGLM3's."""
    rotary = {"rope_type": "default", "rope_theta": 5e4, "partial_rotary_factor": 0.5}
    settings = {"vocab_size": VOCAB, "rms_norm_eps": 1e-5, "rope_parameters": rotary}
    glm, own = models.make_base(folder / "glm", family="glm", **settings), folder / "chatglm3"
    own.mkdir()
    tensors = respelled(models.load_file(glm / "model.safetensors"))
    tensors["transformer.rotary_pos_emb.inv_freq"] = torch.ones(3)
    models.save_file({k: v.half() for k, v in tensors.items()}, own / "model.safetensors")
    (own / "config.json").write_text(json.dumps(CONFIG))
    (own / "configuration_chatglm.py").write_text("raise SystemExit('remote code was run')")
    (own / "tokenizer_config.json").write_text('{"tokenizer_class": "ChatGLMTokenizer"}')
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the people say hello to the world of models and tokens"] * 9),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=PIECES,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (own / "tokenizer.model").write_bytes(pieces.getvalue())
    return glm, own


def make_adapter(glm, folder):
    """Returns the adapter for `glm`, and the same for ChatGLM3."""

    def share_a(tensors):
        return {
            key: tensors[key.replace("k_proj", "q_proj").replace("v_proj", "q_proj")].clone()
            if "lora_A" in key
            else tensor
            for key, tensor in tensors.items()
        }

    trained = models.make_adapter(glm, folder / "trained", use_dora=True)
    plain = models.edited(trained, folder / "plain", tensors=share_a)
    targets = {"target_modules": ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]}
    return plain, models.edited(plain, folder / "fused", targets, respelled)
