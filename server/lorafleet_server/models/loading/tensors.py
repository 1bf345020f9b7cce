"""A checkpoint's tensors, grouped by the module that they belong to, under its name in memory."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lorafleet_adapters import modules
from lorafleet_server.models.loading.weights import Settings
from lorafleet_server.models.spec import ModelError

# What files call a key, and what it is called here. Stacked experts become a module with a weight.
_RENAMED = [
    (re.compile(theirs), ours)
    for theirs, ours in {
        r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",  # Mixtral
        r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
        r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
        r"(\.block_sparse_moe)\.input_linear\.": r"\1.experts.gate_up_proj.",  # Granite
        r"(\.block_sparse_moe)\.output_linear\.": r"\1.experts.down_proj.",
        r"(\.\d+)\.moe\.experts\.": r"\1.experts.",  # vLLM's name, in quantised copies of Gemma 4
        r"\.router\.(layer|linear)\.": ".router.",
        r"\.experts\.(gate_up_proj|down_proj)s\.(\d+)\.": r".experts.\2.\1.",  # Unsloth's gpt-oss
        r"(\.experts\.\w+_proj)_(blocks|packed|scales|scale|scale_inv)$": r"\1.weight_\2",
        r"(\.experts\.\w+_proj)_(\w+_scale(_2)?)$": r"\1.\2",
        r"\.weight_scale_inv$": ".weight_scale",  # despite its name, it multiplies
    }.items()
]
_MODULE_AND_TENSOR = re.compile(r"(.*?)\.?((?<=\.)weight\..*|[^.]*)")  # bitsandbytes' have dots
_SCALES = re.compile("scale|absmax")


def place_of(key: str, known: Container[str], has_sparse_blocks: bool) -> tuple[str, str]:
    """The module that a key belongs to, and the tensor's name in it.

    A parameter that is `known` by its own path counts as a module with a weight.
    """
    path = modules.canonical(key)
    for theirs, ours in _RENAMED:
        path = theirs.sub(ours, path)
    if not has_sparse_blocks:  # Mixtral's files do, and its class does not
        path = path.replace(".block_sparse_moe.", ".mlp.")
    if path in known:
        return path, "weight"
    parts = _MODULE_AND_TENSOR.fullmatch(path)
    assert parts
    return parts[1], parts[2]


@dataclass
class ModuleTensors:
    """The `Tensors` of one module. They are views of the mapped files, so they take no memory."""

    module: str
    settings: Settings
    unread: dict[str, tuple[Any, str]] = field(default_factory=dict)  # each one's file and key

    def has(self, name: str) -> bool:
        return name in self.unread

    def peek(self, name: str) -> Tensor:
        if name not in self.unread:
            raise ModelError(f"the checkpoint has no tensor {self.module}.{name}.")
        file, key = self.unread[name]
        tensor: Tensor = file.get_tensor(key)
        return tensor

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.peek(name)
        _, key = self.unread.pop(name)
        found = list(tensor.shape)
        if len(found) != len(shape) or any(
            n not in (m, -1) for m, n in zip(found, shape, strict=True)
        ):
            raise ModelError(f"{key} has shape {found}, but config.json gives {list(shape)}.")
        plain = tensor.is_floating_point() and tensor.itemsize > 1
        if tensor.dtype != dtype if dtype else name == "weight" and not plain:
            raise ModelError(f"{key} has the dtype {tensor.dtype}, which is not supported there.")
        if plain and _SCALES.search(name) and tensor.isnan().any():
            raise ModelError(f"{key} has a NaN, so the checkpoint is damaged.")
        return tensor


class StackedTensors:
    """The `Tensors` of one `expert` at a time, of a module whose tensors have them all stacked."""

    def __init__(self, stacked: ModuleTensors, count: int) -> None:
        self.module, self.settings = stacked.module, stacked.settings
        self.expert = 0
        self._stacked = stacked
        self._count = count
        self._taken: dict[str, Tensor] = {}

    def has(self, name: str) -> bool:
        return name in self._taken or self._stacked.has(name)

    def peek(self, name: str) -> Tensor:
        return self._own(self._taken[name] if name in self._taken else self._stacked.peek(name))

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if name not in self._taken:
            whole = (self._count, *shape) if self._stacked.peek(name).dim() else shape
            self._taken[name] = self._stacked.take(name, *whole, dtype=dtype)
        return self._own(self._taken[name])

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor[self.expert] if tensor.dim() else tensor  # one number serves them all
