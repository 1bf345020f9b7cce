"""AWQ, GPTQ and compressed-tensors: three ways to store 4-bit weights, read into one."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.weights import (
    GROUP_STEP,
    FourBit,
    PackedWeight,
    pack_nibbles,
    unpack_nibbles,
)
from lorafleet_server.models.loading.weights import Settings, Tensors, Weight, WeightFormat
from lorafleet_server.models.spec import ModelError

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight outputs


@dataclass(frozen=True)
class FourBitWeight:
    """A `Weight` of 4-bit integers, with a zero and a scale for each group of inputs."""

    values: FourBit

    @property
    def shape(self) -> Sequence[int]:
        return self.values.shape

    def outputs(self, rows: slice) -> "FourBitWeight":
        return FourBitWeight(self.values.outputs(rows))

    def inputs(self, columns: slice, module: str) -> "FourBitWeight":
        """A cut within a group makes the groups smaller, with their scales and zeros repeated."""
        whole, start, stop = self.values, columns.start, columns.stop
        size = math.gcd(whole.group_size, start)
        if whole.order is not None:
            raise ModelError(
                f"{module} was quantised in activation order (desc_act), so its inputs cannot be "
                "shared among ranks. Use a checkpoint without that, or --tensor-parallel-size 1."
            )
        if size % GROUP_STEP:
            raise ModelError(
                f"{module} would be cut at input {start}, and 4-bit weights can be cut only at a "
                f"multiple of {GROUP_STEP}. Use a smaller --tensor-parallel-size."
            )
        groups = torch.arange(start, stop, size) // whole.group_size
        words = whole.words[start // 8 : -(-stop // 8)]
        part = FourBit(words, whole.scales[groups], whole.zeros[groups], size, stop - start)
        return FourBitWeight(part)

    def joined(self, others: Sequence["FourBitWeight"]) -> "FourBitWeight | None":
        joined = FourBit.joined([weight.values for weight in (self, *others)])
        return None if joined is None else FourBitWeight(joined)

    def dense(self) -> Tensor:
        return self.values.dense()

    def pack(self, kernels: Kernels, bias: Tensor | None) -> PackedWeight:
        return kernels.pack(replace(self.values, int8_inputs=kernels.integer_products), bias)


def _bits(settings: Settings) -> dict[str, tuple[Any, Any]]:
    """Group sizes, and bits that differ by module, show in the tensors' shapes."""
    return {"bits": (settings.get("bits") or settings.get("w_bit") or 4, 4)}


def _awq_settings(settings: Settings) -> dict[str, tuple[Any, Any]]:
    version = str(settings.get("version") or settings.get("format") or "gemm")
    return {"version": (version.lower(), "gemm")} | _bits(settings)


def _gptq_settings(settings: Settings) -> dict[str, tuple[Any, Any]]:
    variant = str(settings.get("checkpoint_format") or settings.get("format") or "gptq")
    return {"format": (variant.lower(), "gptq")} | _bits(settings)


def _compressed_settings(settings: Settings) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {"format": (settings.get("format"), "pack-quantized")}
    for field in ("kv_cache_scheme", "transform_config"):
        found[field] = (settings.get(field) or None, None)
    for name, group in settings["config_groups"].items():
        weights = group.get("weights") or {}
        found[f"{name}'s weights"] = (f"{weights.get('type')}{weights.get('num_bits')}", "int4")
        for field in ("input_activations", "output_activations"):
            found[f"{name}'s {field}"] = (group.get(field), None)
    return found | _bits(settings)


def _awq(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    def by_output(words: Tensor) -> Tensor:
        nibbles: Tensor = unpack_nibbles(words.T).unflatten(0, (-1, 8))
        return nibbles[:, _AWQ_PLACES].flatten(0, 1).T

    nibbles = by_output(tensors.take("qweight", inputs, outputs // 8, dtype=torch.int32))
    scales = tensors.take("scales", -1, outputs)
    zeros = by_output(tensors.take("qzeros", len(scales), outputs // 8, dtype=torch.int32))
    return _grouped(tensors, pack_nibbles(nibbles), scales, zeros, inputs, "g_idx")


def _gptq(tensors: Tensors, outputs: int, inputs: int, zero_offset: int) -> Weight:
    words = tensors.take("qweight", -(-inputs // 8), outputs, dtype=torch.int32)
    scales = tensors.take("scales", -1, outputs)
    packed = tensors.take("qzeros", len(scales), -(-outputs // 8), dtype=torch.int32) + zero_offset
    return _grouped(tensors, words, scales, unpack_nibbles(packed.T)[:outputs].T, inputs, "g_idx")


def _compressed(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    words = tensors.take("weight_packed", outputs, -(-inputs // 8), dtype=torch.int32).T
    scales = tensors.take("weight_scale", outputs, -1).T
    if tensors.has("weight_shape"):
        tensors.take("weight_shape", 2)
    zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
    if tensors.has("weight_zero_point"):
        packed = tensors.take("weight_zero_point", -(-outputs // 8), len(scales), dtype=torch.int32)
        zeros = unpack_nibbles(packed)[:outputs].T
    return _grouped(tensors, words, scales, zeros, inputs, "weight_g_idx")


def _grouped(
    tensors: Tensors, words: Tensor, scales: Tensor, zeros: Tensor, inputs: int, index: str
) -> Weight:
    """Sorts the inputs by group, if the quantiser took them in another order."""
    in_turn = torch.arange(inputs)
    groups = in_turn // -(-inputs // len(scales))
    if tensors.has(index):
        groups = tensors.take(index, inputs).long()
    size, order = int((groups == 0).sum()), groups.argsort(stable=True)
    size += -size % 32 if len(scales) == 1 else 0
    regular = size and torch.equal(groups[order], in_turn // size)
    if not regular or size % GROUP_STEP or -(-inputs // size) != len(scales):
        raise ModelError(
            f"{tensors.module} has {len(scales)} groups for {inputs} inputs. They must be of one "
            f"size, which is a multiple of {GROUP_STEP}."
        )
    if torch.equal(order, in_turn):
        return FourBitWeight(FourBit(words, scales.float(), zeros, size, inputs))
    words = pack_nibbles(unpack_nibbles(words)[order])
    return FourBitWeight(FourBit(words, scales.float(), zeros, size, inputs, order))


AWQ = WeightFormat("awq", "qweight", _awq_settings, _awq)
# Its first format stores zero - 1, by a subtraction from the word that borrows across nibbles.
GPTQ = WeightFormat(
    "gptq", "qweight", _gptq_settings, functools.partial(_gptq, zero_offset=0x11111111)
)
GPTQ_V2 = WeightFormat("gptq", "qweight", _bits, functools.partial(_gptq, zero_offset=0))
COMPRESSED = WeightFormat("compressed-tensors", "weight_packed", _compressed_settings, _compressed)
