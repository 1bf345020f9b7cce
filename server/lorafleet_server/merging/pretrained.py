"""Merges into a base with no native family. transformers loads it whole, and saves it again."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from lorafleet_adapters.modules import EMBEDDING, is_stack
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_server.lora.expert_pairs import is_interleaved
from lorafleet_server.merging.merger import Merger
from lorafleet_server.models.loading.weights import DenseWeight, LinearWeights
from lorafleet_server.models.spec import BaseFiles
from lorafleet_server.models.transformers import architecture
from lorafleet_server.models.transformers.load import load_pretrained


class PretrainedWriter:
    """Writes the model with its own class's `save_pretrained`, in the checkpoint's layout."""

    def __init__(self, base: BaseFiles, merger: Merger) -> None:
        self._spec = base.spec
        self._merger = merger
        saved_dtype = getattr(torch, base.spec.checkpoint_dtype, torch.float32)
        # Wide enough for both, so that a weight is rounded only once.
        self._model = load_pretrained(base, torch.promote_types(saved_dtype, merger.dtype))
        self.config = self._model.config

    def write_weights(self, output: Path, shard_bytes: int) -> None:
        """Writes the shards, and unties `config` if tensors that were shared now differ."""
        model = self._model
        shared = _shared_parameters(model)
        for name in self._spec.shapes():
            self._merge(name)
        if not self._tie_again(shared):
            for config in (self.config, self.config.get_text_config()):
                config.tie_word_embeddings = False
            if not self._tie_again(_shared_parameters(architecture.build(self.config))):
                raise Refusal(
                    Reason.UNSUPPORTED_FEATURE,
                    f"the adapter changes weights apart that {type(model).__name__} always "
                    "shares. Serve the adapter as it is.",
                )
        model.generation_config = GenerationConfig()  # the caller writes the adapter's
        model.save_pretrained(output, max_shard_size=shard_bytes)

    def _merge(self, name: str) -> None:
        spec, (module, attribute) = self._spec, architecture.holder(self._model, self._spec, name)
        stored = getattr(module, attribute).detach()
        weight = stored.mT if name in spec.transposed else stored
        if name in spec.linears or name == EMBEDDING:
            bias = module.bias if name in spec.biases else None
            weight, bias = self._merger.layer(name, LinearWeights(DenseWeight(weight), bias))
            if bias is not None:
                _set_tensor(module, "bias", bias)
        elif is_stack(name, weight.shape):
            experts = map(DenseWeight, weight)
            weight = self._merger.experts(name, experts, [*weight.shape], is_interleaved(module))
        else:
            dtype = architecture.own_dtype(self._model, spec.paths[name])
            weight = self._merger.parameter(name, weight, dtype)
        _set_tensor(module, attribute, weight.mT if name in spec.transposed else weight)

    def _tie_again(self, groups: list[list[str]]) -> bool:
        """Makes each group one parameter again, unless the values in any of them differ."""
        get = self._model.get_parameter
        if not all(torch.equal(get(first), get(key)) for first, *rest in groups for key in rest):
            return False
        for first, *rest in groups:
            for path, _, attribute in (key.rpartition(".") for key in rest):
                setattr(self._model.get_submodule(path), attribute, get(first))
        return True


def _shared_parameters(model: Any) -> list[list[str]]:
    """The keys of each parameter that has more than one."""
    keys: dict[Tensor, list[str]] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        keys.setdefault(parameter, []).append(key)
    return [group for group in keys.values() if len(group) > 1]


def _set_tensor(module: nn.Module, attribute: str, tensor: Tensor) -> None:
    """Gives the module a tensor of its own, which leaves any module that shared it as it was."""
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    tensor = tensor.contiguous()
    setattr(
        module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
    )
