"""A saved adapter and a base's description give the artifact's contents, or a refusal."""

from dataclasses import dataclass
from pathlib import Path

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B, REPLACE, Contents, Shape
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.reading import config, tokenizer, weights
from lorafleet_adapters.reading.config import LoraConfig
from lorafleet_adapters.reading.text import read_object
from lorafleet_adapters.refusal import Reason, Refusal, invalid, printable, unsupported
from lorafleet_adapters.sources.files import CONFIG, WEIGHTS

_VOCABULARY_SIZED = ("lm_head", "embed_tokens")


@dataclass(frozen=True)
class Validated:
    contents: Contents
    rank: int  # the largest of any module
    warnings: list[str]


def validate(folder: Path, base: BaseDescription) -> Validated:
    settings = config.parse(read_object(folder / CONFIG))
    saved = weights.read(folder / WEIGHTS)
    modules = {_path_of(module): module for module in (*base.linears, *base.other_weights)}
    shapes: dict[str, dict[str, Shape]] = {}
    for (path, part), tensor in saved.items():
        shapes.setdefault(path, {})[part] = tensor.shape

    scales = {}
    for path, parts in shapes.items():
        if path not in modules:
            raise _mismatch(f"this adapter changes {path}, which is not in", base, settings)
        if REPLACE in parts:
            _check_saved_copy(modules[path], parts[REPLACE], base)
        if LOW_RANK_A in parts or LOW_RANK_B in parts:
            _check_low_rank(modules[path], parts, base, settings)
            scales[modules[path]] = settings.scale(path)
    if not scales:
        raise invalid(f"{WEIGHTS} holds no LoRA matrices. Save the adapter, not the model.")
    tokenizer.check(folder, base)

    warnings = list(settings.warnings)
    if absent := [m for m in base.linears if m not in scales and settings.targets(_path_of(m))]:
        warnings.append(
            f"{len(absent)} targeted modules, such as {absent[0]}, have no tensors. They stay as "
            "in the base, as with PEFT."
        )
    tensors = {(modules[path], part): tensor for (path, part), tensor in saved.items()}
    rank = max(settings.rank(_path_of(module)) for module in scales)
    return Validated(Contents(tensors, scales), rank, [printable(text) for text in warnings])


def _path_of(module: str) -> str:
    return module if module == "lm_head" else f"model.{module}"


def _check_low_rank(
    module: str, parts: dict[str, Shape], base: BaseDescription, settings: LoraConfig
) -> None:
    if module not in base.linears:
        raise unsupported(f"this adapter has LoRA on {module}, a layer that is not linear")
    for part, name in ((LOW_RANK_A, "lora_A"), (LOW_RANK_B, "lora_B")):
        if part not in parts:
            raise invalid(f"{module} has no {name} to go with its other matrix. Save it again.")
        if len(parts[part]) != 2:
            raise invalid(f"{module}'s {name} has shape {list(parts[part])}, and is no matrix.")
    (rank, inputs), (outputs, b_rank) = parts[LOW_RANK_A], parts[LOW_RANK_B]
    base_outputs, base_inputs = base.linears[module]
    if inputs != base_inputs:
        difference = f"{module} takes {inputs} inputs in this adapter, and {base_inputs} in"
        raise _mismatch(difference, base, settings)
    if outputs != base_outputs:
        difference = f"{module} gives {outputs} outputs in this adapter, and {base_outputs} in"
        raise _mismatch(difference, base, settings)
    path, remedy = _path_of(module), f"Use the {CONFIG} that was saved with these weights."
    if not rank == b_rank == settings.rank(path):
        raise invalid(
            f"{module} has rank {rank} in lora_A, {b_rank} in lora_B, and {settings.rank(path)} "
            f"in {CONFIG}. {remedy}"
        )
    if not settings.targets(path):
        raise invalid(
            f"{module} has LoRA matrices, but {CONFIG} does not target it, so PEFT would leave "
            f"them out. {remedy}"
        )


def _check_saved_copy(module: str, shape: Shape, base: BaseDescription) -> None:
    """Only a pod can tell whether the copy equals the base's weight: it checks when it binds."""
    if module not in _VOCABULARY_SIZED:
        raise unsupported(f"this adapter replaces the whole of {module}")
    expected = (base.linears | base.other_weights)[module]
    if list(shape) != expected:
        raise unsupported(f"this adapter resizes {module} from {expected} to {list(shape)}")


def _mismatch(difference: str, base: BaseDescription, settings: LoraConfig) -> Refusal:
    named = f"The adapter names {settings.trained_on} as its base. " if settings.trained_on else ""
    return Refusal(
        Reason.BASE_MODEL_MISMATCH,
        f"{difference} {base.name}. {named}Serve it from a pool with the base it was trained on.",
    )
