"""LoRA on stacked experts whose keys name a projection: a pair for each expert, or 3-D pairs.

A factor with no expert in its key, and no first dimension or one of 1, is shared by all experts.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lorafleet_adapters import limits
from lorafleet_adapters.artifact import GATE, LOW_RANK_A, LOW_RANK_B, PAIRS, UP, WHOLE, Parts
from lorafleet_adapters.base import BaseDescription, Mismatch
from lorafleet_adapters.reading import tensors
from lorafleet_adapters.reading.config import LoraConfig
from lorafleet_adapters.reading.factors import Array, Pair, at_one_scale, common_dtype
from lorafleet_adapters.reading.tensors import ModuleTensors
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.shapes import check_shapes
from lorafleet_adapters.validation import vllm

_GATE, _UP, _DOWN, _GATE_UP = "gate_proj", "up_proj", "down_proj", "gate_up_proj"
_PROJECTIONS = {
    name: usual
    for usual, names in {
        _GATE: ("w1", "fc1"),
        _UP: ("w3", "fc3"),
        _DOWN: ("w2", "fc2", "down_projs"),
        _GATE_UP: ("gate_up_projs",),
    }.items()
    for name in (usual, *names)
}
# The expert's number follows the projection in Unsloth's 4-bit gpt-oss. `switch_*` is MLX's.
_PATH = re.compile(
    r"(?P<layer>.*\.\d+\.)(?P<block>\w+\.)?(?:experts(?:\.switch_glu)?|switch_mlp)"
    rf"(?:\.(?P<before>\d{{1,9}}))?\.(?P<name>{'|'.join(_PROJECTIONS)})(?:\.(?P<after>\d{{1,9}}))?",
    re.ASCII,
)
_FACTORS = {LOW_RANK_A: "lora_A", LOW_RANK_B: "lora_B"}


class _Factor(NamedTuple):
    values: Array
    path: str  # as the file has it


@dataclass
class _Projection:
    """The factors of one projection of one layer, by part and then by expert. None is shared."""

    module: str
    pair: str  # which of the module's outputs it changes
    factors: dict[str, dict[int | None, _Factor]] = field(default_factory=lambda: defaultdict(dict))


def gather(found: dict[str, ModuleTensors], config: LoraConfig, base: BaseDescription) -> list[str]:
    """Replaces such tensors with the artifact's pairs on the stacked parameters, in place.

    Returns a warning if the config targets experts that have none.
    """
    by_module: dict[str, dict[str, _Projection]] = defaultdict(dict)
    for name, saved in list(found.items()):
        if name in base.linears or saved.parameter or not (match := _PATH.fullmatch(saved.path)):
            continue
        if name in base.parameters and not _FACTORS.keys() & saved.parts.keys():
            continue  # the whole stack, from `modules_to_save`
        module, pair = _place_of(match, base)
        projection = by_module[module].setdefault(pair, _Projection(module, pair))
        number = match["before"] or match["after"]
        _add(projection, found.pop(name), int(number) if number else None, base)
    size, absent = 0, list[str]()
    for module, projections in by_module.items():
        if module in found or (WHOLE in projections and len(projections) > 1):
            raise invalid(f"{module} is given twice, in two layouts. Save one adapter.")
        pairs = {
            (name, expert): pair
            for name, projection in projections.items()
            for expert, pair in _pairs(projection, config, base).items()
        }
        absent += (path for one in projections.values() for path in _absent(one, config, base))
        # An adapter that changes nothing keeps one pair, so that it is still an adapter.
        changed = {key: pair for key, pair in pairs.items() if pair.a.any() and pair.b.any()}
        pairs = changed or {min(pairs): pairs[min(pairs)]}
        found[module] = stacked = ModuleTensors(base.paths[module])
        stacked.scale, scaled = at_one_scale(pairs)
        for name in projections:
            if own := {expert: pair for (of, expert), pair in scaled.items() if of == name}:
                size += _padded_bytes(own)
                what = "padding the experts to one rank takes more than {} bytes"
                limits.check("weights_bytes", size, what)
                stacked.parts |= _stack(name, own, base.parameters[module][0])
    if not absent:
        return []
    return [
        f"{len(absent)} targeted layers of experts, such as {absent[0]}, have no tensors. They "
        "stay as in the base. If it was trained with expert parallelism, save every rank's experts."
    ]


def _place_of(match: re.Match[str], base: BaseDescription) -> tuple[str, str]:
    """The stacked parameter that a path leads to, and which of its pairs."""
    if base.vllm:
        raise vllm.expert_refusal(match[0])
    usual = _PROJECTIONS[match["name"]]
    places = [(_GATE_UP, GATE if usual == _GATE else UP)] if usual in (_GATE, _UP) else []
    if match["name"] in ("w1", "fc1", _UP):  # experts with no gate, such as Nemotron's
        places.append((_UP, WHOLE))
    for parameter, pair in places or [(usual, WHOLE)]:
        for block in (match["block"] or "", "mlp.", ""):
            module = base.module_at(f"{match['layer']}{block}experts.{parameter}")
            if len(base.parameters.get(module, ())) == 3:
                return module, pair
    raise Mismatch.no_module(match[0])


def _add(
    projection: _Projection, saved: ModuleTensors, expert: int | None, base: BaseDescription
) -> None:
    """Files one key's factors under the experts that they belong to."""
    if saved.effective.keys() - _FACTORS.keys():
        raise unsupported(
            f"{saved.path} has DoRA, a bias or a whole weight for an expert's layer",
            "Train only plain LoRA on experts, or merge the adapter with the tool that trained it.",
        )
    experts = base.parameters[projection.module][0]
    for part, tensor in saved.parts.items():
        if tensor.ndim != 2 and (tensor.ndim != 3 or expert is not None):
            shape = list(tensor.shape)
            raise invalid(f"{saved.path}'s {_FACTORS[part]} has shape {shape}, and is no matrix.")
        if tensor.ndim == 3 and len(tensor) not in (1, experts):
            raise Mismatch(
                f"{saved.path} has {len(tensor)} experts in this adapter, and {experts} in the base"
            )
        if (expert or 0) >= experts:
            raise Mismatch(f"this adapter changes {saved.path}, of {experts} experts in the base")
        matrices = tensor.reshape(-1, *tensor.shape[-2:])
        numbers = [expert] if len(matrices) == 1 else range(experts)
        given = projection.factors[part]
        for number, matrix in zip(numbers, matrices, strict=True):
            if number in given or None in given or (given and number is None):
                raise invalid(f"{saved.path}'s {_FACTORS[part]} is given twice. Save one adapter.")
            given[number] = _Factor(matrix, saved.path)


