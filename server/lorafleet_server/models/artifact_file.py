"""An artifact's tensors, as views of its mapped file.

safetensors' own reader for torch is slower, and leaks 64 bytes for each tensor that it gives.
"""

import json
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
    """Reading `header` has checked the file's offsets. The mapping goes with the last tensor."""

    def __init__(self, path: Path, header: Header) -> None:
        self._header = header
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            self._entries, self._start = json.loads(file.read(length)), 8 + length
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def parts(self, module: str) -> dict[str, Tensor]:
        parts = self._header.shapes.get(module, ())
        return {part: self._tensor(self._header.key(module, part)) for part in parts}

    def _tensor(self, name: str) -> Tensor:
        entry = self._entries[name]
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise invalid(f"the artifact's {name} is {entry['dtype']}.")
        begin, end = entry["data_offsets"]
        if not (count := (end - begin) // dtype.itemsize):
            return torch.empty(entry["shape"], dtype=dtype)
        flat = torch.frombuffer(self._data, dtype=dtype, count=count, offset=self._start + begin)
        return flat.view(entry["shape"])
