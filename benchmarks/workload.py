"""The workload that every engine is given."""

import itertools
import random
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS, RANK, ALPHA = 32, 16, 32
REQUESTS, CONCURRENCY = 64, 32
PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64
ALL_SEVEN = ("q", "k", "v", "o", "gate", "up", "down")
NAMES = [f"adapter{number}" for number in range(ADAPTERS)]


@dataclass(frozen=True)
class Call:
    model: str
    prompt: list[int]
    output_tokens: int = OUTPUT_TOKENS


def calls(models, count, seed, output_tokens=OUTPUT_TOKENS, prompt_tokens=PROMPT_TOKENS):
    """Each has a prompt of its own, so that no prefix cache helps."""
    draw = random.Random(seed)
    prompts = [draw.choices(range(100, 49000), k=prompt_tokens) for _ in range(count)]
    return [Call(models[i % len(models)], p, output_tokens) for i, p in enumerate(prompts)]


def make_adapters(folder):
    """Saves each adapter in folder/NAME, and returns a PEFT model that holds them all."""
    torch.manual_seed(0)
    config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, config, adapter_name=NAMES[0])
    for name in NAMES[1:]:
        model.add_adapter(name, model.peft_config[NAMES[0]])
    for key, parameter in model.named_parameters():
        if "lora_" in key:  # values that bf16 holds, so that every engine has the same adapter
            parameter.data.copy_((torch.randn_like(parameter) * 0.02).bfloat16())
    model.save_pretrained(folder)
    return model.eval()


def shapes(config):
    """A layer's (outputs, inputs), by part and module."""
    queries, keys = (
        n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    hidden, inner = config.hidden_size, config.intermediate_size
    return {
        "self_attn": {
            "q": (queries, hidden),
            "k": (keys, hidden),
            "v": (keys, hidden),
            "o": (hidden, queries),
        },
        "mlp": {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)},
    }


def write_adapter(folder, config, rank, modules, seed):
    """Random matrices in PEFT's format, with no need to build the model."""
    draws, tensors, parts = torch.Generator().manual_seed(seed), {}, shapes(config)
    for layer, part in itertools.product(range(config.num_hidden_layers), parts):
        for name in (name for name in parts[part] if name in modules):
            outputs, inputs = parts[part][name]
            key = f"base_model.model.model.layers.{layer}.{part}.{name}_proj.lora_"
            for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                tensors[f"{key}{side}.weight"] = (
                    torch.randn(shape, generator=draws) * 0.02
                ).bfloat16()
    targets = [f"{name}_proj" for name in modules]
    LoraConfig(r=rank, lora_alpha=ALPHA, target_modules=targets).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")


def write_adapters(folder, config, ranks, modules=ALL_SEVEN):
    for seed, (name, rank) in enumerate(ranks.items()):
        write_adapter(folder / name, config, rank, modules, seed)
    return list(ranks)
