"""Reads bitsandbytes' NF4 and FP4, on which QLoRA adapters are trained."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lorafleet_kernels.coded.weight import Coded, Coding
from lorafleet_kernels.weights import GROUP_STEP
from lorafleet_server.models.loading.coded import CodedWeight
from lorafleet_server.models.loading.weights import Tensors, Weight
from lorafleet_server.models.spec import ModelError

_STATE = "weight.quant_state.bitsandbytes__"
# It rounds each weight to its compute dtype, and an adapter has learnt on those values.
_CODINGS = {"bfloat16": Coding.TABLE_TO_BFLOAT16, "float16": Coding.TABLE_TO_FLOAT16}


def read_4bit(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    """Its blocks run along the flattened weight, so they may pass from one row to the next."""
    state = _take_state(tensors, outputs, inputs)
    block = state["blocksize"]
    if (size := math.gcd(block, inputs)) % GROUP_STEP:
        raise ModelError(
            f"{tensors.module} has {inputs} inputs in blocks of {block}. Both must be multiples of "
            f"{GROUP_STEP}."
        )
    storage = tensors.peek("weight").dtype  # any, for FSDP's sake
    elements = outputs * inputs // 2 // storage.itemsize
    pairs = tensors.take("weight", elements, 1, dtype=storage).view(torch.uint8).view(outputs, -1)
    scales = _take_scales(tensors, state, -(-outputs * inputs // block))
    scales = scales.repeat_interleave(block // size)[: outputs * inputs // size].view(outputs, -1)
    coding = _CODINGS.get(str(tensors.settings.get("bnb_4bit_compute_dtype")), Coding.TABLE)
    table = tuple(tensors.take("weight.quant_map", 16).tolist())
    codes = pairs << 4 | pairs >> 4  # it has the high nibble first
    return CodedWeight(Coded(coding, codes, scales, size, inputs, table=table))


def _take_state(tensors: Tensors, outputs: int, inputs: int) -> Mapping[str, Any]:
    """A module's settings, which are JSON in a tensor."""
    name = _STATE + ("fp4" if tensors.has(_STATE + "fp4") else "nf4")
    text = tensors.take(name, -1, dtype=torch.uint8).numpy().tobytes()
    try:
        state: Mapping[str, Any] = json.loads(text)
        shape, sizes = state["shape"], [state["blocksize"]]
        if tensors.has("weight.nested_absmax"):
            sizes.append(state["nested_blocksize"])
            float(state["nested_offset"])
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"blocks of {sizes}")
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(f"{tensors.module}.{name} is damaged: {error!r}") from error
    if shape != [outputs, inputs]:
        raise ModelError(
            f"{tensors.module} has shape {shape}, but config.json gives {[outputs, inputs]}."
        )
    return state


def _take_scales(tensors: Tensors, state: Mapping[str, Any], count: int) -> Tensor:
    """Each block's. Under double quantisation they are themselves codes, in blocks of their own."""
    if not tensors.has("weight.nested_absmax"):
        return tensors.take("weight.absmax", count, dtype=torch.float32)
    block = state["nested_blocksize"]
    codes = tensors.take("weight.absmax", count, dtype=torch.uint8)
    table = tensors.take("weight.nested_quant_map", 256).float()
    scales = tensors.take("weight.nested_absmax", -(-count // block)).float()
    of_codes = scales[torch.arange(count) // block]
    return table[codes.int()] * of_codes + float(state["nested_offset"])
