"""Reads a checkpoint's tensors by canonical name. A missing or a leftover one is an error."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from lorafleet_adapters.reading.text import read_object
from lorafleet_server.models.config import ModelError


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(read_object(index)["weight_map"].values()))]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        files = [safe_open(path, "pt") for path in weight_files(folder)]
        self._unread = {
            key.removeprefix("model."): (file, key)
            for file in files
            for key in file.keys()  # noqa: SIM118
            if not key.endswith("rotary_emb.inv_freq")  # old checkpoints store this constant
        }

    def has(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, shape: Sequence[int]) -> Tensor:
        if name not in self._unread:
            raise ModelError(f"{self._folder} has no tensor {name}.")
        file, key = self._unread.pop(name)
        tensor: Tensor = file.get_tensor(key)
        if list(tensor.shape) != list(shape):
            raise ModelError(
                f"{key} has shape {list(tensor.shape)}, but config.json gives {shape}."
            )
        return tensor

    def finish(self) -> None:
        if self._unread:
            names = ", ".join(sorted(self._unread)[:3])
            raise ModelError(f"{self._folder} has tensors that its config does not use: {names}")
