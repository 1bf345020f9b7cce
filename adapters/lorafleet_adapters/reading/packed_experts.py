"""LoRA on stacked experts as `target_parameters` saves it: all experts packed in two matrices.

Releases of PEFT differ in which of the two takes the inputs, and Unsloth in the order of B's
columns. The keys show neither.
"""

import re
from collections.abc import Mapping
from typing import Any

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B
from lorafleet_adapters.base import BaseDescription, Mismatch
from lorafleet_adapters.reading import fields
from lorafleet_adapters.reading.config import LoraConfig
from lorafleet_adapters.reading.tensors import USE_ITS_CONFIG, ModuleTensors
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.sources.files import CONFIG

# An expert has every E-th column of B in PEFT's order, and consecutive ones in Unsloth's.
_PEFTS, _UNSLOTHS = "rank_major", "grouped_by_expert"
_LAYOUT, _DETAIL = "lora_B_layout", "unsloth_fused_expert_lora"
# The families that Unsloth trained in its own order, before it recorded which one it used.
_ONCE_IN_UNSLOTHS_ORDER = re.compile(
    r"_(deepseek_v3|ernie4_5(_vl)?_moe|gemma4|glm4_moe(_lite)?|gpt_oss|lfm2_moe|mixtral"
    r"|qwen3(_5|_vl)?_moe|qwen3_next)$"
)


def unpack(
    found: Mapping[str, ModuleTensors], config: LoraConfig, base: BaseDescription
) -> list[str]:
    """Gives each packed pair the shapes (experts, rank, in) and (experts, out, rank), in place.

    Returns a warning for each thing that it had to assume.
    """
    shapes, warnings = base.shapes(), []
    packed = {m: s for m, s in found.items() if s.parameter and len(shapes.get(m, ())) == 3}
    for module, saved in packed.items():
        assert saved.parameter
        a, b, rank = saved.parts[LOW_RANK_A], saved.parts[LOW_RANK_B], config.rank(saved.parameter)
        if b.ndim == 3 and b.shape[2] != rank:
            raise invalid(
                f"{module} has rank {b.shape[2]} in lora_B, and {rank} in {CONFIG}."
                f"{config.hint()} {USE_ITS_CONFIG}"
            )
        if len(a) % rank:
            raise invalid(
                f"{module} has {len(a)} rows in lora_A for its experts, which is no multiple of "
                f"its rank of {rank} in {CONFIG}.{config.hint()} {USE_ITS_CONFIG}"
            )
        if len(a) != rank * shapes[module][0]:  # the base may be wrong, or the config
            raise Mismatch(
                f"by its rank of {rank} in {CONFIG}, {module} has {len(a) // rank} experts in this "
                f"adapter, and {shapes[module][0]} in the base"
            )
        # Unsloth may save its own order as (out, experts, rank), so that PEFT refuses it.
        order = _UNSLOTHS if b.ndim == 3 else _stated_order(module, config.saved)
        if order is None:
            order, doubt = _assumed_order(config.saved)
            warnings += [doubt] if doubt and rank > 1 else []
        if order == _UNSLOTHS:
            b = b.reshape(len(b), -1, rank).transpose(1, 0, 2)
        else:
            b = b.reshape(len(b), rank, -1).transpose(2, 0, 1)
        saved.parts |= {LOW_RANK_A: a.reshape(-1, rank, a.shape[1]), LOW_RANK_B: b}
    return [*dict.fromkeys(warnings), *_undo_exchange(packed, config, base)]


def _stated_order(module: str, saved: Mapping[str, Any]) -> str | None:
    """The order of B's columns that Unsloth recorded, for this parameter or for all."""
    parameter = module.rpartition(".")[2]
    for record in (saved, saved.get("auto_mapping")):
        of_a = _at(record, _DETAIL, "lora_A_layout")
        if of_a not in (None, _UNSLOTHS):
            raise unsupported(f"{CONFIG} has lora_A_layout {of_a!r}", "Merge it with Unsloth.")
        for place in ((_DETAIL, "parameters", parameter), (_DETAIL,), ()):
            order = _at(record, *place, _LAYOUT)
            if order in (_PEFTS, _UNSLOTHS):
                return str(order)
            if order:  # such as "mixed", for a parameter that differs from layer to layer
                what = f"{CONFIG} has {_LAYOUT} {order!r} for {parameter}"
                raise unsupported(what, "Merge it with Unsloth.")
    return None


def _assumed_order(saved: Mapping[str, Any]) -> tuple[str, str | None]:
    """The order for a config that states none, and a warning unless PEFT alone wrote it."""
    mapping, order = saved.get("auto_mapping"), _PEFTS
    if saved.get(_DETAIL) or "unsloth" in str(mapping):
        writer = "an Unsloth that did not record"
        family = str(_at(mapping, "parent_library"))
        if _at(mapping, "unsloth_fixed") and _ONCE_IN_UNSLOTHS_ORDER.search(family):
            order = _UNSLOTHS
    elif not fields.peft_version(saved):
        writer = "a tool that recorded neither peft_version nor"
    else:
        return order, None
    reader, other = ("PEFT", _UNSLOTHS) if order == _PEFTS else ("Unsloth", _PEFTS)
    return order, (
        f"it was saved by {writer} the order of the experts' columns in lora_B. They are read as "
        f'{reader} reads them. If they were trained otherwise, set "{_LAYOUT}": "{other}" in '
        f"{CONFIG}."
    )


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _undo_exchange(
    packed: Mapping[str, ModuleTensors], config: LoraConfig, base: BaseDescription
) -> list[str]:
    """Turns round the pairs whose A takes the outputs. Only an oblong matrix shows that itself."""
    shapes, version = base.shapes(), fields.peft_version(config.saved)
    shown = {
        module: [saved.parts[LOW_RANK_A].shape[2], saved.parts[LOW_RANK_B].shape[1]]
        == shapes[module][1:]
        for module, saved in packed.items()
        if shapes[module][1] != shapes[module][2]
    }
    transposed = set(base.transposed)
    for module, saved in packed.items():
        if shown:
            exchanged = shown.get(module, any(shown.values()))
        elif module in transposed:  # which PEFT 0.18 had the right way round
            exchanged = version == (0, 19, 0)
        else:
            exchanged = () < version <= (0, 19, 0)
        if exchanged:
            a, b = saved.parts[LOW_RANK_A], saved.parts[LOW_RANK_B]
            saved.parts |= {LOW_RANK_A: b.swapaxes(1, 2), LOW_RANK_B: a.swapaxes(1, 2)}
    if shown or version or packed.keys() <= transposed:
        return []
    return [
        f"its experts' matrices are square, and {CONFIG} has no peft_version to say which of "
        "lora_A and lora_B takes the inputs. It is lora_A, as in PEFT today. If an earlier PEFT "
        'than 0.19.1 trained it, set "peft_version": "0.18.0".'
    ]
