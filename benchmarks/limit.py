"""The most output tokens a second that this machine's arithmetic and memory allow.

There is one limit for 16-bit weights and floating-point products, and one for a base in int8.
Neither bounds speculation.
"""

import functools
import math
import time
from typing import NamedTuple

import torch
import workload

from lorafleet_kernels.choose import use_integer_products
from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_kernels.weights import Int8
from lorafleet_server.engine.settings import usable_cores

_SIZE, _READ_BYTES = 2048, 1 << 29


class Speed(NamedTuple):
    flops: float
    integer_ops: float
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
        briefly = functools.partial(best_seconds, seconds=0.3)
        self._product = min(products, key=briefly)
        small_a, small_b = a.to(torch.int8), b.to(torch.int8)
        products = [lambda: torch._int_mm(small_a, small_b.T)]
        use_integer_products(kernels)
        if kernels.integer_products:
            quantised = kernels.pack(Int8.of(b))
            products.append(lambda: kernels.linear(a, quantised))
        self._integer_product = min(products, key=briefly)
        data = torch.ones(_READ_BYTES // 4)
        weights = kernels.keep(kernels.pack(torch.ones(_READ_BYTES // 2 // _SIZE, _SIZE)))  # bf16
        self._read = min([data.sum, lambda: kernels.linear(a[:1], weights)], key=briefly)

    def measure(self):
        products = (self._product, self._integer_product)
        rates = (2 * _SIZE**3 / best_seconds(product, 0.3) for product in products)
        return Speed(*rates, _READ_BYTES / best_seconds(self._read, 0.15))


def tokens_per_second(
    speed, config, adapters, concurrency, prompt_tokens, attention=False, integers=False
):
    """Only matrix products count. A decode step also reads its weights.

    A weight is 2 bytes. With `integers`, the base's are 1, and are multiplied as integers.
    """
    base_rate, base_bytes = (speed.integer_ops, 1) if integers else (speed.flops, 2)

    def seconds(shapes):
        """Of one token's products with these matrices and its adapter's."""
        low_rank = workload.RANK * sum(map(sum, shapes)) if adapters else 0
        return 2 * (sum(map(math.prod, shapes)) / base_rate + low_rank / speed.flops)

    shapes = [shape for part in workload.shapes(config).values() for shape in part.values()]
    layers, head = config.num_hidden_layers, config.vocab_size * config.hidden_size
    queries = layers * config.num_attention_heads * config.head_dim
    context = 4 * queries * prompt_tokens / speed.flops if attention else 0
    token, logits = layers * seconds(shapes), 2 * head / base_rate
    spared = seconds(shapes[3:])  # of the last layer, a prompt's other tokens need only q, k and v
    prefill = concurrency * (prompt_tokens * (token - spared + context / 2) + spared + logits)
    read = base_bytes * (layers * sum(map(math.prod, shapes)) + head)
    read += 2 * adapters * layers * workload.RANK * sum(map(sum, shapes))
    step = max(concurrency * (token + context + logits), read / speed.bandwidth)
    outputs = workload.OUTPUT_TOKENS
    return concurrency * outputs / (prefill + (outputs - 1) * step)
