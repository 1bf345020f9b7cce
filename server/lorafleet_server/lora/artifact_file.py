"""An artifact's tensors, as views of its mapped file.

safetensors' own reader for torch is slower, and leaks 64 bytes for each tensor that it gives.
"""

import math
import mmap
from pathlib import Path

import torch
from torch import Tensor

from lorafleet_adapters.artifact import Header
from lorafleet_adapters.refusal import invalid

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
}


class ArtifactFile:
    """An open artifact, whose offsets `read_header` has checked. It closes with its last tensor."""

    def __init__(self, path: Path, header: Header) -> None:
        self._header = header
        with path.open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._offsets: dict[str, int] = {}
        offset = 8 + int.from_bytes(self._data[:8], "little")
        for name, (dtype, shape) in header.stored.items():
            if dtype not in _DTYPES:
                raise invalid(f"the artifact's {name} is {dtype}.")
            self._offsets[name] = offset
            offset += math.prod(shape) * _DTYPES[dtype].itemsize

    def parts(self, module: str) -> dict[str, Tensor]:
        """The tensors of one module, by part."""
        parts = self._header.shapes.get(module, ())
        return {part: self._tensor(self._header.key(module, part)) for part in parts}

    def _tensor(self, name: str) -> Tensor:
        code, shape = self._header.stored[name]
        dtype, offset = _DTYPES[code], self._offsets[name]
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(self._data, dtype=dtype, count=count, offset=offset).view(shape)