def _pairs(projection: _Projection, config: LoraConfig, base: BaseDescription) -> dict[int, Pair]:
    """Each expert's pair, checked against the base and the config."""
    experts, outputs, inputs = base.parameters[projection.module]
    shape = [outputs if projection.pair == WHOLE else outputs // 2, inputs]
    sides = [projection.factors[part] for part in _FACTORS]
    numbers = sorted({number for side in sides for number in side if number is not None})
    implied = _targets_all(projection, config, base)
    pairs = {}
    for expert in numbers or range(experts):
        own = [side[expert] for side in sides if expert in side]
        path = (own or [side[None] for side in sides if side])[0].path
        factors = (side.get(expert) or side.get(None) for side in sides)
        parts = {part: one.values for part, one in zip(_FACTORS, factors, strict=True) if one}
        saved = ModuleTensors(path, parts)
        tensors.check_pair(path, saved, base)
        check_shapes(path, {part: values.shape for part, values in parts.items()}, shape)
        scale = tensors.scale_of(base.module_at(path), saved, config, base, implied)
        pairs[expert] = Pair(parts[LOW_RANK_A], parts[LOW_RANK_B], scale)
    return pairs


def _targets_all(projection: _Projection, config: LoraConfig, base: BaseDescription) -> bool:
    """Some configs name the experts, or their stack, and not each expert's layer."""
    stack = base.paths[projection.module]
    return config.targets(stack.rpartition(".")[0]) or config.targets_parameter(stack)


def _absent(projection: _Projection, config: LoraConfig, base: BaseDescription) -> list[str]:
    """The paths of targeted experts with no tensors. Refuses one that has only a shared factor."""
    sides = projection.factors
    own = {number: one for side in sides.values() for number, one in side.items()}
    own.pop(None, None)
    match = _PATH.fullmatch(next(iter(own.values())).path) if own else None
    if not match or not (match["before"] or match["after"]):  # 3-D pairs have every expert
        return []
    start, end = match.span("before" if match["before"] else "after")
    numbers = (n for n in range(base.parameters[projection.module][0]) if n not in own)
    paths = (f"{match[0][:start]}{number}{match[0][end:]}" for number in numbers)
    implied = _targets_all(projection, config, base)
    absent = [
        path for path in paths if (implied or config.targets(path)) and not config.excludes(path)
    ]
    if absent and any(None in side for side in sides.values()):
        lacking = next(name for part, name in _FACTORS.items() if None not in sides[part])
        raise invalid(f"{absent[0]} has no {lacking} to go with the shared factor. Save it again.")
    return absent


def _padded_bytes(pairs: dict[int, Pair]) -> int:
    """The bytes that padding every rank to the largest adds."""
    rank = max(len(pair.a) for pair in pairs.values())
    return sum((rank - len(a)) * (a[0].nbytes + b[:, 0].nbytes) for a, b, _ in pairs.values())


def _stack(name: str, pairs: dict[int, Pair], experts: int) -> Parts:
    """One of the artifact's pairs. A factor that is the same for all its experts is stored once."""
    a_part, b_part, ids_part = PAIRS[name]
    parts: Parts = {}
    for side, part in enumerate((a_part, b_part)):
        factors: list[Array] = [pair.b if side else pair.a for pair in pairs.values()]
        if all(np.array_equal(factors[0], other) for other in factors[1:]):
            del factors[1:]
        shape = np.max([factor.shape for factor in factors], axis=0)
        parts[part] = np.zeros((len(factors), *shape), common_dtype(factors))
        for place, factor in zip(parts[part], factors, strict=True):
            place[: len(factor), : factor.shape[1]] = factor
    # A pair of its own for every expert needs no ids, and is then as PEFT's packed one gives it.
    if name != WHOLE or any(len(factor) != experts for factor in parts.values()):
        parts[ids_part] = np.array(list(pairs), np.int64)
    return parts
