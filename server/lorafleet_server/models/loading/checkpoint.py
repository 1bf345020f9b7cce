"""Reads a checkpoint's tensors by canonical name. A missing or a leftover one is an error."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from lorafleet_adapters import modules
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading.text import read_object
from lorafleet_server.models.families.config import DecoderConfig
from lorafleet_server.models.loading.quantised import FORMATS, read_settings
from lorafleet_server.models.loading.tensors import ModuleTensors, StackedTensors, place_of
from lorafleet_server.models.loading.weights import (
    DenseWeight,
    LinearWeights,
    Tensors,
    Weight,
    join,
)
from lorafleet_server.models.spec import ModelError

# Multi-token prediction, and the inputs of other modalities.
_NOT_FOR_TEXT = re.compile(r"(mtp|embed_vision|embed_audio|vision_embedder)(\.|$)")
_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_KEYS_AND_VALUES = re.compile(r"self_attn\.[kv]_(proj|norm)")
# For rounding activations and the KV cache, which are kept exact here.
_ACTIVATION_SCALE = re.compile(
    r"(input|output|activation|[qkv]|kv)_(scale|global_scale|zero_point)|[kv]_bias"
)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that hold a model, whether they exist yet or not."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        return [folder / name for name in sorted(set(read_object(index)["weight_map"].values()))]
    return sorted(folder.glob("gptq_model*.safetensors"))[:1] or [single]


class Checkpoint:
    """A native family's weights on disk, by their names in its spec. Each can be read once."""

    def __init__(self, folder: Path, config: DecoderConfig) -> None:
        spec, kind = config.spec(), config.quantisation
        self._shapes, self._biases = spec.shapes(), set(spec.biases)
        self._transposed = set(spec.transposed)
        self._layers = config.layers
        self._format = FORMATS[kind] if kind else None
        self._settings = read_settings(read_object(folder / "config.json"), folder) if kind else {}
        self._modules: dict[str, ModuleTensors] = {}
        self._split: dict[str, LinearWeights] = {}  # the unread parts of a fused layer
        has_sparse_blocks = any(".block_sparse_moe." in name for name in self._shapes)
        for file in (safe_open(path, "pt") for path in weight_files(folder)):
            for key in file.keys():  # noqa: SIM118
                if modules.is_other_modality(key) or modules.is_rotary_constant(key):
                    continue
                module, name = place_of(key, spec.parameters, has_sparse_blocks)
                if kind and _ACTIVATION_SCALE.fullmatch(name):
                    continue
                unread = self._modules.setdefault(module, self._module(module)).unread
                if name in unread and (other := unread[name][1]) != key:
                    raise ModelError(f"the checkpoint has a tensor twice: {other} and {key}.")
                unread[name] = file, key
        if config.tied_head and (head := self._modules.pop(HEAD, None)):  # a copy, or the only one
            self._modules.setdefault(EMBEDDING, head)
        self._holders = {part: name for name in self._modules for part in modules.unfused(name)}

    def plain(self, name: str) -> Tensor:
        """A weight or a parameter that is held as a tensor, such as a norm's or a router's."""
        tensors, shape = self._module(name), self._shapes[name]
        if len(shape) == 2 and self._is_quantised(tensors):
            return self._read(tensors, *shape).dense()
        if name.endswith("_proj_bias") and not tensors.has("weight"):  # experts', one by one
            parent, _, matrix = name.removesuffix("_bias").rpartition(".")
            each = [self._module(f"{parent}.{expert}.{matrix}") for expert in range(shape[0])]
            if each[0].has("bias"):
                return torch.stack([one.take("bias", shape[1]) for one in each])
        return tensors.take("weight", *shape)

    def linear(self, module: str) -> LinearWeights:
        """A linear module's weights, also where the checkpoint has it fused with others."""
        if module not in self._split:
            holder = self._holders.get(module, module)
            members, start = modules.unfused(holder), 0
            outputs = sum(self._shapes[member][0] for member in members)
            tensors = self._module(holder)
            weight = self._read(tensors, outputs, self._shapes[module][1])
            bias = tensors.take("bias", outputs) if module in self._biases else None
            self._take_zero_bias(tensors, outputs)
            for member in members:
                rows = slice(start, start := start + self._shapes[member][0])
                self._split[member] = LinearWeights(
                    weight.outputs(rows), None if bias is None else bias[rows]
                )
        return self._split.pop(module)

    def experts(self, name: str) -> Iterator[Weight]:
        """Each expert's [outputs, inputs] of a stacked parameter, read as it is asked for."""
        (count, outputs, inputs), tensors = self._shapes[name], self._module(name)
        parent, _, matrix = name.rpartition(".")
        first = f"{parent}.0.{matrix}"
        if not self._modules.keys().isdisjoint([first, *modules.unfused(first)]):
            return (self._one_expert(name, f"{parent}.{e}.{matrix}") for e in range(count))
        if self._is_quantised(tensors):
            return self._quantised_stack(name, StackedTensors(tensors, count))
        # Qwen3-VL's files are either way round, and transformers goes by the shape too.
        turned = outputs != inputs and tensors.peek("weight").shape[1:] == (inputs, outputs)
        if turned or name in self._transposed:
            return map(DenseWeight, tensors.take("weight", count, inputs, outputs).mT)
        return map(DenseWeight, tensors.take("weight", count, outputs, inputs))

    def finish(self) -> None:
        """Raises if any tensor was not read, unless transformers passes over it too."""
        left = (m for m in self._modules.values() if m.unread and not self._is_spare(m.module))
        if unread := sorted(f"{m.module}.{name}" for m in left for name in m.unread):
            names = ", ".join(unread[:3])
            raise ModelError(f"the checkpoint has tensors that its config does not use: {names}")

    def _module(self, name: str) -> ModuleTensors:
        return self._modules.get(name) or ModuleTensors(name, self._settings)

    def _is_quantised(self, tensors: Tensors) -> bool:
        return self._format is not None and tensors.has(self._format.marker)

    def _read(self, tensors: Tensors, outputs: int, inputs: int) -> Weight:
        if self._format and self._is_quantised(tensors):
            return self._format.read(tensors, outputs, inputs)
        return DenseWeight(tensors.take("weight", outputs, inputs))

    def _take_zero_bias(self, tensors: Tensors, outputs: int) -> None:
        """AutoGPTQ writes a bias of zeros for a layer that has none."""
        if self._format and tensors.has("bias") and tensors.take("bias", outputs).any():
            raise ModelError(f"{tensors.module} has a bias, and its config gives it none.")

    def _one_expert(self, name: str, module: str) -> Weight:
        """One that has tensors of its own. gpt-oss's gate and up alternate, so must be one."""
        _, outputs, inputs = self._shapes[name]
        whole = module in self._modules or name in self._transposed
        parts = [self._module(part) for part in ([module] if whole else modules.unfused(module))]
        weights = [self._read(part, outputs // len(parts), inputs) for part in parts]
        if f"{name}_bias" not in self._shapes:
            for part in parts:
                self._take_zero_bias(part, outputs // len(parts))
        if (joined := join([LinearWeights(weight) for weight in weights])) is None:
            raise ModelError(
                f"{parts[0].module} and {parts[1].module} are quantised in different ways, and an "
                "expert's two must be alike."
            )
        return joined.weight

    def _quantised_stack(self, name: str, tensors: StackedTensors) -> Iterator[Weight]:
        count, outputs, inputs = self._shapes[name]
        if name in self._transposed and not tensors.has("weight_blocks"):
            raise ModelError(
                f"{name} is quantised, and nothing says whether its inputs or its outputs come "
                "first. Use the model in MXFP4, or its unquantised version."
            )
        for expert in range(count):
            tensors.expert = expert
            yield self._read(tensors, outputs, inputs)

    def _is_spare(self, module: str) -> bool:
        if not (found := _LAYER.fullmatch(module)):
            return _NOT_FOR_TEXT.match(module) is not None
        layer = f"layers.{found[1]}"
        if int(found[1]) >= self._layers:  # GLM keeps its multi-token prediction there
            return f"{layer}.eh_proj" in self._modules
        attention = {part for part in "qk" if f"{layer}.self_attn.{part}_proj" in self._shapes}
        return attention == {"q"} and _KEYS_AND_VALUES.fullmatch(found[2]) is not None  # shared KV
