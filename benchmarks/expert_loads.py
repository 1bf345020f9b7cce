"""The time to validate and to load an adapter with a pair for each expert, at two sizes.

The larger has as many tensors as one for GLM-4.7-Flash. Its matrices are narrower, so that the
cost of each tensor shows and the base is small.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workload import MODEL

from lorafleet_adapters import artifact
from lorafleet_adapters.validation.validate import validate
from lorafleet_server.description import describe
from lorafleet_server.engine.core import load
from lorafleet_server.engine.settings import EngineSettings
from lorafleet_server.lora import binding
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

LAYERS, EXPERTS, HIDDEN, WIDTH = 48, 64, 256, 64
SHAPES = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}


def write_base(folder):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=len(tokenizer),
        hidden_size=HIDDEN,
        moe_intermediate_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_experts=EXPERTS,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    zeros = {key: torch.zeros(t.shape, dtype=torch.bfloat16) for key, t in model.named_parameters()}
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file(zeros, folder / "model.safetensors", {"format": "pt"})


def write_adapter(folder, layers, rank):
    """The config names every module, and gives each a pattern: the most that it could ask."""
    tensors, paths = {}, []
    for layer in range(layers):
        for expert in range(EXPERTS):
            for name, (outputs, inputs) in SHAPES.items():
                paths.append(f"model.layers.{layer}.mlp.experts.{expert}.{name}")
                for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    key = f"base_model.model.{paths[-1]}.lora_{side}.weight"
                    tensors[key] = torch.rand(shape).bfloat16()
    config = {"peft_type": "LORA", "target_modules": paths}
    config |= dict.fromkeys(["rank_pattern", "alpha_pattern"], dict.fromkeys(paths, rank))
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return len(tensors)


def seconds_to_load(path, model):
    start = time.process_time()
    layout, offsets, end = binding.measure(path, model), {}, 0
    for key, size in layout.sizes.items():
        offsets[key], end = end, end + size + -size % 64
    binding.fill(torch.empty(end, dtype=model.kernels.dtype), offsets, path, layout, model)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32])
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as scratch:
        write_base(folder := Path(scratch))
        base = locate(scratch)
        described = describe(scratch, base, Tokenizer(folder, None))
        model = load(base, EngineSettings(dtype="bfloat16"))
        print("| Tensors | Rank | MB | Validation, CPU s | Load, CPU s |\n" + "| --- " * 5 + "|")
        for layers, rank in ((layers, rank) for rank in ranks for layers in (LAYERS // 4, LAYERS)):
            count = write_adapter(adapter := folder / f"{layers}-{rank}", layers, rank)
            start = time.process_time()
            artifact.write(validate(adapter, described)[0], path := adapter / "artifact")
            validation, size = time.process_time() - start, path.stat().st_size / 1e6
            loading = seconds_to_load(path, model)
            print(f"| {count:,} | {rank} | {size:.0f} | {validation:.2f} | {loading:.2f} |")


if __name__ == "__main__":
    main()
