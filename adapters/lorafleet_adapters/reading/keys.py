"""What a tensor's key means, as PEFT, MLX and the wrappers around them spell it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from lorafleet_adapters.artifact import (
    BIAS,
    LOW_RANK_A,
    LOW_RANK_B,
    LOW_RANK_BIAS,
    MAGNITUDE,
    REPLACE,
    ROWS,
)
from lorafleet_adapters.refusal import invalid, unsupported

# torch.compile, FSDP and activation checkpointing, anywhere; DDP and PEFT, once or more, in front.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"^(module\.|base_model\.model\.)*")
_NAME = r"(\.(?!weight$|bias$)[^.]+)?"  # the adapter's own, which hand-written savers leave in
_ENDINGS = [  # the first match wins
    (re.compile(rf"\.{ending}$"), part)
    for ending, part in {
        rf"lora_A{_NAME}\.weight": LOW_RANK_A,
        rf"lora_B{_NAME}\.weight": LOW_RANK_B,
        rf"lora_B{_NAME}\.bias": LOW_RANK_BIAS,
        rf"lora_embedding_A{_NAME}": LOW_RANK_A,
        rf"lora_embedding_B{_NAME}": LOW_RANK_B,
        rf"lora_magnitude_vector{_NAME}(\.weight)?": MAGNITUDE,
        rf"token_adapter\.trainable_tokens_delta{_NAME}": ROWS,
        "lora_a": LOW_RANK_A,
        "lora_b": LOW_RANK_B,
        "m": MAGNITUDE,
        "weight": REPLACE,
        "bias": BIAS,
    }.items()
]
_BASE_COPY = re.compile(r"\.(token_adapter|base_layer|original_module)(?![^.])")
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default|\.(?!\w+_proj$|\w*norm$)[^.]+$)?(?![^.])")
_CLASSIFIER_HEADS = {"score", "classifier", "qa_outputs", "v_head"}


class Copy(Enum):
    """Which of a wrapped module's weights a key names: the base's, or `modules_to_save`'s copy."""

    BASE = auto()
    TRAINED = auto()


@dataclass(frozen=True)
class Key:
    """The meaning of one key in an adapter's weights file."""

    path: str  # the module's or the parameter's, in the class that it was trained in
    part: str
    copy: Copy | None
    depth: int  # how many of PEFT's wrappers lie around the one that has this tensor
    transposed: bool  # as MLX saves a pair
    is_embedding: bool  # whether it is one of an embedding's pair


def unwrapped(key: str) -> str:
    """Removes what PEFT, torch.compile, FSDP and DDP add to a key."""
    return _PREFIXES.sub("", _WRAPPERS.sub("", key))


def parse(key: str, is_parameter: Callable[[str], bool] = lambda _: False) -> Key:
    """Parses a key, or refuses it. `is_parameter` knows the paths of the base's bare parameters."""
    bare = unwrapped(key)
    if bare.partition(".")[0] in _CLASSIFIER_HEADS:
        what = f"{key} is a classifier's or a reward model's head"
        raise unsupported(what, "Only adapters that generate text can be served.")
    holder, dot, attribute = bare.rpartition(".")
    holder, copy, depth = _without_copy(holder)
    if is_parameter(path := holder + dot + attribute):
        return Key(path, REPLACE, copy, depth, transposed=False, is_embedding=False)
    for ending, part in _ENDINGS:
        path, found = ending.subn("", bare)
        if found and ".lora_" not in path:
            path, copy, depth = _without_copy(path)
            transposed = bare.endswith((".lora_a", ".lora_b"))
            return Key(path, part, copy, depth, transposed, ".lora_embedding_" in bare)
    raise invalid(
        f"{key} is not a key that PEFT loads; they look like "
        "base_model.model.<module>.lora_A.weight. Save the adapter with PEFT's save_pretrained."
    )


def _without_copy(path: str) -> tuple[str, Copy | None, int]:
    path, depth = _BASE_COPY.subn("", path)
    path, trained = _TRAINED_COPY.subn("", path)
    return path, Copy.TRAINED if trained else Copy.BASE if depth else None, depth
