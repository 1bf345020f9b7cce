"""A tiny random model of any causal type in transformers, and PEFT adapters for it.

Each config is its type's default with every size made small. One layer of each kind is kept, and
so are experts, latent attention and windows, which are short enough for a prompt to pass them.
"""

import dataclasses
import zlib

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from support.models import EOS, SPECIAL, save_tokenizer

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB, HIDDEN, WINDOW = 272, 64, 11
_MOST_PARAMETERS = 20_000_000
_DEPTHS = """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth
    num_decoder_layers num_encoder_layers num_blocks conf_num_hidden_layers num_global_layers"""
# A default that is larger than the number becomes that number. Sparse attention's indexers keep
# their heads: with few, scores tie at zero, and which keys are chosen is left to chance.
_NAMES_BY_SIZE = {
    1: "num_nextn_predict_layers first_k_dense_replace max_window_layers topk_group",
    2: f"""{_DEPTHS} num_key_value_heads swa_num_key_value_heads linear_num_key_heads n_group
        n_groups num_expert_group o_groups num_experts_per_tok num_experts_per_token moe_k moe_topk
        index_num_heads index_topk_blocks num_layers_per_stack
        heads_per_ngram split_ngram_parts zero_expert_num n_input_layers n_output_layers
        n_recurrent_layers""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads conf_num_attention_heads
        index_block_size index_num_sink_tokens""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim
        mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size chunk_size
        mamba_chunk_size adapter_rank laurel_rank hc_lowrank loop_gate_rank index_topk
        indexer_budget index_num_local_tokens hidden_size_per_layer_input""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size keep_window_size
        attention_chunk_size""",
    16: """head_dim d_head dim_head kv_channels attention_head_size swa_head_dim global_head_dim
        qk_nope_head_dim v_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        mamba_d_head mamba_head_dim index_head_dim indexer_head_dim query_pre_attn_scalar
        local_attention router_hidden_size block_multiple_of""",
    32: """moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size kv_lora_rank
        shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank o_lora_rank
        moe_shared_expert_intermediate_size""",
    HIDDEN: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size
        output_embedding_size out_hidden_size ple_embed_dim pronunciation_embed_dim shape_embed_dim
        adapter_in_dim adapter_out_dim adapter_input_size hidden_size_global nemo_conv_channels
        ext_pw_out_channel depthwise_separable_out_channel output_channels projector_input_dim
        projector_output_dim vision_output_dim""",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size
        decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff feed_forward_size mlp_dim
        first_dense_intermediate_size mlp_only_intermediate_size""",
    VOCAB: """vocab_size vocab_size_per_layer_input decoder_vocab_size shape_vocab_size
        pronunciation_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab
        unpadded_vocab_size""",
    512: "max_position_embeddings n_positions n_ctx max_seq_len",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_FIXED = {
    "vocab_size": VOCAB,
    "bos_token_id": SPECIAL["<s>"],
    "eos_token_id": EOS,
    "is_decoder": True,  # BERT and its relatives are causal only so
}
_MIXED = ["sliding_attention", "full_attention"]
_HYBRID = ["linear_attention", "full_attention"]
_SHARED_KV = {"num_hidden_layers": 4, "layer_types": _MIXED * 2, "num_kv_shared_layers": 2}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_ZAMBA = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
# By the model type of a config or of a part of one: settings that must agree with others, and
# features that the type's published models have but its default config leaves off.
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},  # as it is for any short or causal input
    "cohere_compass_text": {
        "layer_types": _MIXED,
        "rope_parameters": dict.fromkeys(_MIXED, _MROPE),
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_v2": _EXPERTS,
    "dory": {"num_hidden_layers": 6, "layer_types": _MIXED * 3, "n_recurrent_layers": 2}
    | {"initializer_range": 1.0},  # its gains are divided by this, and so would their noise be
    "dots1": _EXPERTS | {"n_shared_experts": 1},
    "dots3_note_text": {
        "sliding_window": WINDOW,
        "per_layer_config": {
            2: {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
        },
    },
    "emu3": {"vocabulary_map": {"<image>": 260, "<|extra_200|>": 261}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 16},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "gemma3n_text": _SHARED_KV
    | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV
    | {"global_head_dim": 32, "enable_moe_block": True, "moe_intermediate_size": 32}
    | {"num_experts": 8, "top_k_experts": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 8, "moe_topk": 2},
    "inkling2_loop_text": {"num_hidden_layers": 4, "n_layers_per_attn_res_block": 1}
    | {"layer_types": ["hybrid_sliding", "hybrid"] * 2}
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_hidden_layers": 3, "index_layers": [1], "kv_source_layers": [0, 1, 1]}
    | {"layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"]}
    | {"index_compression": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16, "layer_types": _MIXED},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2": {"use_sliding_window": True, "layer_types": _MIXED},
    "qwen4_exp_text": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2, "ple_layer_ids": [1]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [16, 48], "hash_seed": 0},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"use_shared_attention_adapter": True, "use_mem_rope": True},
}


