"""Compiles each Triton kernel for some GPUs, and prints the shared memory that each needs.

It is a program of its own because Triton either interprets or compiles, for a whole process.
"""

import itertools
import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource

from lorafleet_kernels.triton import attention, four_bit, lora, pointwise, sampling
from lorafleet_kernels.triton.tables import PROMPT_CHUNK

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
FIXED = {
    **dict.fromkeys(("low", "scales", "floats", "sums", "weights_of", "gain", "angles"), "*fp32"),
    "sinks": "*fp32",
    **dict.fromkeys(("scale", "cap", "eps", "factor"), "fp32"),
    **dict.fromkeys(("words", "chunks", "splits", "tables", "slots"), "*i32"),
    "zeros": "*u8",
    **dict.fromkeys(("logits", "settings"), "*fp32"),
    **dict.fromkeys(("places", "picked"), "*i64"),
}
TENSORS = ("x", "y", "arena", "out", "q", "keys", "values", "delta", "gate_up", "qkv", "dense")


def build(kernel, dtype, tile, capability, aligned):
    options = {name: value for name, value in tile.items() if name.startswith("num_")}
    constants = {name: value for name, value in tile.items() if name not in options}
    types = (
        FIXED | dict.fromkeys(TENSORS, f"*{TYPES[dtype]}") | dict.fromkeys(constants, "constexpr")
    )
    signature = {name: types.get(name, "i32") for name in kernel.arg_names}
    # At a launch Triton notes the multiples of 16, and may then pipeline loads in shared memory.
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind[0] == "*" or (aligned and kind == "i32" and name not in kernel.do_not_specialize)
    }
    source = ASTSource(kernel, signature, constants, hints)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert compiled.asm["cubin"] and "atomic" not in compiled.asm["ttir"]
    return compiled


def share_ptx_within_a_generation():
    """sm_89 adds only fp8 to sm_80, so a kernel that Triton lays out alike is lowered only once.

    The image is still assembled for each GPU.
    """
    to_llvm, to_ptx, known = CUDABackend.make_llir, CUDABackend.make_ptx, {}

    def make_llir(backend, module, metadata, options, capability):
        key = 80 if capability == 89 else capability, re.sub(r'"cuda:\d+"', "", str(module))
        if key not in known:
            found = {}
            llvm = to_llvm(backend, module, found, options, capability)
            known[key] = llvm, found
            known[llvm] = to_ptx(backend, llvm, found, options, capability)
        llvm, found = known[key]
        metadata.update(found)
        return llvm

    def make_ptx(backend, llvm, metadata, options, capability):
        return known[llvm].replace(".target sm_80", f".target sm_{capability}")

    CUDABackend.make_llir, CUDABackend.make_ptx = make_llir, make_ptx


def single_attention(head_dim, dtype, tensor_cores):
    return attention.single_attention, attention.tile(True, head_dim, dtype, tensor_cores)


def prompt_attention(head_dim, dtype, tensor_cores):
    tile = attention.tile(False, head_dim, dtype, tensor_cores)
    return attention.prompt_attention, tile | {"UNMASKED": tensor_cores}


def decode_builds(dtype, tensor_cores):
    yield from zip((lora.shrink, lora.expand), lora.tiles(16, 4096, dtype), strict=True)
    yield single_attention(128, dtype, tensor_cores)
    yield four_bit.four_bit_product, four_bit.tile(1, 16, dtype, tensor_cores)


def prefill_builds(dtype, tensor_cores):
    yield from zip((lora.shrink, lora.expand), lora.tiles(PROMPT_CHUNK, 4096, dtype), strict=True)
    yield prompt_attention(256, dtype, tensor_cores)
    yield four_bit.four_bit_product, four_bit.tile(99, 128, dtype, tensor_cores)


def other_sizes(dtype, tensor_cores):
    yield single_attention(64, dtype, tensor_cores)
    kernel, tile = single_attention(256, dtype, tensor_cores)
    yield kernel, tile | {"kv_heads": 1}  # at a launch, Triton makes a constant of a size that is 1
    yield prompt_attention(128, dtype, tensor_cores)
    yield four_bit.four_bit_product, four_bit.tile(1, 128, dtype, tensor_cores)


def builds_without_products():
    yield attention.merge, attention.merge_tile(128)
    yield four_bit.widen, four_bit.widen_tile(128)
    yield sampling.pick_tokens, sampling.TILE
    yield four_bit.add_splits, four_bit.SUM_TILE
    for flag in (False, True):
        norm = pointwise.tile(4096) | {"heads": 1} if flag else pointwise.tile(128)
        yield pointwise.rms_norm, norm | {"ADD": flag}
        yield pointwise.gated, pointwise.tile(1024) | {"GELU": flag}
        yield pointwise.rotary, pointwise.tile(128) | {"INTERLEAVED": flag, "BLOCK": 16}


def main(capability):
    dtypes, shared = list(TYPES)[: 3 if capability >= 80 else 2], {}
    usual, tensor_cores = dtypes[-1], capability >= 80
    jobs = [(*job, usual, True) for job in builds_without_products()]
    jobs += [(*job, usual, True) for job in other_sizes(usual, tensor_cores)]
    jobs += [(*job, usual, False) for job in decode_builds(usual, tensor_cores)]
    for dtype, builds in itertools.product(dtypes, (decode_builds, prefill_builds)):
        jobs += [(*job, dtype, True) for job in builds(dtype, tensor_cores)]
    for kernel, tile, dtype, aligned in jobs:
        compiled = build(kernel, dtype, tile, capability, aligned)
        shared[f"{kernel.__name__} {tile} {dtype} {aligned}"] = compiled.metadata.shared
    print(json.dumps(shared))


if __name__ == "__main__":
    share_ptx_within_a_generation()
    for argument in sys.argv[1:]:
        main(int(argument))
