"""The workload that every engine is given."""

import itertools
import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS, RANK, ALPHA = 32, 16, 32
CONCURRENCY = 32
PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64
ALL_SEVEN = ("q", "k", "v", "o", "gate", "up", "down")
NAMES = [f"adapter{number}" for number in range(ADAPTERS)]


@dataclass(frozen=True)
class Call:
    model: str
    prompt: list[int]
    output_tokens: int = OUTPUT_TOKENS


def config():
    return AutoConfig.from_pretrained(MODEL)


def calls(models, count, seed, output_tokens=OUTPUT_TOKENS, prompt_tokens=PROMPT_TOKENS):
    """Each has a prompt of its own, so that no prefix cache helps."""
    draw = random.Random(seed)
    prompts = [draw.choices(range(100, 49000), k=prompt_tokens) for _ in range(count)]
    return [Call(models[i % len(models)], p, output_tokens) for i, p in enumerate(prompts)]


def cached(path, make):
    """Returns `path`, once `make` has written it. What is cut short is not taken for whole."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    return path


def add_cache_option(parser):
    parser.add_argument(
        "--cache",
        type=lambda text: Path(text).absolute(),
        default="build/benchmarks",
        metavar="FOLDER",
        help="keeps the models and adapters that are made, for the next run",
    )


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
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": ALPHA, "target_modules": targets}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")


def write_adapters(folder, config, ranks, modules=ALL_SEVEN):
    for seed, (name, rank) in enumerate(ranks.items()):
        write_adapter(folder / name, config, rank, modules, seed)
    return list(ranks)


def cached_adapters(cache):
    """The folder of the workload's 32 adapters."""
    ranks = dict.fromkeys(NAMES, RANK)
    return cached(cache / "small", lambda folder: write_adapters(folder, config(), ranks))
