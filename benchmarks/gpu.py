"""Checks the GPU path against the reference, then measures an 8B Llama shape with random weights.

    python benchmarks/gpu.py [--tiny]

It runs from a checkout, offline, with torch, Triton, transformers and PEFT alone. A failed check
gives exit status 1; a missed target is only reported.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / folder) for folder in ("kernels", "adapters", "server")]
os.environ["HF_HUB_OFFLINE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads on import

import gpu_checks  # noqa: E402
from gpu_rig import Rig, prompts  # noqa: E402

# Vocabulary, hidden size, MLP, layers, heads and KV heads.
LLAMA_8B, TINY = (128256, 4096, 14336, 32, 32, 8), (300, 32, 48, 1, 2, 1)


def copy_bandwidth(device):
    """Bytes read and written per second by a large copy."""
    source = torch.ones(1 << (29 if device.type == "cuda" else 20), device=device)
    target, times = torch.empty_like(source), []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(5):
            target.copy_(source)
        target[0].item()
        times.append((time.perf_counter() - start) / 5)
    return 2 * source.nbytes / min(times)


def measure(device, tiny, folder):
    """PEFT gets shorter answers, to fit the time, and is compared with ours of that length.

    Returns whether the engine that was measured passes the checks too.
    """
    batch, prompt, answer, short = (3, 5, 6, 2) if tiny else (32, 128, 128, 32)
    bandwidth = copy_bandwidth(device)
    dtype = gpu_checks.dtypes(device)[-1]
    rig = Rig(TINY if tiny else LLAMA_8B, [16] * batch, device, dtype, folder)
    rig.start(max_num_seqs=batch, max_model_len=4096)
    config, vocabulary = rig.config, rig.config.vocab_size
    seeds = iter(range(1000))  # new prompts each time, so that the prefix cache gives nothing

    def run(adapters, tokens):
        runs = [
            rig.generate(prompts(next(seeds), [prompt] * batch, vocabulary), adapters, tokens)
            for _ in range(4)
        ]
        return sorted(runs[1:], key=lambda one: one.seconds)[1]  # the first loads the adapters

    with gpu_checks.compilations() as compiled:
        base, mixed = run([None] * batch, answer), run(rig.names, answer)
        ours = run(rig.names, short)
    rig.peft_seconds(prompts(0, [prompt] * batch, vocabulary), 2)
    peft = rig.peft_seconds(prompts(1, [prompt] * batch, vocabulary), short)

    token_bytes = 2 * config.layers * config.kv_heads * config.head_dim * dtype.itemsize
    read = rig.engine.model.nbytes - vocabulary * config.hidden_size * dtype.itemsize
    read += batch * (prompt + answer // 2) * token_bytes
    step, mixed_step = (statistics.median(one.steps) for one in (base, mixed))
    adapter_bytes = rig.engine.adapters.used_bytes
    print(f"\n{batch} requests at once, {prompt} tokens in, rank 16 on every linear, {dtype}")
    for name, seconds, tokens in (
        ("Base only", base.seconds, answer),
        (f"{batch} adapters", mixed.seconds, answer),
        (f"{batch} adapters", ours.seconds, short),
        ("PEFT's mixed batch", peft, short),
    ):
        print(f"{name}, {tokens} out: {batch * tokens / seconds:,.1f} tokens/s")
    print(f"A base step reads {read / 1e9:.3g} GB in {step * 1e3:.2f} ms")
    print(f"Adapters add {adapter_bytes / 1e9:.3g} GB, and make it {mixed_step * 1e3:.2f} ms")
    print(f"A copy moves {bandwidth / 1e9:,.0f} GB/s")
    print("\n| Figure | Measured | Target on an H100 | |\n| --- | --- | --- | --- |")
    for name, value, target in (
        ("Distinct adapters, against base only", base.seconds / mixed.seconds, 0.9),
        ("A decode step, against a copy's bandwidth", read / step / bandwidth, 0.7),
        ("Distinct adapters, against PEFT", peft / ours.seconds, 10),
    ):
        verdict = "not judged" if tiny else "met" if value >= target else "MISSED"
        print(f"| {name} | {value:.2f} | {target} | {verdict} |")
    print()

    def measured_engine(*_):
        gpu_checks.took_the_tuned_path(rig, compiled)
        adapters, asked = [None, *rig.names[1:]], prompts(next(seeds), [prompt] * batch, vocabulary)
        answers = rig.generate(asked, adapters, 8, logprobs=0).tokens
        some = slice(None, None, max(1, batch // 3))
        gpu_checks.answered_as_peft(rig, adapters[some], asked[some], answers[some])

    return gpu_checks.passes(measured_engine, device, dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a toy shape, which needs no GPU")
    tiny = parser.parse_args().tiny
    if not tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU. --tiny tries this program without one.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sys.stdout.reconfigure(line_buffering=True)
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("lorafleet_server").setLevel(logging.INFO)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, Triton {gpu_checks.triton.__version__}")
    start = time.perf_counter()
    passed = gpu_checks.run(device)
    with tempfile.TemporaryDirectory() as folder:
        passed &= measure(device, tiny, Path(folder))
    if not passed:
        print("\nA CHECK FAILED, so these figures do not count.")
    print(f"\nDone in {time.perf_counter() - start:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
