"""The one file that pods read: safetensors, with a format version, named by its SHA-256.

Tensors are named `<module>/<part>`; docs/artifact.md has the format. Reading a header needs only
safetensors, so that the engine can use it anywhere.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from lorafleet_adapters.refusal import Reason, Refusal, invalid

FORMAT = 1
LOW_RANK_A, LOW_RANK_B, REPLACE = "low_rank.a", "low_rank.b", "replace"
# One key, since safetensors writes several in no fixed order.
_METADATA = "lorafleet"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Contents:
    """An adapter, reduced to primitives. The arrays keep the dtype that they were saved in."""

    tensors: Mapping[tuple[str, str], NDArray[Any]]  # by (module, part)
    scales: Mapping[str, float]  # of each module with a `low_rank`


@dataclass(frozen=True)
class Header:
    shapes: dict[str, dict[str, Shape]]  # by module, then part
    scales: dict[str, float]


def tensor_name(module: str, part: str) -> str:
    return f"{module}/{part}"


def write(contents: Contents, path: Path) -> None:
    scales = {module: float(np.float32(scale)) for module, scale in contents.scales.items()}
    metadata = json.dumps(
        {"format": FORMAT, "scales": scales}, sort_keys=True, separators=(",", ":")
    )
    tensors = {tensor_name(*key): value for key, value in contents.tensors.items()}
    save_file(tensors, path, metadata={_METADATA: metadata})


def read_header(path: Path) -> Header:
    shapes: dict[str, dict[str, Shape]] = {}
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})[_METADATA])
            for name in file.keys():  # noqa: SIM118
                module, _, part = name.partition("/")
                shapes.setdefault(module, {})[part] = tuple(file.get_slice(name).get_shape())
        if metadata["format"] != FORMAT or set(metadata) != {"format", "scales"}:
            raise Refusal(
                Reason.UNSUPPORTED_FEATURE,
                f"a newer lorafleet wrote this artifact (format {metadata['format']}, with "
                f"{', '.join(metadata)}). Upgrade the pods.",
            )
        return Header(shapes, {name: float(scale) for name, scale in metadata["scales"].items()})
    except (SafetensorError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise invalid(f"{path.name} is not a lorafleet artifact: {error!r}") from error
