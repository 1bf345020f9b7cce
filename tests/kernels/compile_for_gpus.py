"""Compiles each Triton kernel for some GPUs, and prints the shared memory that each needs.

It is a program of its own because Triton either interprets or compiles, for a whole process.
"""

import itertools
import json
import re
import sys

import torch
import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource

from lorafleet_kernels.coded.weight import Coding
from lorafleet_kernels.delta_rule import triton as delta
from lorafleet_kernels.delta_rule.interface import DeltaShape
from lorafleet_kernels.experts import triton_pointwise, triton_products, triton_routing
from lorafleet_kernels.triton import (
    attention,
    coded,
    four_bit,
    lora,
    pointwise,
    sampling,
    weight_tiles,
)
from lorafleet_kernels.triton.tables import PROMPT_CHUNK

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
# Arguments' types, by their names. Any other is an i32, and a string in a tile is a type too.
NAMES = {
    "*fp32": """low scales floats sums weights_of gain angles sinks logits settings shares
        merit_bias lora_scales mixed gates histories conv a_log dt_bias reads matrices""",
    "fp32": "scale cap eps factor slope cubic limit offset length_eps",
    "*i32": "words chunks splits tables slots chosen order tiles directories segments",
    "*u8": "zeros",
    "*i64": "places picked",
}
FIXED = {name: kind for kind, names in NAMES.items() for name in names.split()}
TENSORS = "x y arena out q keys values delta gate_up qkv dense scores_in shrunk bias data qkvz ba"


def build(kernel, dtype, tile, capability, aligned):
    options = {name: value for name, value in tile.items() if name.startswith("num_")}
    own_types = {name: value for name, value in tile.items() if isinstance(value, str)}
    constants = {name: value for name, value in tile.items() if name not in options | own_types}
    types = FIXED | dict.fromkeys(TENSORS.split(), f"*{TYPES[dtype]}")
    types |= own_types | dict.fromkeys(constants, "constexpr")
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
    """Does no stage twice for the same input. The image is still assembled for each GPU.

    sm_89 adds only fp8 to sm_80, so a kernel that Triton lays out alike is lowered only once. sm_75
    adds loads of matrices to sm_70, so there only kernels that are lowered alike share the rest.
    """
    to_llvm, optimise, to_ptx = CUDABackend.make_llir, llvm.optimize_module, CUDABackend.make_ptx
    lowered, optimised, ptx = {}, {}, {}

    def optimize_module(module, level):
        if (text := str(module)) not in optimised:
            optimise(module, level)
            optimised[text] = str(module)

    def make_llir(backend, module, metadata, options, capability):
        key = 80 if capability == 89 else capability, re.sub(r'"cuda:\d+"', "", str(module))
        if key not in lowered:
            found = {}
            text = to_llvm(backend, module, found, options, capability)
            text = optimised.get(text, text)
            if text not in ptx:
                ptx[text] = to_ptx(backend, text, named := {}, options, capability), named
            lowered[key] = text, found | ptx[text][1]
        text, found = lowered[key]
        metadata.update(found)
        return text

    def make_ptx(backend, text, metadata, options, capability):
        return re.sub(r"\.target sm_[78]\d", f".target sm_{capability}", ptx[text][0])

    CUDABackend.make_llir, CUDABackend.make_ptx = make_llir, make_ptx
    llvm.optimize_module = optimize_module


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


def wide_heads(dtype, tensor_cores):
    yield single_attention(512, dtype, tensor_cores)
    yield prompt_attention(512, dtype, tensor_cores)


def coded_weight(coding):
    """The constants and the types of `weight_tile`'s arguments, for the format's usual groups."""
    step, scales, extra = {
        Coding.FP8: (128, "*fp32", "*fp32"),
        Coding.INT8: (128, "*fp32", "*u8"),
        Coding.MXFP4: (32, "*u8", "*fp32"),
        Coding.NVFP4: (16, "*u8", "*fp32"),
    }.get(coding, (64, "*fp32", "*fp32"))
    return {"FORMAT": coding.value, "STEP": step, "data": "*u8", "scales": scales, "extra": extra}


def experts_and_formats(dtype, tensor_cores):
    """The experts' dense tiles take the most memory. `widen_coded` builds the other formats."""
    dense = weight_tiles.constants(torch.empty(1, 1)) | {"extra": "*fp32"}
    decode, prefill = (
        triton_products.tiles(triton_products.tile_rows(n, 8, 128, tensor_cores), tensor_cores)
        for n in (1, 2048)
    )
    yield triton_products.shrink_rows, decode[0]
    yield triton_products.grouped_product, decode[1] | coded_weight(Coding.MXFP4)
    yield triton_products.grouped_product, prefill[1] | dense
    if prefill != decode:
        yield triton_products.shrink_rows, prefill[0]
    yield coded.coded_product, coded.tile(99, 128, dtype, tensor_cores) | coded_weight(Coding.FP8)


def builds_without_products():
    yield triton_routing.choose_experts, triton_routing.choice_tile(128)
    yield triton_routing.sort_rows, triton_routing.sort_tile(128)
    yield triton_pointwise.activate, pointwise.tile(1024)
    yield triton_pointwise.add_rows, pointwise.tile(1024)
    tiles = delta.tiles(DeltaShape(16, 32, 128, 128, 4))
    yield from zip((delta.convolve, delta.recur, delta.gated_norm), tiles, strict=True)
    for coding in Coding:
        yield coded.widen_coded, coded.WIDEN_TILE | coded_weight(coding)
    yield pointwise.output_gate, pointwise.tile(256)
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
    for builds in (other_sizes, wide_heads, experts_and_formats):
        jobs += [(*job, usual, True) for job in builds(usual, tensor_cores)]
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
