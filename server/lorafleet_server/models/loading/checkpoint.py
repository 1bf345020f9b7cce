"""Reads a checkpoint's tensors by canonical name. A missing or a leftover one is an error."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lorafleet_adapters import modules
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading.text import read_object
from lorafleet_server.models.families.config import DecoderConfig
from lorafleet_server.models.loading.quantised import FORMATS
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights, Weight
from lorafleet_server.models.spec import ModelError


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that hold a model, whether they exist yet or not."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        return [folder / name for name in sorted(set(read_object(index)["weight_map"].values()))]
    return sorted(folder.glob("gptq_model*.safetensors"))[:1] or [single]


@dataclass
class _Module:
    module: str
    unread: dict[str, tuple[Any, str]]  # by the key's last part: its file, and the key

    def has(self, name: str) -> bool:
        return name in self.unread

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if name not in self.unread:
            raise ModelError(f"the checkpoint has no tensor {self.module}.{name}.")
        file, key = self.unread.pop(name)
        tensor: Tensor = file.get_tensor(key)
        found = list(tensor.shape)
        if len(found) != len(shape) or any(
            n not in (m, -1) for m, n in zip(found, shape, strict=True)
        ):
            raise ModelError(f"{key} has shape {found}, but config.json gives {list(shape)}.")
        plain = tensor.is_floating_point() and tensor.itemsize > 1
        if tensor.dtype != dtype if dtype else name == "weight" and not plain:
            raise ModelError(f"{key} has the dtype {tensor.dtype}, which is not supported there.")
        return tensor


class Checkpoint:
    """A native family's weights on disk. Each module can be read once."""

    def __init__(self, folder: Path, config: DecoderConfig) -> None:
        self._config = config
        self._shapes = config.shapes()
        self._biases = set(config.biases())
        self._modules: dict[str, _Module] = {}
        self._split: dict[str, LinearWeights] = {}  # the unread parts of a fused layer
        for file in (safe_open(path, "pt") for path in weight_files(folder)):
            for key in file.keys():  # noqa: SIM118
                if not modules.is_other_modality(key) and not modules.is_rotary_constant(key):
                    module, _, name = modules.canonical(key).rpartition(".")
                    self._modules.setdefault(module, _Module(module, {})).unread[name] = file, key
        if config.tied_head and (head := self._modules.pop(HEAD, None)):  # a copy, or the only one
            self._modules.setdefault(EMBEDDING, head)
        self._holders = {part: name for name in self._modules for part in modules.unfused(name)}

    def plain(self, module: str) -> Tensor:
        """The weight of a norm or of the embedding."""
        return self._module(module).take("weight", *self._shapes[module])

    def linear(self, module: str) -> LinearWeights:
        """A linear module's weights, also where the checkpoint has it fused with others."""
        if module not in self._split:
            holder = self._holders.get(module, module)
            members, start = modules.unfused(holder), 0
            weight, bias = self._read_linear(self._module(holder), members)
            for member in members:
                rows = slice(start, start := start + self._shapes[member][0])
                self._split[member] = LinearWeights(
                    weight.outputs(rows), None if bias is None else bias[rows]
                )
        return self._split.pop(module)

    def finish(self) -> None:
        """Raises if any tensor was not read."""
        unread = sorted(f"{m.module}.{name}" for m in self._modules.values() for name in m.unread)
        if unread:
            names = ", ".join(unread[:3])
            raise ModelError(f"the checkpoint has tensors that its config does not use: {names}")

    def _module(self, name: str) -> _Module:
        return self._modules.get(name) or _Module(name, {})

    def _read_linear(self, tensors: _Module, members: list[str]) -> LinearWeights:
        outputs = sum(self._shapes[member][0] for member in members)
        inputs, kind = self._shapes[members[0]][1], self._config.quantisation
        weight: Weight
        if kind and tensors.has(FORMATS[kind].marker):
            weight = FORMATS[kind].read(tensors, outputs, inputs)
        else:
            weight = DenseWeight(tensors.take("weight", outputs, inputs))
        if members[0] in self._biases:
            return LinearWeights(weight, tensors.take("bias", outputs))
        # AutoGPTQ writes a bias of zeros for a layer that has none.
        if kind and tensors.has("bias") and tensors.take("bias", outputs).any():
            raise ModelError(f"{tensors.module} has a bias, and its config gives it none.")
        return LinearWeights(weight)
