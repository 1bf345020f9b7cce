"""The formats of quantised weights that can be read, and which of them a checkpoint is in.

A checkpoint may mix kinds of weights, so a module's own tensors say which it has. What a config
asks of activations or of the KV cache is passed over, and they stay exact.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lorafleet_adapters.reading.text import read_object
from lorafleet_server.models.loading import bitsandbytes, eight_bit, floats, four_bit
from lorafleet_server.models.loading.weights import (
    Requirements,
    Settings,
    Tensors,
    Weight,
    WeightFormat,
)
from lorafleet_server.models.spec import ModelError

_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp8")),
    *(f"{kind}-pack-quantized" for kind in ("nvfp4", "mxfp4")),
    "mixed-precision",
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "W8A16"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
    "MIXED_PRECISION",
)


def _bits(settings: Settings, *readable: int) -> Requirements:
    return {"bits": (settings.get("bits") or settings.get("w_bit") or 4, readable)}


def _awq_settings(settings: Settings) -> Requirements:
    version = str(settings.get("version") or settings.get("format") or "gemm")
    return {"version": (version.lower(), ("gemm",))} | _bits(settings, 4)


def _gptq_settings(settings: Settings) -> Requirements:
    variant = str(settings.get("checkpoint_format") or settings.get("format") or "gptq")
    return {"format": (variant.lower(), ("gptq", "gptq_v2"))} | _bits(settings, 4, 8)


def _compressed_settings(settings: Settings) -> Requirements:
    found: Requirements = {
        "format": (settings.get("format"), _COMPRESSED_FORMATS),
        "transform_config": (settings.get("transform_config") or None, (None,)),
    }
    for name, group in settings["config_groups"].items():
        if weights := group.get("weights"):
            kind = f"{weights.get('type')}{weights.get('num_bits')}"
            found[f"{name}'s weights"] = kind, ("int4", "int8", "float4", "float8")
            found[f"{name}'s sub_block_structure"] = weights.get("sub_block_structure"), (None,)
    return found


def _modelopt_settings(settings: Settings) -> Requirements:
    parts = {"": settings} | {f"{n}'s ": s for n, s in settings.get("quantized_layers", {}).items()}
    return {f"{n}quant_algo": (s.get("quant_algo"), _MODELOPT_ALGORITHMS) for n, s in parts.items()}


def _bitsandbytes_settings(settings: Settings) -> Requirements:
    return {"load_in_4bit": (settings.get("load_in_4bit"), (True,))}


def _read_gptq(tensors: Tensors, outputs: int, inputs: int, zeros_less_one: bool) -> Weight:
    in_bytes = tensors.peek("qweight").shape[:1] == (-(-inputs // 4),)
    read = eight_bit.read_gptq if in_bytes else four_bit.read_gptq
    return read(tensors, outputs, inputs, zeros_less_one)


def _read_compressed(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    if not tensors.has("weight_packed"):
        return _read_by_dtype(tensors, outputs, inputs)
    if (packed := tensors.peek("weight_packed")).dtype == torch.uint8:
        return floats.read_fp4(tensors, outputs, inputs, "weight_packed")
    in_bytes = packed.shape[1:] == (-(-inputs // 4),)
    read = eight_bit.read_packed if in_bytes else four_bit.read_packed
    return read(tensors, outputs, inputs)


def _read_by_dtype(tensors: Tensors, outputs: int, inputs: int) -> Weight:
    match tensors.peek("weight").dtype:
        case torch.uint8:
            return floats.read_fp4(tensors, outputs, inputs, "weight")
        case torch.int8:
            return eight_bit.read_signed(tensors, outputs, inputs)
    return floats.read_fp8(tensors, outputs, inputs)


def _gptq(zeros_less_one: bool) -> WeightFormat:
    read = partial(_read_gptq, zeros_less_one=zeros_less_one)
    return WeightFormat("gptq", "qweight", _gptq_settings, read)


# By method, or by a variant of one that is read in another way.
FORMATS: dict[str, WeightFormat] = {
    "awq": WeightFormat("awq", "qweight", _awq_settings, four_bit.read_awq),
    "bitsandbytes": WeightFormat(
        "bitsandbytes", "weight.absmax", _bitsandbytes_settings, bitsandbytes.read_4bit
    ),
    "compressed-tensors": WeightFormat(
        "compressed-tensors", "weight_scale", _compressed_settings, _read_compressed
    ),
    "fp8": WeightFormat("fp8", "weight_scale", lambda _: {}, floats.read_fp8),
    # The first format stores zero - 1, by a subtraction from the word that borrows across codes.
    "gptq": _gptq(zeros_less_one=True),
    "gptq_v2": _gptq(zeros_less_one=False),
    "modelopt": WeightFormat("modelopt", "weight_scale", _modelopt_settings, _read_by_dtype),
    "mxfp4": WeightFormat("mxfp4", "weight_blocks", lambda _: {}, floats.read_mxfp4_blocks),
}
_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read_settings(saved: Mapping[str, Any], folder: Path) -> Settings:
    """What config.json, or else a file beside it, says of the model's quantisation."""
    settings = (
        saved.get("quantization_config")
        or saved.get("compression_config")
        or (saved.get("text_config") or {}).get("quantization_config")
    )
    for file, method in _SIDE_FILES.items():
        if not settings and (folder / file).exists():
            settings = {"quant_method": method} | read_object(folder / file)
    if not settings:
        return {}
    settings = {**settings, **settings.get("quantization", {})}  # ModelOpt nests its own
    # ModelOpt has gone by several names, and neither it nor bitsandbytes has always given one.
    if "quant_algo" in settings:
        return settings | {"quant_method": "modelopt"}
    return {"quant_method": "bitsandbytes"} | settings if "load_in_4bit" in settings else settings


def read_format(saved: Mapping[str, Any], folder: Path) -> str | None:
    """The key in `FORMATS` for a model's config.json, or None if it is not quantised."""
    if not (settings := read_settings(saved, folder)):
        return None
    method = str(settings.get("quant_method") or "a method that its config does not name").lower()
    if method not in FORMATS:
        methods = ", ".join(dict.fromkeys(one.method for one in FORMATS.values()))
        raise ModelError(
            f"the model is quantised with {method}. Use its unquantised version, or one whose "
            f"quant_method is among these: {methods}."
        )
    variant = str(settings.get("checkpoint_format") or settings.get("format")).lower()
    key = variant if variant in FORMATS and FORMATS[variant].method == method else method
    for field, (value, readable) in FORMATS[key].requirements(settings).items():
        if value not in readable:
            known = " or ".join(map(str, readable))
            raise ModelError(f"its {method} {field} is {value}, and only {known} is supported.")
    return key
