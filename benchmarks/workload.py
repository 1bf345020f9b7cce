"""The workload that every engine is given."""

import random
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS, RANK, ALPHA = 32, 16, 32
REQUESTS, CONCURRENCY = 64, 32
PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64
NAMES = [f"adapter{number}" for number in range(ADAPTERS)]


@dataclass(frozen=True)
class Call:
    model: str
    prompt: list[int]
    output_tokens: int = OUTPUT_TOKENS


def calls(models, count, seed, output_tokens=OUTPUT_TOKENS):
    """Each has a prompt of its own, so that no prefix cache helps."""
    draw = random.Random(seed)
    prompts = [draw.choices(range(100, 49000), k=PROMPT_TOKENS) for _ in range(count)]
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
