"""What a tensor's key means, as PEFT, MLX and the wrappers around them spell it."""

import re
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
_OWN_COPY = re.compile(r"\.modules_to_save(\.default|\.(?!\w+_proj$|\w*norm$)[^.]+$)?(?![^.])")
_CLASSIFIER_HEADS = {"score", "classifier", "qa_outputs", "v_head"}


class Copy(Enum):
    """PEFT saves the base's weight from under a wrapper, and a trained copy beside it."""

    BASE = auto()
    OWN = auto()


@dataclass(frozen=True)
class Key:
    path: str  # the module's, in the class that it was trained in
    part: str
    copy: Copy | None
    transposed: bool


def unwrapped(key: str) -> str:
    return _PREFIXES.sub("", _WRAPPERS.sub("", key))


def parse(key: str) -> Key:
    bare = unwrapped(key)
    if bare.partition(".")[0] in _CLASSIFIER_HEADS:
        what = f"{key} is a classifier's or a reward model's head"
        raise unsupported(what, "Only adapters that generate text can be served.")
    for ending, part in _ENDINGS:
        path, found = ending.subn("", bare)
        if found and ".lora_" not in path:
            path, base = _BASE_COPY.subn("", path)
            path, own = _OWN_COPY.subn("", path)
            copy = Copy.OWN if own else Copy.BASE if base else None
            return Key(path, part, copy, transposed=bare.endswith((".lora_a", ".lora_b")))
    raise invalid(
        f"{key} is not a key that PEFT loads; they look like "
        "base_model.model.<module>.lora_A.weight. Save the adapter with PEFT's save_pretrained."
    )
