"""An adapter's tensors, grouped by the base's modules and checked against its config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorafleet_adapters import modules
from lorafleet_adapters.artifact import (
    BIAS,
    LOW_RANK_A,
    LOW_RANK_B,
    LOW_RANK_BIAS,
    MAGNITUDE,
    REPLACE,
    ROW_IDS,
    ROWS,
    Parts,
    rank_of,
)
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading import keys
from lorafleet_adapters.reading.config import LoraConfig
from lorafleet_adapters.reading.keys import Copy, Key
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.sources.files import CONFIG

USE_ITS_CONFIG = f"Use the {CONFIG} that was saved with these weights."

_LORA_PARTS = {LOW_RANK_A, LOW_RANK_B, LOW_RANK_BIAS, MAGNITUDE}
_LORA_VARIANTS = {MAGNITUDE: "DoRA's magnitude", LOW_RANK_BIAS: "a bias on lora_B"}


@dataclass
class ModuleTensors:
    """What an adapter's file holds for one of the base's modules or parameters."""

    path: str  # as the file has it
    parts: Parts = field(default_factory=dict)  # a weight or a bias here replaces the base's
    trained_copy: Parts = field(default_factory=dict)  # from `modules_to_save`
    parameter: str | None = None  # its path in `target_parameters`, if its LoRA is from there
    is_embedding: bool = False  # whether its LoRA was saved as an embedding's
    scale: float | None = None  # if it was put together from pairs that were checked one by one

    @property
    def effective(self) -> Parts:
        """The tensors that PEFT computes with: a trained copy hides the base's weight."""
        return self.parts | self.trained_copy


def group_by_module(
    tensors: Mapping[str, NDArray[Any]], config: LoraConfig, base: BaseDescription
) -> dict[str, ModuleTensors]:
    """Groups the file's tensors by canonical name, which may be a fused layer's."""
    found: dict[str, ModuleTensors] = {}
    for text, tensor in sorted(tensors.items()):
        key = keys.parse(text, base.has_parameter_at)
        module, parameter = _target_of(key, config, base)
        saved = found.setdefault(module, ModuleTensors(key.path))
        saved.parameter = saved.parameter or parameter
        saved.is_embedding |= key.is_embedding
        is_trained_copy = (
            key.part in (REPLACE, BIAS)
            and key.copy != Copy.BASE
            and config.saves(base.holder_path(module, key.path))
        )
        if key.copy == Copy.TRAINED and not is_trained_copy:
            problem = f"{text} is not among the config's modules_to_save."
            raise invalid(f"{problem}{config.hint()} {USE_ITS_CONFIG}")
        # MLX transposes a linear's pair, but not its experts'.
        tensor = tensor.T if key.transposed and tensor.ndim == 2 else tensor
        parts = saved.trained_copy if is_trained_copy else saved.parts
        first = parts.setdefault(key.part, tensor)
        if first is not tensor and not np.array_equal(first, tensor):
            raise invalid(
                f"{text} is a second copy of that weight, with other values. Save one adapter, "
                "with PEFT's save_pretrained."
            )
    return found


def _target_of(key: Key, config: LoraConfig, base: BaseDescription) -> tuple[str, str | None]:
    """The canonical name that a tensor belongs to, and its path in `target_parameters`, if any.

    A key names only the module that holds a targeted parameter. PEFT wraps that module once for
    each, in the module's own order, so the count of `base_layer` in the key tells them apart.
    """
    module = base.module_at(key.path)
    if key.part not in _LORA_PARTS:
        return module, None
    held, targeted = base.tensors_at(key.path), []
    if config.fields.target_parameters:
        for attribute, name in held.items():
            paths = (f"{path}.{attribute}" for path in _spellings(module, key.path, base))
            if path := next(filter(config.targets_parameter, paths), None):
                targeted.append((name, path))
    if key.depth < len(targeted):
        return targeted[-1 - key.depth]
    if targeted or "weight" not in held:
        raise invalid(
            f"{key.path} has LoRA matrices for a parameter that target_parameters in {CONFIG} does "
            f"not name, so they would be left out.{config.hint()} {USE_ITS_CONFIG}"
        )
    if config.fields.target_parameters:  # keep the pairs apart, for a base that lacks the module
        module += ".base_layer" * key.depth
    return module, None


def _spellings(module: str, path: str, base: BaseDescription) -> list[str]:
    """A tool may have moved the keys to another class's paths, and left the config as it was."""
    classes = ("model.norm", "model.language_model.norm", "language_model.model.norm")
    return [path, base.paths.get(module, path), *(modules.path_of(module, c) for c in classes)]


def move_tinkers_head(found: dict[str, ModuleTensors], base: BaseDescription) -> None:
    """On a tied base, Tinker's export gives the head's pair the embedding's name. Undoes that."""
    saved, (tokens, hidden) = found.get(EMBEDDING), base.linears[HEAD]
    if not saved or saved.is_embedding or saved.parameter or HEAD in found or tokens == hidden:
        return
    is_pair = saved.effective.keys() == {LOW_RANK_A, LOW_RANK_B}
    if is_pair and saved.parts[LOW_RANK_A].shape[1:] == (hidden,):
        found[HEAD] = found.pop(EMBEDDING)


