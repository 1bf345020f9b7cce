"""Tiny bases of the native families that transformers' classes describe, and adapters for them."""

import copy
import functools
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from lorafleet_adapters.modules import HEAD, canonical
from lorafleet_server.models.loading.locate import locate
from support import models

IMAGE = 7  # the token that stands for one, in a multimodal base
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
_WINDOWS = {"sliding_window": 11, "layer_types": [SLIDING, FULL]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": 8}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "attention_bias": True}
_GRANITE |= {"residual_multiplier": 0.7, "logits_scaling": 1.5, "tie_word_embeddings": True}
_GEMMA4 = _WINDOWS | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"tie_word_embeddings": True}
_K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EDGE = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
_EDGE |= {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": models.VOCAB}
_LOCAL = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 20}
_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_SHARED = _MOE | {"shared_expert_intermediate_size": 28}
_DELTA = {"layer_types": [LINEAR, FULL], "head_dim": 16, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN3_5 = _DELTA | {
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "head_dim": 8, "patch_size": 4}
_GEMMA_TOWER = _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 72, "num_position_embeddings": 16}

# The text's model type and settings, with all that sets it apart turned on. Then any multimodal
# class that wraps it, and the settings of its tower.
BASES = {
    "granite": ("granite", _GRANITE | {"mlp_bias": True}),
    "ministral3": (
        "ministral3",
        {"head_dim": 12, "max_position_embeddings": 64}
        | {"rope_parameters": _YARN | {"factor": 8.0, "llama_4_scaling_beta": 0.3}},
        "mistral3",
        _TOWER | {"model_type": "pixtral", "image_size": 16},
    ),
    "olmo3": (
        "olmo3",
        _WINDOWS | {"rope_parameters": {FULL: _YARN, SLIDING: {"rope_type": "default"}}},
    ),
    "smollm3": (
        "smollm3",
        {"num_hidden_layers": 3, "no_rope_layer_interval": 2}
        | {"use_sliding_window": True, "sliding_window": 11},
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        _GEMMA4 | _K_IS_V,
        "gemma4_unified",
        {"patch_size": 4, "mm_embed_dim": 16, "mm_posemb_size": 16, "output_proj_dims": 16},
    ),
    "gemma4-edge": (
        "gemma4_text",
        _GEMMA4 | _EDGE | {"use_double_wide_mlp": True, "intermediate_size": 50},
        "gemma4",
        _GEMMA_TOWER,
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | _K_IS_V
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20},
    ),
    "qwen3-moe": ("qwen3_moe", _MOE | {"head_dim": 20, "mlp_only_layers": [0]}),
    "qwen3-vl-moe": (
        "qwen3_vl_moe_text",
        _MOE | {"head_dim": 12, "rope_parameters": _MROPE | {"mrope_section": [2, 2, 2]}},
        "qwen3_vl_moe",
        _QWEN_TOWER | {"deepstack_visual_indexes": []},
    ),
    "mixtral": ("mixtral", _LOCAL | {"sliding_window": 11}),
    "glm4-moe": (
        "glm4_moe",
        {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
        | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.8}
        | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    ),
    "granite-moe": ("granitemoe", _GRANITE | _LOCAL),
    "gpt-oss": (
        "gpt_oss",
        _LOCAL
        | _WINDOWS
        | {"head_dim": 12, "swiglu_limit": 1.5, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "qwen3.5": ("qwen3_5_text", _QWEN3_5, "qwen3_5", _QWEN_TOWER),
    "qwen3.5-moe": ("qwen3_5_moe_text", _QWEN3_5 | _SHARED, "qwen3_5_moe", _QWEN_TOWER),
    "qwen3-next": ("qwen3_next", _DELTA | _SHARED),
}


@dataclass
class Base:
    """A saved base, and its class in transformers in float32."""

    folder: Path
    model: torch.nn.Module

    @functools.cached_property
    def files(self):
        return locate(str(self.folder))

    @property
    def has_experts(self):
        return any("experts" in name for name in self.files.spec.parameters)

    def paths(self, names):
        """Where the class has the modules or tensors with those canonical names."""
        held = [path for path, _ in self.model.named_modules()] + list(self.model.state_dict())
        return [path for path in held if canonical(path) in names]

    def adapter(self, name, **lora):
        """Saves an adapter beside the base. Returns its folder and PEFT's model."""
        torch.manual_seed(zlib.crc32(name.encode()))
        config = LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"} | lora)
        model = get_peft_model(copy.deepcopy(self.model), config)
        for key, tensor in model.state_dict().items():
            if "lora_" in key or "modules_to_save" in key:
                start = 0 if re.search(r"lora_(embedding_)?[AB]", key) else tensor
                tensor.copy_((start + torch.randn_like(tensor) * 0.08).bfloat16())
        folder = self.folder.parent / name
        folder.mkdir()
        (folder / "README.md").write_text("---\ntags: []\n---\n")  # PEFT's card is slow to render
        model.save_pretrained(folder, save_embedding_layers=False)
        return folder, model.eval()

    def lora_on_every_matrix(self):
        """On each linear but the head, each router and stack of experts, and any second table."""
        spec = self.files.spec
        others = {name for name, shape in spec.other_weights.items() if len(shape) == 2}
        tables = {name for name in others if name.endswith("per_layer")}
        routers = [f"{path}.weight" for path in self.paths(others) if "embed" not in path]
        stacks = {name for name in spec.parameters if name.endswith("_proj")}
        return self.adapter(
            "lora",
            target_modules=self.paths(spec.linears.keys() - {HEAD} | tables),
            target_parameters=routers + self.paths(stacks) or None,
        )

    def copy_of_everything(self):
        """With a saved copy of every block and every other module, and LoRA on the head."""
        spec = self.files.spec
        names = [name.rpartition(".")[0] for name in spec.parameters]
        names += spec.linears.keys() - {HEAD} | spec.other_weights.keys()
        outermost = {re.match(r"layers\.\d+|[^.]*", name)[0] for name in names}
        return self.adapter("copies", target_modules=[HEAD], modules_to_save=self.paths(outermost))


def make_base(folder, name, **overrides):
    """The base of that name in `BASES`, saved under `folder`."""
    kind, settings, *wrapper = copy.deepcopy(BASES[name])
    config, auto = models.make_config(kind, **settings | overrides), AutoModelForCausalLM
    if wrapper:
        parts = {"text_config": config.to_dict(), "vision_config": wrapper[1]}
        parts |= {"image_token_id": IMAGE, "tie_word_embeddings": config.tie_word_embeddings}
        config, auto = AutoConfig.for_model(wrapper[0], **parts), AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
    saved = model.state_dict(keep_vars=True).values()
    models.randomise([tensor for tensor in dict.fromkeys(saved) if tensor.dim()], 0.12)
    model.save_pretrained(folder / "base")
    return Base(models.save_tokenizer(folder / "base"), model.eval())
