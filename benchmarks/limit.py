"""The most output tokens a second that this machine's arithmetic and memory allow."""

import time

import torch
import workload

from lorafleet_kernels.cpu.backend import CpuKernels, variants


def best_seconds(work, seconds=2.0):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def gemm_rates(size=2048):
    """FLOP/s of a large product. Ours takes part, so that the limit is never below it."""
    a, b = torch.randn(size, size), torch.randn(size, size)
    half_a, half_b = a.bfloat16(), b.bfloat16()
    kernels = CpuKernels(variants()[0], torch.float32, torch.get_num_threads())
    packed = kernels.pack(b)
    products = {
        "torch fp32": lambda: a @ b,
        "torch bf16": lambda: half_a @ half_b.T,
        "lorafleet fp32": lambda: kernels.linear(a, packed),
    }
    return {name: 2 * size**3 / best_seconds(work) for name, work in products.items()}


def read_bandwidth():
    data = torch.ones(1 << 28)
    return data.nbytes / best_seconds(data.sum)


def tokens_per_second(model, flops, bandwidth, adapters, concurrency):
    """Only matrix products count. A decode step also has to read its weights, at 2 bytes each."""
    sizes = {key: parameter.numel() for key, parameter in model.named_parameters()}
    layers = sum(size for key, size in sizes.items() if "base_layer" in key)
    head = model.config.vocab_size * model.config.hidden_size
    adapter = sum(size for key, size in sizes.items() if f".{workload.NAMES[0]}." in key)
    per_token = layers + (adapter if adapters else 0)
    prefill = 2 * concurrency * (workload.PROMPT_TOKENS * per_token + head) / flops
    step = max(
        2 * concurrency * (per_token + head) / flops,
        2 * (layers + head + adapters * adapter) / bandwidth,
    )
    return concurrency * workload.OUTPUT_TOKENS / (prefill + (workload.OUTPUT_TOKENS - 1) * step)