def check_pair(module: str, saved: ModuleTensors, base: BaseDescription) -> None:
    """Checks that a module with any LoRA tensor has both matrices, of one rank."""
    if not _LORA_PARTS & set(saved.parts):
        return
    for part, name in ((LOW_RANK_A, "lora_A"), (LOW_RANK_B, "lora_B")):
        if part not in saved.parts:
            raise invalid(f"{module} has no {name} to go with its other tensors. Save it again.")
        # Unsloth may keep the experts apart in B, as (out, experts, rank).
        apart = part == LOW_RANK_B and len(base.parameters.get(module, ())) == 3 and saved.parameter
        if saved.parts[part].ndim not in ((2, 3) if apart else (2,)):
            if len(base.other_weights.get(module, ())) > 2:
                raise unsupported(f"{module} has LoRA on a convolution")
            shape = list(saved.parts[part].shape)
            raise invalid(f"{module}'s {name} has shape {shape}, and is no matrix.")
    a, b = len(saved.parts[LOW_RANK_A]), math.prod(saved.parts[LOW_RANK_B].shape[1:])
    if a != b:
        raise invalid(f"{module} has rank {a} in lora_A, and {b} in lora_B. Save it again.")
    if module != EMBEDDING and (saved.parameter or module in base.other_weights):
        for part in _LORA_VARIANTS.keys() & saved.parts.keys():
            raise unsupported(f"{module} is not a linear layer, and has {_LORA_VARIANTS[part]}")


def add_token_ids(module: str, saved: ModuleTensors, config: LoraConfig) -> None:
    """Gives trainable tokens their ids, which only the config has."""
    if ROWS not in saved.parts:
        return
    ids, values = config.trained_tokens(saved.path), saved.parts[ROWS]
    # After a resize, a tied head's copy is saved too, and the config names only the embedding.
    if module in (EMBEDDING, HEAD) and not ids:
        ids = config.trained_tokens(config.embedding_path)
    if values.shape[:-1] != (len(ids),):
        raise invalid(
            f"{module} has trained tokens of shape {list(values.shape)}, and "
            f"trainable_token_indices lists {len(ids)} for it. {USE_ITS_CONFIG}"
        )
    # Sorted by id. Of an id that is listed twice, the last row counts.
    last = dict(sorted({token: place for place, token in enumerate(ids)}.items()))
    saved.parts |= {ROW_IDS: np.array(list(last), np.int64), ROWS: values[list(last.values())]}


def orient(module: str, saved: ModuleTensors, base: BaseDescription) -> None:
    """Transposes, in place, what the file holds the other way round from the artifact."""
    stored_transposed = module in base.transposed
    for parts in (saved.parts, saved.trained_copy):
        if stored_transposed and REPLACE in parts and parts[REPLACE].ndim > 1:
            parts[REPLACE] = parts[REPLACE].swapaxes(-1, -2)
    if saved.parameter:  # whose BA has the shape of the weight as it is stored
        exchange = stored_transposed or module == EMBEDDING
    else:  # the artifact has only the token embedding's pair as that of a layer on one-hot inputs
        exchange = saved.is_embedding and module != EMBEDDING and module in base.other_weights
    if exchange and saved.parts[LOW_RANK_A].ndim == 2:
        a, b = saved.parts[LOW_RANK_A], saved.parts[LOW_RANK_B]
        saved.parts |= {LOW_RANK_A: b.T, LOW_RANK_B: a.T}


def scale_of(
    module: str,
    saved: ModuleTensors,
    config: LoraConfig,
    base: BaseDescription,
    implied: bool = False,
) -> float:
    """The scale of a module's LoRA. Refuses whatever PEFT would leave out or make up.

    With `implied`, the config targets something that holds the module.
    """
    if saved.scale is not None:
        return saved.scale
    path = saved.parameter
    if path is None and not config.excludes(saved.path):
        targeted = filter(config.targets, _spellings(module, saved.path, base))
        path = next(targeted, saved.path if implied else None)
    if path is None:
        raise invalid(
            f"{module} has LoRA matrices, but {CONFIG} does not target it, so they would be left "
            f"out.{config.hint()} {USE_ITS_CONFIG}"
        )
    # A head that is kept tied has the embedding's matrices, and the scale of its own rank.
    ranked = (path, config.embedding_path) if module == HEAD and config.keeps_tie else (path,)
    if (rank := rank_of(saved.parts)) not in map(config.rank, ranked):
        raise invalid(
            f"{module} has rank {rank} in its tensors, and {config.rank(path)} in {CONFIG}."
            f"{config.hint()} {USE_ITS_CONFIG}"
        )
    asked = {MAGNITUDE: config.fields.use_dora, LOW_RANK_BIAS: config.fields.lora_bias}
    for part, feature in _LORA_VARIANTS.items():
        if asked[part] != (part in saved.parts):
            has, asks = ("lacks", "asks") if asked[part] else ("has", "does not ask")
            raise invalid(f"{module} {has} {feature}, which {CONFIG} {asks} for. {USE_ITS_CONFIG}")
    return config.scale(path)
