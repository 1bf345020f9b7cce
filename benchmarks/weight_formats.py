"""The time of a CPU product in each weight format, over bfloat16's in the same round.

It runs on one thread and counts that thread's time, so that a busy machine moves it less.
"""

import statistics
import time
from dataclasses import replace

import torch

from lorafleet_kernels.coded.weight import Coded, Coding
from lorafleet_kernels.cpu.backend import CpuKernels, variants
from lorafleet_kernels.weights import FourBit

OUTPUTS, INPUTS = 28672, 4096  # Llama 3 8B's gate and up projections, which no cache holds
TOKENS, ROUNDS = (1, 2, 4, 8, 32), 5


def weights():
    """Each format's name and a random weight in it, made as it is asked for."""

    def some_bytes(low, high, columns):
        return torch.randint(low, high, (OUTPUTS, columns), dtype=torch.uint8)

    def coded(coding, group):
        codes = some_bytes(0, 127, INPUTS // coding.per_byte)
        return Coded(coding, codes, torch.rand(OUTPUTS, INPUTS // group), group, INPUTS)

    yield "bfloat16", torch.ones(OUTPUTS, INPUTS, dtype=torch.bfloat16)
    words, scales = some_bytes(0, 256, INPUTS // 2).view(torch.int32).T, torch.rand(32, OUTPUTS)
    yield "4-bit integers", FourBit(words, scales, torch.full_like(scales, 8).byte(), 128, INPUTS)
    yield "8-bit integers", replace(coded(Coding.INT8, 128), zeros=some_bytes(0, 256, 32))
    yield "FP8", coded(Coding.FP8, 128)
    yield "MXFP4", replace(coded(Coding.MXFP4, 32), scales=some_bytes(118, 128, INPUTS // 32))
    nvfp4 = replace(coded(Coding.NVFP4, 16), scales=some_bytes(1, 127, INPUTS // 16))
    yield "NVFP4", replace(nvfp4, output_scales=torch.rand(OUTPUTS, 1))
    yield "NF4, rounded to bfloat16", coded(Coding.TABLE_TO_BFLOAT16, 64)


def main():
    kernels = CpuKernels(variants()[0], torch.bfloat16, threads=1)
    layers = {name: kernels.keep(kernels.pack(weight)) for name, weight in weights()}

    def seconds(x, layer):
        start = time.thread_time()
        kernels.linear(x, layer)
        return time.thread_time() - start

    rounds = {}
    for tokens in TOKENS:
        x = torch.randn(tokens, INPUTS)
        rounds[tokens] = [{n: seconds(x, one) for n, one in layers.items()} for _ in range(ROUNDS)]
    print(f"{kernels.name}. Time over bfloat16's, by the number of tokens:\n")
    print("| Format | Bits |", " | ".join(map(str, TOKENS)), "|")
    print("| --- " * (2 + len(TOKENS)) + "|")
    for name, layer in layers.items():
        ratios = (statistics.median(r[name] / r["bfloat16"] for r in rounds[n]) for n in TOKENS)
        figures = (layer.weight.nbytes * 8 / OUTPUTS / INPUTS, *ratios)
        print(f"| {name} |", " | ".join(f"{figure:.2f}" for figure in figures), "|")


if __name__ == "__main__":
    main()
