"""Trained weights that a recipe saved in a file of its own, which PEFT would leave out.

They are refused, not applied. Such a recipe also changes the model in code that no file records:
LongLoRA stretches the rotary positions, and LLaVA adds a projector.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorafleet_adapters import modules
from lorafleet_adapters.artifact import REPLACE
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.reading import keys, weights
from lorafleet_adapters.reading.tensors import ModuleTensors
from lorafleet_adapters.refusal import Reason, Refusal, unsupported
from lorafleet_adapters.sources.files import is_extra_weights

_REMEDY = (
    "Save those modules in the adapter, with PEFT's modules_to_save, or merge both files into the "
    "base with the trainer's own script. If the adapter does not need the file, remove it."
)
# In early vLLM's new_embeddings.safetensors: the rows of the added tokens.
_LAST_ROWS = {"input_embeddings": modules.EMBEDDING, "output_embeddings": modules.HEAD}


def refuse_trained_weights(
    folder: Path, found: Mapping[str, ModuleTensors], base: BaseDescription
) -> None:
    """Refuses such a file, unless it is empty or only repeats what the adapter has."""
    for path in sorted(path for path in folder.iterdir() if is_extra_weights(path.name)):
        for key, tensor in _tensors(path):
            if not (modules.is_rotary_constant(key) or _is_copy(key, tensor, found, base)):
                what = f"{path.name} holds trained weights beside the adapter's, such as {key}"
                raise unsupported(what, _REMEDY)


def _tensors(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    try:
        yield from weights.iterate(path)
    except Refusal as refusal:
        if refusal.reason == Reason.TOO_LARGE:
            raise
        what = f"{path.name} seems to hold trained weights beside the adapter's"
        raise unsupported(what, f"{_REMEDY} ({refusal.message})") from refusal


def _is_copy(
    key: str, tensor: NDArray[Any], found: Mapping[str, ModuleTensors], base: BaseDescription
) -> bool:
    if key in _LAST_ROWS and tensor.ndim == 2:
        module, part, rows = _LAST_ROWS[key], REPLACE, slice(-len(tensor), None)
    else:
        try:
            parsed = keys.parse(key, base.has_parameter_at)
        except Refusal:
            return False
        module, part, rows = base.module_at(parsed.path), parsed.part, slice(None)
    ours = found.get(module, ModuleTensors(module)).effective.get(part)
    if ours is None or not ours.ndim:
        return False
    coarser = min(ours.dtype, tensor.dtype, key=lambda dtype: dtype.itemsize)
    return np.array_equal(ours[rows].astype(coarser), tensor.astype(coarser))
