"""The formats of quantised weights that can be read, and which of them a checkpoint is in."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorafleet_adapters.reading.text import read_object
from lorafleet_server.models.loading import four_bit
from lorafleet_server.models.loading.weights import Settings, WeightFormat
from lorafleet_server.models.spec import ModelError

# By method, or by a variant of one that is read in another way.
FORMATS: dict[str, WeightFormat] = {
    "awq": four_bit.AWQ,
    "gptq": four_bit.GPTQ,
    "gptq_v2": four_bit.GPTQ_V2,
    "compressed-tensors": four_bit.COMPRESSED,
}
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_settings(saved: Mapping[str, Any], folder: Path) -> Settings:
    """What config.json, or else a file beside it, says of the model's quantisation."""
    settings = saved.get("quantization_config") or saved.get("compression_config")
    for file, method in _SIDE_FILES.items():
        if not settings and (folder / file).exists():
            settings = {"quant_method": method} | read_object(folder / file)
    return settings or {}


def read_format(saved: Mapping[str, Any], folder: Path) -> str | None:
    """The key in `FORMATS` for a model's config.json, or None if it is not quantised."""
    if not (settings := read_settings(saved, folder)):
        return None
    method = str(settings.get("quant_method")).lower()
    if method not in FORMATS:
        raise ModelError(
            f"the model is quantised with {method}. Use its unquantised version, or a 4-bit one "
            "from AWQ, GPTQ or compressed-tensors."
        )
    variant = str(settings.get("checkpoint_format") or settings.get("format")).lower()
    key = variant if variant in FORMATS and FORMATS[variant].method == method else method
    for field, (value, needed) in FORMATS[key].requirements(settings).items():
        if value != needed:
            raise ModelError(f"its {method} {field} is {value}, and only {needed} is supported.")
    return key
