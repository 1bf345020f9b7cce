"""AWQ, GPTQ and compressed-tensors: three ways to store 4-bit weights, read into one."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from lorafleet_adapters.reading.text import read_object
from lorafleet_kernels.weights import GROUP_STEP, FourBit, pack_nibbles, unpack_nibbles
from lorafleet_server.models.loading.weights import FourBitWeight, Weight
from lorafleet_server.models.spec import ModelError

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight outputs
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


class Tensors(Protocol):
    """One module's tensors. A size of -1 in `shape` takes any."""

    module: str

    def has(self, name: str) -> bool: ...
    def take(self, name: str, *shape: int) -> Tensor: ...


def read_format(saved: Mapping[str, Any], folder: Path) -> str | None:
    """The key in `READERS`. Bits and group sizes, which may differ by module, show in shapes."""
    settings = saved.get("quantization_config") or saved.get("compression_config")
    for name, method in _SIDE_FILES.items():
        if not settings and (folder / name).exists():
            settings = {"quant_method": method} | read_object(folder / name)
    if not settings:
        return None
    method = str(settings.get("quant_method")).lower()
    kind = str(settings.get("checkpoint_format") or settings.get("format") or method).lower()
    found: dict[str, tuple[Any, Any]]  # what the config has, and what it must have
    if method == "compressed-tensors":
        found = _compressed_settings(settings)
    elif method == "awq":
        version = str(settings.get("version") or settings.get("format") or "gemm")
        found = {"version": (version.lower(), "gemm")}
    elif method == "gptq":
        method = "gptq_v2" if kind == "gptq_v2" else method
        found = {"format": (kind, method)}
    else:
        raise ModelError(
            f"the model is quantised with {method}. Use its unquantised version, or a 4-bit one "
            "from AWQ, GPTQ or compressed-tensors."
        )
    found["bits"] = (settings.get("bits") or settings.get("w_bit") or 4, 4)
    for field, (value, needed) in found.items():
        if value != needed:
            raise ModelError(f"its {method} {field} is {value}, and only {needed} is supported.")
    return method


def _compressed_settings(settings: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {"format": (settings.get("format"), "pack-quantized")}
    for field in ("kv_cache_scheme", "transform_config"):
        found[field] = (settings.get(field) or None, None)
    for name, group in settings["config_groups"].items():
        weights = group.get("weights") or {}
        found[f"{name}'s weights"] = (f"{weights.get('type')}{weights.get('num_bits')}", "int4")
        for field in ("input_activations", "output_activations"):
            found[f"{name}'s {field}"] = (group.get(field), None)
    return found


def _awq(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    def by_output(words: Tensor) -> Tensor:
        nibbles: Tensor = unpack_nibbles(words.T).unflatten(0, (-1, 8))
        return nibbles[:, _AWQ_PLACES].flatten(0, 1).T

    nibbles = by_output(tensors.take("qweight", inputs, outputs // 8))
    scales = tensors.take("scales", -1, outputs)
    zeros = by_output(tensors.take("qzeros", len(scales), outputs // 8))
    return _grouped(tensors, pack_nibbles(nibbles), scales, zeros, inputs, "g_idx")


def _gptq(tensors: Tensors, outputs: int, inputs: int, zero_offset: int) -> Weight:
    words = tensors.take("qweight", -(-inputs // 8), outputs)
    scales = tensors.take("scales", -1, outputs)
    packed = tensors.take("qzeros", len(scales), -(-outputs // 8)) + zero_offset
    return _grouped(tensors, words, scales, unpack_nibbles(packed.T)[:outputs].T, inputs, "g_idx")


def _compressed(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    words = tensors.take("weight_packed", outputs, -(-inputs // 8)).T
    scales = tensors.take("weight_scale", outputs, -1).T
    if tensors.has("weight_shape"):
        tensors.take("weight_shape", 2)
    zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
    if tensors.has("weight_zero_point"):
        packed = tensors.take("weight_zero_point", -(-outputs // 8), len(scales))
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


READERS: dict[str, Callable[[Tensors, int, int], Weight]] = {
    "awq": _awq,
    # Its first format stores zero - 1, by a subtraction from the word that borrows across nibbles.
    "gptq": functools.partial(_gptq, zero_offset=0x11111111),
    "gptq_v2": functools.partial(_gptq, zero_offset=0),
    "compressed-tensors": _compressed,
}
