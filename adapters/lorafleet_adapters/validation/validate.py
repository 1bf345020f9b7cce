"""Turns a saved adapter and a base's description into an artifact's contents, or refuses it."""

import re
from pathlib import Path

import numpy as np

from lorafleet_adapters import modules
from lorafleet_adapters.artifact import (
    BIAS,
    LOW_RANK_A,
    PAIR_PARTS,
    REPLACE,
    ROWS,
    Contents,
    Parts,
    pairs_in,
    rank_of,
)
from lorafleet_adapters.base import BaseDescription, Mismatch
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading import (
    extra_files,
    keys,
    packed_experts,
    separate_experts,
    split_layers,
    tensors,
    tokenizer,
    weights,
)
from lorafleet_adapters.reading.config import LoraConfig, parse
from lorafleet_adapters.reading.tensors import USE_ITS_CONFIG, ModuleTensors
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
    """Reads the adapter in `folder` for this base, or raises a `Refusal`.

    With `stored`, the weights are those of an earlier artifact, and `folder` has none.
    """
    config = parse(read_object(folder / CONFIG), _count_layers(base), base.tied_head, base.paths)
    if base.vllm:
        vllm.check_target_parameters(config.fields.target_parameters)
    warnings, trained_on = list(config.warnings), config.fields.base_model_name_or_path
    try:
        found, left_out = ({}, None) if stored else _read_weights(folder, config, base, warnings)
        parts, scales, vocab_size = (
            stored.fit(base) if stored else _fit_to_base(found, config, base)
        )
        text = tokenizer.read(folder, base, vocab_size, warnings)
    except Mismatch as difference:
        named = f"The adapter names {trained_on} as its base. " if trained_on else ""
        remedy = f"{named}Serve it from a pool with the base it was trained on."
        raise Refusal(
            Reason.BASE_MODEL_MISMATCH, f"{difference.naming(base.name)} {remedy}"
        ) from None

    if base.vllm:
        vllm.check_limits({module: rank_of(parts[module]) for module in scales}, text, base.vllm)
    paths = base.paths or _paths_as_trained(found, base)
    _refuse_missing_tensors(parts, paths, config, base)
    if HEAD in found and base.module_at(found[HEAD].path) == EMBEDDING:  # Tinker's name for it
        paths = {module: path for module, path in paths.items() if module != EMBEDDING}
    other_base = lineage.other_base(folder, base)
    doubts = (
        _warn_of_absent_targets(parts, paths, config, base),
        _warn_of_no_effect(parts, scales),
        other_base or lineage.other_name(trained_on, base),
    )
    warnings += filter(None, doubts)
    contents = Contents(parts, scales, None if vocab_size == base.vocab_size else vocab_size, text)
    rslora = config.fields.use_rslora
    return contents, summarise(contents, base, rslora, warnings, other_base, left_out)


def _count_layers(base: BaseDescription) -> int:
    return len({number[0] for name in base.linears if (number := re.search(r"\.\d+\.", name))})


def _paths_as_trained(found: dict[str, ModuleTensors], base: BaseDescription) -> dict[str, str]:
    """Each module's path in the class that the adapter was trained in, as its own keys show it."""
    example = next((saved.path for module, saved in found.items() if module != HEAD), "model.norm")
    return {name: modules.path_of(name, example) for name in base.shapes()}


def _read_weights(
    folder: Path, config: LoraConfig, base: BaseDescription, warnings: list[str]
) -> tuple[dict[str, ModuleTensors], str | None]:
    """The tensors by module, in the artifact's layout, and the warning if some are left out."""
    path = weights_in(folder)
    by_key = weights.read(path)
    unused = [key for key in by_key if modules.is_other_modality(keys.unwrapped(key))]
    left_out = None
    if unused:
        left_out = (
            f"{len(unused)} tensors for images or audio, such as {unused[0]}, are left out. They "
            "do not affect text."
        )
        warnings.append(left_out)
    for key in {*unused, *filter(modules.is_rotary_constant, by_key)}:
        del by_key[key]
    found = tensors.group_by_module(by_key, config, base)
    tensors.move_tinkers_head(found, base)
    warnings += separate_experts.gather(found, config, base)
    for module, saved in found.items():
        if saved.scale is None:
            tensors.check_pair(module, saved, base)
        tensors.add_token_ids(module, saved, config)
    if not any(pairs_in(saved.parts) for saved in found.values()):
        raise invalid(
            f"{path.name} holds no LoRA matrices for the language model. Save the adapter, not "
            "the whole or the merged model."
        )
    extra_files.refuse_trained_weights(folder, found, base)
    warnings += packed_experts.unpack(found, config, base)
    split_layers.join(found, config, base)
    for module, saved in found.items():
        tensors.orient(module, saved, base)
    return found, left_out


