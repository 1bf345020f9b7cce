"""A saved adapter and a base's description give the artifact's contents, or a refusal."""

import re
from pathlib import Path

import numpy as np

from lorafleet_adapters import modules
from lorafleet_adapters.artifact import BIAS, LOW_RANK_A, LOW_RANK_B, REPLACE, ROWS, Contents, Parts
from lorafleet_adapters.base import BaseDescription, Mismatch
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading import beside, config, keys, saved, tokenizer, weights
from lorafleet_adapters.reading.config import LoraConfig
from lorafleet_adapters.reading.saved import USE_ITS_CONFIG, Saved
from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import Reason, Refusal, invalid
from lorafleet_adapters.shapes import check_shapes
from lorafleet_adapters.sources.files import CONFIG, weights_in
from lorafleet_adapters.validation import lineage, vllm, vocabulary
from lorafleet_adapters.validation.stored import Stored
from lorafleet_adapters.validation.summary import Summary, summarise


def validate(
    folder: Path, base: BaseDescription, stored: Stored | None = None
) -> tuple[Contents, Summary]:
    """With `stored`, the weights are those of an earlier artifact, and `folder` has none."""
    layers = len({number[0] for name in base.linears if (number := re.search(r"\.\d+\.", name))})
    settings = config.parse(read_object(folder / CONFIG), layers, base.tied_head)
    warnings = list(settings.warnings)
    found, left_out = ({}, None) if stored else _read(folder, settings, base)
    warnings += [left_out] if left_out else []
    like = next((s.path for module, s in found.items() if module != HEAD), "model.norm")
    try:
        parts, scales, size = stored.fit(base) if stored else _fit(found, settings, base)
        text = tokenizer.read(folder, base, size, warnings)
    except Mismatch as difference:
        named = settings.trained_on and f"The adapter names {settings.trained_on} as its base. "
        remedy = f"{named or ''}Serve it from a pool with the base it was trained on."
        raise Refusal(Reason.BASE_MODEL_MISMATCH, f"{difference} {base.name}. {remedy}") from None

    if base.vllm:
        ranks = {module: len(parts[module][LOW_RANK_A]) for module in scales}
        vllm.check_limits(ranks, text, base.vllm)
    paths = base.paths or {name: modules.spelled(name, like) for name in base.shapes()}
    _refuse_what_is_missing(parts, paths, settings)
    untouched = (m for m in (*base.linears, EMBEDDING) if m not in parts)
    if absent := [m for m in untouched if settings.targets(paths[m]) or settings.saves(paths[m])]:
        warnings.append(
            f"{len(absent)} targeted modules, such as {absent[0]}, have no tensors. They stay as "
            "in the base, as with PEFT."
        )
    if idle := _changes_nothing(parts, scales):
        warnings.append(idle)
    other_base = lineage.other_base(folder, base)
    if doubt := other_base or lineage.other_name(settings.trained_on, base):
        warnings.append(doubt)
    contents = Contents(parts, scales, None if size == base.vocab_size else size, text)
    return contents, summarise(contents, settings.use_rslora, warnings, other_base, left_out)


def _read(
    folder: Path, settings: LoraConfig, base: BaseDescription
) -> tuple[dict[str, Saved], str | None]:
    """The tensors by module, and a warning if some are left out."""
    path = weights_in(folder)
    tensors = weights.read(path)
    unused = [key for key in tensors if modules.is_other_modality(keys.unwrapped(key))]
    left_out = None
    if unused:
        left_out = (
            f"{len(unused)} tensors for images or audio, such as {unused[0]}, are left out. They "
            "do not affect text."
        )
    for key in {*unused, *filter(modules.is_rotary_constant, tensors)}:
        del tensors[key]
    found = saved.gather(tensors, settings, base)
    for module, one in found.items():
        saved.check_pairs(module, one)
        saved.name_rows(module, one, settings)
    if not any(LOW_RANK_A in one.parts for one in found.values()):
        raise invalid(
            f"{path.name} holds no LoRA matrices for the language model. Save the adapter, not "
            "the whole or the merged model."
        )
    beside.refuse_left_out(folder, found, base)
    return found, left_out


def _fit(
    found: dict[str, Saved], settings: LoraConfig, base: BaseDescription
) -> tuple[dict[str, Parts], dict[str, float], int]:
    """Parts and scales by the base's modules, and the vocabulary's size."""
    if base.tied_head:
        vocabulary.tie(found, settings)
    whole = {module: s.parts | s.own for module, s in found.items() if s.parts or s.own}
    if base.vllm:
        vllm.check_parts(whole)
    size = vocabulary.size_of(whole, base)
    shapes = base.shapes()
    shapes |= {module: [size, shapes[module][1]] for module in (EMBEDDING, HEAD)}

    parts: dict[str, Parts] = {}
    for module, tensors in whole.items():
        members = base.members(module)
        if not set(members) <= set(shapes):
            raise Mismatch(f"this adapter changes {found[module].path}, which is not in")
        if BIAS in tensors and members[0] not in base.biases:
            raise Mismatch(f"this adapter trains a bias of {module}, which has none in")
        ends = np.cumsum([shapes[member][0] for member in members]).tolist()
        found_shapes = {part: tensor.shape for part, tensor in tensors.items()}
        check_shapes(module, found_shapes, [ends[-1], *shapes[members[0]][1:]])
        for member, start, end in zip(members, [0, *ends], ends, strict=False):
            if member in parts:
                raise invalid(f"{member} is given twice, on its own and fused. Save one adapter.")
            # The parts of a fused layer share its A, and each has its own rows of all else.
            parts[member] = {
                part: tensor if part == LOW_RANK_A or member == module else tensor[start:end]
                for part, tensor in tensors.items()
            }
    vocabulary.check_new_rows(parts, size, base)
    scales: dict[str, float] = {}
    for module in (module for module in whole if LOW_RANK_A in whole[module]):
        scale = saved.scale_of(module, found[module], settings)
        scales |= dict.fromkeys(base.members(module), scale)
    return parts, scales, size


def _changes_nothing(parts: dict[str, Parts], scales: dict[str, float]) -> str | None:
    """Only a warning, since the first step of a reinforcement learning run is such an adapter."""
    for module, scale in scales.items():
        if scale and parts[module][LOW_RANK_A].any() and parts[module][LOW_RANK_B].any():
            return None
    cause = (
        "lora_B or lora_A is all zeros in every module"
        if any(scales.values())
        else "lora_alpha is 0"
    )
    if all(set(tensors) == {LOW_RANK_A, LOW_RANK_B} for tensors in parts.values()):
        return f"it changes nothing, and answers with the base's weights: {cause}. Was it trained?"
    return f"its LoRA matrices change nothing, so only its other tensors can: {cause}."


def _refuse_what_is_missing(
    parts: dict[str, Parts], paths: dict[str, str], settings: LoraConfig
) -> None:
    for module, path in paths.items():
        if modules.may_be_fused(module):  # and then PEFT found nothing of that name to train
            continue
        for part, promised, field in (
            (REPLACE, settings.saves(path), "modules_to_save"),
            (ROWS, settings.trained_tokens(path), "trainable_token_indices"),
        ):
            if promised and part not in parts.get(module, {}):
                raise invalid(f"{field} names {module}, which has no tensor. {USE_ITS_CONFIG}")
