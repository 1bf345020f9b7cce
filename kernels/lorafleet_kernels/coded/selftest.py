"""Checks a backend's product for each coding as a model loads, so that other models pay nothing."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorafleet_kernels import slow_paths
from lorafleet_kernels.coded.weight import Coded, Coding
from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.selftest import compare
from lorafleet_kernels.weights import PackedWeight

_OUTPUTS = 67  # more than one panel or tile, and not a whole number of them
_CPU_TOKENS, _GPU_TOKENS = (1, 2, 3, 4, 17), (3, 17, 130)  # each takes another path

_passed: WeakKeyDictionary[Kernels, dict[tuple[Coding, int], bool]] = WeakKeyDictionary()


def pack_checked(kernels: Kernels, weight: Coded, bias: Tensor | None) -> PackedWeight:
    """Packs a weight, or its dequantised values if the kernels fail on the first of its kind."""
    passed, kind = _passed.setdefault(kernels, {}), (weight.coding, weight.group_size)
    if kind not in passed:
        sample = weight.outputs(slice(_OUTPUTS))
        try:
            for tokens in _GPU_TOKENS if kernels.device.type == "cuda" else _CPU_TOKENS:
                check_product(kernels, sample, tokens)
        except Exception as error:  # compilers and drivers raise anything
            cause = f"Such weights are held dequantised. {type(error).__name__}: {error}"
            slow_paths.report(f"the {weight.coding.name} product", cause)
            passed[kind] = False
        else:
            passed[kind] = True
    return kernels.pack(weight if passed[kind] else weight.dense(), bias)


def check_product(kernels: Kernels, weight: Coded, tokens: int) -> None:
    """Raises `KernelMismatch` unless the kernels answer as the dequantised weight does."""
    draws, dense, dtype = torch.Generator().manual_seed(0), weight.dense(), kernels.activation_dtype
    x = torch.randn(tokens, weight.in_features, generator=draws).to(dtype)
    plain = x.float() @ dense.T
    bias = (torch.randn(len(dense), generator=draws) * plain.abs().mean()).to(dtype)
    packed, rows = kernels.pack(weight, bias), slice(len(dense) // 2, None)
    ours = kernels.linear(x.to(kernels.device), packed).cpu()
    compare("the product differs from the reference", ours, plain + bias, dtype)
    unpacked = kernels.unpack(packed, rows).cpu()
    compare("unpacked rows differ from the reference", unpacked, dense[rows], torch.float32)
