"""The most output tokens a second that this machine's arithmetic and memory allow."""

import math
import time
from typing import NamedTuple

import torch
import workload

from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_server.engine.settings import usable_cores

_SIZE, _READ_BYTES = 2048, 1 << 30


class Speed(NamedTuple):
    flops: float
    bandwidth: float  # bytes read in a second


def best_seconds(work, seconds=2.0):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


class Machine:
    """A shared machine's speed drifts, so it is measured again beside each run."""

    def __init__(self):
        torch.set_num_threads(usable_cores())
        a, b = torch.randn(_SIZE, _SIZE), torch.randn(_SIZE, _SIZE)
        half_a, half_b = a.bfloat16(), b.bfloat16()
        kernels = CpuKernels(variants()[0], torch.float32, usable_cores())
        packed = kernels.pack(b)
        products = [  # ours takes part, so that the limit is never below it
            lambda: a @ b,
            lambda: half_a @ half_b.T,
            lambda: kernels.linear(a, packed),
        ]
        self._product = min(products, key=best_seconds)
        data = torch.ones(_READ_BYTES // 4)
        weights = kernels.keep(kernels.pack(torch.ones(_READ_BYTES // 2 // _SIZE, _SIZE)))  # bf16
        self._read = min([data.sum, lambda: kernels.linear(a[:1], weights)], key=best_seconds)
        self.speeds = []  # all that have been measured

    def measure(self):
        flops = 2 * _SIZE**3 / best_seconds(self._product, 0.7)
        self.speeds.append(Speed(flops, _READ_BYTES / best_seconds(self._read, 0.3)))
        return self.speeds[-1]


def tokens_per_second(speed, config, adapters, concurrency, prompt_tokens, attention=False):
    """Only matrix products count. A decode step also reads its weights, at 2 bytes each."""
    shapes = [shape for part in workload.shapes(config).values() for shape in part.values()]
    layers = config.num_hidden_layers * sum(map(math.prod, shapes))
    adapter = config.num_hidden_layers * workload.RANK * sum(map(sum, shapes))
    head = config.vocab_size * config.hidden_size
    per_token = layers + (adapter if adapters else 0)
    queries = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    context = 2 * queries * prompt_tokens if attention else 0
    # Of the last layer, a prompt's other tokens need only q, k and v.
    rest = shapes[3:]
    spared = sum(map(math.prod, rest)) + (workload.RANK * sum(map(sum, rest)) if adapters else 0)
    prompt = prompt_tokens * (per_token - spared + context / 2) + spared + head
    prefill = 2 * concurrency * prompt / speed.flops
    step = max(
        2 * concurrency * (per_token + context + head) / speed.flops,
        2 * (layers + head + adapters * adapter) / speed.bandwidth,
    )
    outputs = workload.OUTPUT_TOKENS
    return concurrency * outputs / (prefill + (outputs - 1) * step)
