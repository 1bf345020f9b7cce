"""Finds an architecture's modules by building transformers' class on the meta device.

It needs only config.json, allocates no weights and runs no remote code.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from lorafleet_adapters.modules import EMBEDDING, HEAD, canonical, is_other_modality
from lorafleet_server.models.spec import ModelError, ModelSpec

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# For models with no limit on positions, such as Bloom and Mamba. The default is vLLM's.
_DEFAULT_CONTEXT, _LONGEST_CONTEXT = 2048, 1 << 20


def read_config(folder: Path) -> Any:
    """Returns transformers' config for the model in `folder`."""
    with _explain_failure():
        return eager(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))


def eager(config: Any) -> Any:
    """Drops any kernels that a config names: they may be missing, or a Hub repository's code."""
    config._attn_implementation = config._experts_implementation = "eager"
    return config


def auto_class(config: Any) -> Any:
    """Returns the auto class that loads this model for generating text."""
    named = (config.architectures or [config.model_type])[0]
    # BART and its like map to their decoder alone, which is not the model that was saved.
    if not (config.is_encoder_decoder and named.endswith("ForConditionalGeneration")):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise ModelError(
        f"the architecture {named} (model_type {config.model_type}) is not supported: it is not a "
        f"causal language model in transformers {transformers.__version__}."
    )


def build(config: Any, model_class: Any = None) -> Any:
    """Builds the model on the meta device, as `model_class` or else as its auto class does."""
    constructor = model_class or auto_class(config).from_config
    with _explain_failure(), torch.device("meta"):
        return constructor(config)


def spec_of(model: Any) -> ModelSpec:
    """Lists the modules and parameters that text passes through, by canonical name."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not _has_weight(head) or not _has_weight(embedding):
        raise ModelError(
            f"{type(model).__name__} lacks a single embedding or head, so it generates no text."
        )
    modules = _weighted_modules(model, {embedding: EMBEDDING, head: HEAD})
    linears: dict[str, list[int]] = {}
    other_weights: dict[str, list[int]] = {}
    parameters: dict[str, list[int]] = {}
    paths, biases, transposed = {}, [], []
    for path, module in model.named_modules():
        if is_other_modality(path):
            continue
        is_linear = isinstance(module, nn.Linear | Conv1D)
        for attribute, tensor in _own_tensors(module).items():
            if attribute == "bias" and is_linear:
                biases.append(modules[module])
                continue
            if attribute == "weight":
                name, shapes = modules[module], linears if is_linear else other_weights
                paths[name] = path
            else:
                own_path = f"{path}.{attribute}".removeprefix(".")
                name, shapes = canonical(own_path), parameters
                paths[name] = own_path
            shapes[name] = shape = list(tensor.shape)
            stacked = tensor.dim() == 3 and getattr(module, "is_transposed", False)
            if stacked or isinstance(module, Conv1D):
                shape[-2:] = shape[-1], shape[-2]
                transposed.append(name)
    if HEAD not in linears:
        raise ModelError(f"the head of {type(model).__name__} is not a linear layer.")
    default_context, longest_context = _context(model.config.get_text_config())
    return ModelSpec(
        vocab_size=linears[HEAD][0],
        default_context=default_context,
        longest_context=longest_context,
        checkpoint_dtype=str(model.config.dtype).removeprefix("torch."),
        linears=linears,
        other_weights=other_weights,
        biases=biases,
        tied_head=head.weight is embedding.weight,
        parameters=parameters,
        transposed=transposed,
        paths=paths,
        aliases=_aliases(model, paths, parameters),
    )


def holder(model: Any, spec: ModelSpec, name: str) -> tuple[Any, str]:
    """Returns the module that holds the tensor with this canonical name, and its attribute."""
    path, attribute = spec.paths[name], "weight"
    if name in spec.parameters:
        path, _, attribute = path.rpartition(".")
    return model.get_submodule(path), attribute


def own_dtype(model: Any, path: str) -> torch.dtype | None:
    """fp32 for a tensor that the class keeps so in every dtype, such as a router's bias."""
    kept = model._keep_in_fp32_modules_strict or ()
    return torch.float32 if any(part in path for part in kept) else None


def _has_weight(module: Any) -> bool:
    return isinstance(getattr(module, "weight", None), torch.Tensor)


def _weighted_modules(model: Any, ends: Mapping[nn.Module, str]) -> dict[nn.Module, str]:
    """Names each module that has a weight. One whose canonical name is taken keeps its path."""
    names, taken = dict(ends), set(ends.values())
    for path, module in model.named_modules():
        if _has_weight(module) and module not in names:
            name = canonical(path)
            names[module] = name = path if name in taken else name
            taken.add(name)
    return names


def _own_tensors(module: Any) -> dict[str, torch.Tensor]:
    """Its weight, and the floating-point tensors that it saves, in the order of registration."""
    tensors = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    for attribute, buffer in module.named_buffers(recurse=False):
        if buffer.is_floating_point() and attribute not in module._non_persistent_buffers_set:
            tensors[attribute] = buffer
    return tensors | ({"weight": module.weight} if _has_weight(module) else {})


def _aliases(model: Any, paths: Mapping[str, str], parameters: Mapping[str, Any]) -> dict[str, str]:
    """Other paths that an adapter may use for a module, each with the module's canonical name.

    transformers renames some modules as it loads a checkpoint, and adapters from its earlier
    releases have the checkpoint's names. A module that is shared is saved under each of its paths.
    """
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]
    backwards: list[Any] = [one.reverse_transform() for one in reversed(renamings)]
    places: dict[nn.Module, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        places.setdefault(module, []).append(path)

    aliases = {}
    for name, path in paths.items():
        ending = "" if name in parameters else ".weight"
        key = path + ending
        module_path, _, attribute = key.rpartition(".")
        keys = [f"{place}.{attribute}" for place in places[model.get_submodule(module_path)][1:]]
        former, _ = rename_source_key(key, backwards, [])
        # A converter changes the values too, so the former layer is not this one.
        if rename_source_key(former, renamings, converters) == (key, None):
            keys.append(former)
        for other in (canonical(k.removesuffix(ending)) for k in keys if k.endswith(ending)):
            if other not in paths and other != canonical(path):
                aliases[other] = name
    return aliases


def _context(config: Any) -> tuple[int, int]:
    """The context that the config states, and the longest that its rotary scaling reaches."""
    stated = (getattr(config, field, None) for field in _CONTEXT_FIELDS)
    default = next((length for length in stated if length and length > 0), None)
    if default is None:
        return _DEFAULT_CONTEXT, _LONGEST_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [one for one in rope.values() if isinstance(one, dict)] or [rope]
    reaches = (
        int((one.get("original_max_position_embeddings") or default) * (one.get("factor") or 1))
        for one in by_layer_type
        if one.get("rope_type") not in ("default", "llama3")
    )
    return default, max([default, *reaches])


@contextlib.contextmanager
def _explain_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a config's or a model's constructor may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"transformers {transformers.__version__} cannot build it without remote code: {cause}"
        ) from error
