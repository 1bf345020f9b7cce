"""Turns on the CPU's bfloat16 dot products, which round a product's inputs as a GPU does."""

import torch

from lorafleet_kernels import slow_paths
from lorafleet_kernels.cpu.backend import CpuKernels, has_bfloat16_dots
from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.selftest import KernelMismatch, compare

_MECHANISM = "bfloat16 dot products"


def use_bfloat16_dots(kernels: Kernels) -> None:
    """Has the kernels use them, if they can and pass their self-test. Else inputs stay in fp32."""
    if not isinstance(kernels, CpuKernels) or not has_bfloat16_dots():
        slow_paths.report(_MECHANISM, "They need the native kernels, and a CPU with AVX512-BF16.")
    elif not kernels.name.startswith("native-avx512"):  # whose panels they read
        slow_paths.report(_MECHANISM, f"They do not work with the kernels {kernels.name}.")
    else:
        try:
            kernels.use_bfloat16_dots(True)
            for tokens in (1, 2, 3, 5, 17):
                check_bfloat16_dots(kernels, tokens, 67, 50)
        except (ImportError, KernelMismatch) as error:
            kernels.use_bfloat16_dots(False)
            slow_paths.report(_MECHANISM, error)
        else:
            kernels.name += " (bfloat16 dots)"


def check_bfloat16_dots(kernels: Kernels, tokens: int, outputs: int, inputs: int) -> None:
    """Raises `KernelMismatch` unless a product is that of its inputs, rounded to bfloat16."""
    draws = torch.Generator().manual_seed(0)
    x, bias = torch.randn(tokens, inputs, generator=draws), torch.randn(outputs, generator=draws)
    weight = torch.randn(outputs, inputs, generator=draws).bfloat16()
    plain = x.bfloat16().float() @ weight.float().T + bias
    ours = kernels.linear(x, kernels.pack(weight, bias))
    compare("a bfloat16 product differs from the reference", ours, plain, torch.float32)
