"""Compiles each Triton kernel for one GPU, and prints the shared memory that each needs.

It is a program of its own because Triton either interprets or compiles, for a whole process.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lorafleet_kernels.gpu import attention, four_bit, lora

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
FIXED = {
    "low": "*fp32",
    "scales": "*fp32",
    "floats": "*fp32",
    "scale": "fp32",
    "cap": "fp32",
    "words": "*i32",
    "zeros": "*u8",
    "places": "*i64",
    "chunks": "*i32",
    "tables": "*i32",
}
TENSORS = ("x", "y", "arena", "out", "q", "keys", "values")


def build(kernel, dtype, constants, capability, aligned):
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
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"] and "atomic" not in compiled.asm["ttir"]
    return compiled.metadata.shared


def main(capability):
    shared = {}
    for dtype in list(TYPES)[: 3 if capability >= 80 else 2]:
        builds = {
            "shrink": (lora.shrink, lora.SHRINK_TILE),
            "expand": (lora.expand, lora.EXPAND_TILE),
        }
        for size in (64, 128, 256):
            builds[f"attention{size}"] = attention.paged_attention, attention.tile(size, dtype)
        for sizes in ((1, 16), (1, 128), (99, 128)):
            builds[f"four-bit{sizes}"] = four_bit.four_bit_product, four_bit.tile(*sizes)
        for name, (kernel, constants) in builds.items():
            shared[f"{name} {dtype}"] = max(
                build(kernel, dtype, constants, capability, aligned) for aligned in (True, False)
            )
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
