"""Writes a Granite MoE adapter as GGUF, since llama.cpp cannot convert PEFT's stacked experts.

Run it in a checkout of llama.cpp, whose `gguf` package it uses.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from safetensors.torch import load_file


def converted(tensors, config):
    """Yields each weight's name in GGUF, with its A and B."""
    experts, heads = config["num_local_experts"], config["num_attention_heads"]
    half_head = config["hidden_size"] // heads // 2
    for key in (key for key in tensors if "lora_A" in key):
        a, b = tensors[key], tensors[key.replace("lora_A", "lora_B")]
        layer, module = re.search(r"layers\.(\d+)\..*\.(\w+)\.lora_A", key).groups()
        if module.endswith("_proj"):
            if module in ("q_proj", "k_proj"):  # llama.cpp rotates neighbouring pairs
                b = b.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
            yield f"blk.{layer}.attn_{'output' if module == 'o_proj' else module[0]}", a, b
            continue
        a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
        names = ("gate", "up") if module == "base_layer" else ("down",)
        for name, rows in zip(names, b.chunk(len(names), 1), strict=True):
            yield f"blk.{layer}.ffn_{name}_exps", a, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--base", type=Path, required=True)
    parser.add_argument("--outfile", type=Path, required=True)
    parser.add_argument("--outtype", choices=["f16"])
    options = parser.parse_args()
    sys.path.insert(0, "gguf-py")
    import gguf

    config = json.loads((options.base / "config.json").read_text())
    settings = json.loads((options.adapter / "adapter_config.json").read_text())
    writer = gguf.GGUFWriter(options.outfile, "granitemoe")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, settings["lora_alpha"])
    for name, a, b in converted(load_file(options.adapter / "adapter_model.safetensors"), config):
        writer.add_tensor(f"{name}.weight.lora_a", a.half().contiguous().numpy())
        writer.add_tensor(f"{name}.weight.lora_b", b.half().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