def make_config(model_type):
    """The type's default config, made tiny."""
    return CONFIG_MAPPING[model_type](**_settings(CONFIG_MAPPING[model_type]))


def make_base(folder, model_type):
    """Saves the model with a tokenizer whose first 256 tokens are bytes."""
    # A model that also sees images is saved whole, as it is published.
    multimodal = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        size = auto.from_config(make_config(model_type)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{model_type} still has {size:,} parameters: it needs an override")
    torch.manual_seed(zlib.crc32(model_type.encode()))
    model = auto.from_config(make_config(model_type), dtype=torch.float32)
    for parameter in model.parameters():
        # transformers' own values are so small, or zero, that most layers would change nothing.
        noise = torch.randn_like(parameter) * 0.1
        parameter.data.copy_(noise if parameter.dim() > 1 else parameter.data + noise)
    model.save_pretrained(folder)
    return save_tokenizer(folder)


def load(base):
    """The unmodified class, in float32."""
    # Only eager attention has every feature, such as capped scores and sinks.
    model, report = AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"]:  # which would be random, and differ at each load
        raise ValueError(f"transformers does not load back {sorted(report['missing_keys'])[0]}")
    return model


def make_adapter(base, folder, experts=True, **lora):
    """Saves one on every linear but the head, and on experts' stacks. Gives PEFT's model."""
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    model = load(base)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    if experts:
        settings["target_parameters"] = expert_parameters(model) or None
    model = get_peft_model(model, LoraConfig(**settings | lora))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.08)
    model.save_pretrained(folder)
    return model.eval()


def expert_parameters(model):
    """The names, as `target_parameters` takes them, of weights that hold a matrix per expert."""
    return sorted(
        {
            ".".join(name.split(".")[-2:])
            for name, parameter in model.named_parameters()
            if parameter.dim() == 3 and ("expert" in name or "moe" in name)
        }
    )


def _settings(cls, default=None):
    """The arguments that make a config class tiny. What it derives from them is left to it."""
    default = default or cls()
    fields = {field.name: field.default for field in dataclasses.fields(cls)}
    settings = {name: value for name, value in _FIXED.items() if name in fields}
    for name, value in fields.items():
        if name in settings:
            continue
        if type(value) is int and name in _SIZES:
            settings[name] = min(value, _SIZES[name])
        elif type(value) is int and value >= VOCAB and name.endswith(("token_id", "token_index")):
            settings[name] = SPECIAL["<pad>"] + (name != "pad_token_id") * (1 + value % 13)
    if "num_key_value_heads" in settings and "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    settings |= _one_layer_of_each_kind(default, fields)
    for name in cls.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = _settings(type(part), part)
            if cls.sub_configs[name] is AutoConfig:
                settings[name]["model_type"] = part.model_type
    return settings | _OVERRIDES.get(cls.model_type, {})


def _one_layer_of_each_kind(default, fields):
    """Cuts the lists that have an entry for each layer down to the first layer of each kind."""
    depth = getattr(default, "num_hidden_layers", 0)
    lists = {
        name: value
        for name, value in vars(default).items()
        if name in fields and isinstance(value, list) and len(value) == depth
    }
    if not lists:
        return {}
    named = [values for values in lists.values() if len(set(map(str, values))) <= 4]
    kinds = [str([values[layer] for values in named]) for layer in range(depth)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:depth]
    settings = {name: [values[layer] for layer in kept] for name, values in lists.items()}
    return settings | {name: len(kept) for name in _DEPTHS.split() if name in fields}