def _fit_to_base(
    found: dict[str, ModuleTensors], config: LoraConfig, base: BaseDescription
) -> tuple[dict[str, Parts], dict[str, float], int]:
    """Checks shapes and splits fused layers. Returns parts, scales and the vocabulary's size."""
    if base.tied_head:
        vocabulary.copy_tied_tensors(found, config)
    effective = {module: saved.effective for module, saved in found.items() if saved.effective}
    if base.vllm:
        vllm.check_parts(effective)
    size = vocabulary.size_of(effective, base)
    shapes = base.shapes()
    if size != base.vocab_size:
        shapes |= {module: [size, shapes[module][1]] for module in (EMBEDDING, HEAD)}

    parts: dict[str, Parts] = {}
    for module, own in effective.items():
        # A fused layer stays whole if the base has it so.
        members = [module] if module in shapes else modules.unfused(module)
        if not all(member in shapes for member in members):
            raise Mismatch.no_module(found[module].path)
        if BIAS in own and members[0] not in base.biases:
            raise Mismatch.no_bias(module)
        split = _split(module, own, {member: shapes[member] for member in members})
        if twice := split.keys() & parts.keys():
            raise invalid(f"{min(twice)} is given twice, on its own and fused. Save one adapter.")
        parts |= split
    vocabulary.check_resize(parts, size, base)
    scales: dict[str, float] = {}
    for module in (module for module in effective if pairs_in(effective[module])):
        scale = tensors.scale_of(module, found[module], config, base)
        scales |= dict.fromkeys([module] if module in shapes else modules.unfused(module), scale)
    return parts, scales, size


def _split(module: str, parts: Parts, members: dict[str, list[int]]) -> dict[str, Parts]:
    """Checks a module's shapes. The members of a fused layer share its A, and divide the rest."""
    found_shapes = {part: tensor.shape for part, tensor in parts.items()}
    if module in members:
        check_shapes(module, found_shapes, members[module])
        return {module: parts}
    ends = np.cumsum([shape[0] for shape in members.values()]).tolist()
    check_shapes(module, found_shapes, [ends[-1], *next(iter(members.values()))[1:]])
    return {
        member: {part: t if part == LOW_RANK_A else t[start:end] for part, t in parts.items()}
        for member, start, end in zip(members, [0, *ends], ends, strict=False)
    }


def _refuse_missing_tensors(
    parts: dict[str, Parts], paths: dict[str, str], config: LoraConfig, base: BaseDescription
) -> None:
    """Refuses a config that says a weight was trained, if the file has no tensor for it."""
    for module, path in paths.items():
        # If the trainer had the layer fused, PEFT found nothing of this name to train.
        if module in base.linears and modules.may_be_fused(module):
            continue
        for part, promised, field in (
            (REPLACE, config.saves(base.holder_path(module, path)), "modules_to_save"),
            (ROWS, config.trained_tokens(path), "trainable_token_indices"),
        ):
            if promised and part not in parts.get(module, {}):
                raise invalid(f"{field} names {module}, which has no tensor. {USE_ITS_CONFIG}")


def _warn_of_absent_targets(
    parts: dict[str, Parts], paths: dict[str, str], config: LoraConfig, base: BaseDescription
) -> str | None:
    def is_targeted(module: str, path: str) -> bool:
        if module in base.parameters:
            return config.targets_parameter(path)
        if module == HEAD and config.keeps_tie:  # it has tensors only if PEFT did tie them
            return False
        is_layer = module in base.linears or module == EMBEDDING
        by_module = is_layer and (config.targets(path) or config.saves(path))
        return by_module or config.targets_parameter(f"{path}.weight")

    absent = [m for m, path in paths.items() if m not in parts and is_targeted(m, path)]
    if not absent:
        return None
    return (
        f"{len(absent)} targeted modules, such as {absent[0]}, have no tensors. They stay as in "
        "the base, as with PEFT."
    )


def _warn_of_no_effect(parts: dict[str, Parts], scales: dict[str, float]) -> str | None:
    """Only a warning, since the first step of a reinforcement learning run is such an adapter."""
    for module, scale in scales.items():
        own = parts[module]
        if scale and any(own[a].any() and own[b].any() for a, b in pairs_in(own)):
            return None
    cause = (
        "lora_B or lora_A is all zeros in every module"
        if any(scales.values())
        else "lora_alpha is 0"
    )
    if all(set(own) <= PAIR_PARTS for own in parts.values()):
        return f"it changes nothing, and answers with the base's weights: {cause}. Was it trained?"
    return f"its LoRA matrices change nothing, so only its other tensors can: {cause}."
