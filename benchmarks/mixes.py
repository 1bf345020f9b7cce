"""Other mixes of adapters, prompts and models. Each figure is a ratio from one run."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

import engines
import httpx
import load
import torch
import workload
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workload import ALL_SEVEN, CONCURRENCY, MODEL, NAMES, RANK, REQUESTS

ONE_BILLION = {  # Llama 3.2 1B's layers, with this model's vocabulary
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}


def write_adapters(folder, config, ranks, modules=ALL_SEVEN):
    for seed, (name, rank) in enumerate(ranks.items()):
        workload.write_adapter(folder / name, config, rank, modules, seed)
    return list(ranks)


def ranks(folder, config):
    """Prompts of one token, so that the time is that of decode steps."""
    even = write_adapters(folder, config, dict.fromkeys(NAMES, RANK))
    uneven = write_adapters(folder, config, {f"small{n}": 8 for n in range(31)} | {"large": 256})
    with engines.lorafleet(folder, names=even + uneven) as engine:
        rates = [
            [
                load.send(engine, workload.calls(names, CONCURRENCY, seed, 24, 1), CONCURRENCY)[0]
                for names in (even, uneven)
            ]
            for seed in range(7)
        ]
    ratio = statistics.median(a / b for a, b in rates)
    print(f"A step with 31 adapters of rank 8 and one of 256 takes {ratio:.2f} of 32 of rank 16's.")


def zipf(folder, config, count=1000):
    """On q and v alone, so that all of them fit in this machine's memory."""
    draw = random.Random(0)
    sizes = {f"zipf{number}": draw.choice((8, 16, 32, 64)) for number in range(count)}
    names, rates = write_adapters(folder, config, sizes, ("q", "v")), []
    models = draw.choices(names, [1 / place for place in range(1, count + 1)], k=2 * REQUESTS)
    budget = 2 * sum(path.stat().st_size for path in folder.glob("zipf*/*.safetensors"))
    for _ in ("all resident", "a tenth"):
        with engines.lorafleet(folder, "--adapter-memory-bytes", budget, names=names) as engine:
            stats = httpx.get(f"{engine.url}/admin/engine").json()
            rates.append(load.send(engine, workload.calls(models, len(models), 1), CONCURRENCY)[0])
            cold = (
                httpx.get(f"{engine.url}/admin/engine").json()["cold_starts"] - stats["cold_starts"]
            )
        print(
            f"{stats['adapters_in_memory']} of {count} in memory: "
            f"{rates[-1]:.0f} tokens a second, with {cold} cold starts."
        )
        budget = stats["adapter_bytes_used"] // 10
    print(f"A tenth of the memory gives {rates[1] / rates[0]:.0%} of the throughput.")


def long_prompts(folder, config):
    _against_the_base(folder, config, MODEL, requests=8, prompt_tokens=2048)


def one_billion(folder, config):
    config.update(ONE_BILLION)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "model")
    _against_the_base(folder, config, folder / "model", CONCURRENCY, workload.PROMPT_TOKENS)


def _against_the_base(folder, config, model, requests, prompt_tokens):
    names = write_adapters(folder, config, dict.fromkeys(NAMES[:requests], RANK))
    with engines.lorafleet(folder, names=names, model=model) as engine:
        base, mixed = (
            load.send(
                engine, workload.calls(models, requests, 1, prompt_tokens=prompt_tokens), requests
            )[0]
            for models in (["base"], names)
        )
    print(
        f"{requests} prompts of {prompt_tokens} at once: {base:.1f} tokens a second on the base, "
        f"and an adapter for each {mixed:.1f}, which is {mixed / base:.0%}."
    )


def main():
    parts = {part.__name__: part for part in (ranks, zipf, long_prompts, one_billion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), AutoConfig.from_pretrained(MODEL))


if __name__ == "__main__":
    main()
