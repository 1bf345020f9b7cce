"""Checks an artifact's shapes against a base's, in validation and again on a pod."""

from collections.abc import Mapping, Sequence

from lorafleet_adapters.artifact import (
    BIAS,
    GATE,
    LOW_RANK_A,
    LOW_RANK_B,
    LOW_RANK_BIAS,
    MAGNITUDE,
    PAIRS,
    PARTS,
    REPLACE,
    ROW_IDS,
    ROWS,
    UP,
    WHOLE,
    Header,
    Shape,
    pairs_in,
)
from lorafleet_adapters.base import Mismatch
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.refusal import Reason, Refusal, invalid, unsupported


def check_artifact(header: Header, weights: Mapping[str, Sequence[int]], base: str) -> None:
    """Refuses an artifact that does not fit the shapes in `weights`, before an engine sees it."""
    for module, parts in header.shapes.items():
        if unknown := set(parts) - PARTS:
            raise unsupported(f"{module} has the primitive {min(unknown)}", "Upgrade the pods.")
        try:
            if module not in weights:
                raise Mismatch.no_module(module)
            check_shapes(module, parts, header.adapted_shape(module, weights[module]))
        except Mismatch as difference:
            raise Refusal(Reason.BASE_MODEL_MISMATCH, difference.naming(base)) from None
        if pairs_in(parts) and module not in header.scales:
            raise invalid(f"the artifact has no scale for {module}.")
    if (header.vocab_size or 0) > weights[EMBEDDING][0]:
        for module in (EMBEDDING, HEAD):
            if not {REPLACE, ROWS} & set(header.shapes.get(module, ())):
                raise invalid(f"the artifact has no rows of {module} for its new tokens.")


def check_shapes(module: str, parts: Mapping[str, Shape], weight: Sequence[int]) -> None:
    """Raises a `Mismatch` unless the parts fit a weight of that shape.

    For the embedding and the head, `weight` is at the adapter's vocabulary size.
    """
    expected: dict[str, Shape] = {REPLACE: tuple(weight)}
    a, b = parts.get(LOW_RANK_A, ()), parts.get(LOW_RANK_B, ())
    if len(weight) == 3:
        halves = module.endswith("gate_up_proj") and LOW_RANK_A not in parts
        for pair in (GATE, UP) if halves else (WHOLE,):
            expected |= _pair_on_experts(module, pair, parts, weight)
    elif len(weight) == 2:
        # As a layer, the embedding takes a one-hot token.
        outputs, inputs = reversed(weight) if module == EMBEDDING else weight
        if len(a) == len(b) == 2:
            if a[1] != inputs:
                raise Mismatch(
                    f"{module} takes {a[1]} inputs in this adapter, and {inputs} in the base"
                )
            if b[0] != outputs:
                raise Mismatch(
                    f"{module} gives {b[0]} outputs in this adapter, and {outputs} in the base"
                )
            expected |= {LOW_RANK_A: (b[1], inputs), LOW_RANK_B: (outputs, a[0])}
            expected[MAGNITUDE] = (outputs,)
        if module != EMBEDDING:
            expected |= dict.fromkeys([BIAS, LOW_RANK_BIAS] if a else [BIAS], (outputs,))
        if module in (EMBEDDING, HEAD) and ROWS in parts and len(parts.get(ROW_IDS, ())) == 1:
            expected |= {ROW_IDS: parts[ROW_IDS], ROWS: (*parts[ROW_IDS], weight[1])}
    for part, shape in parts.items():
        name = "saved weight" if part == REPLACE else part
        if part not in expected:
            raise Mismatch(
                f"{module} has a {name} in this adapter, and no place for one in the base"
            )
        if shape != expected[part]:
            found, wanted = list(shape), list(expected[part])
            raise Mismatch(
                f"{module}'s {name} has shape {found} in this adapter, and {wanted} in the base"
            )


def _pair_on_experts(
    module: str, pair: str, parts: Mapping[str, Shape], weight: Sequence[int]
) -> dict[str, Shape]:
    """The shapes that the parts of one pair must have. There are none unless it is complete."""
    experts, outputs, inputs = weight
    a, b, ids = (parts.get(part, ()) for part in PAIRS[pair])
    if len(a) != 3 or len(b) != 3 or not (ids or pair == WHOLE):
        return {}
    count = ids[0] if ids else a[0]
    if count > experts or (count < experts and not ids):
        raise Mismatch(f"{module} has {count} experts in this adapter, and {experts} in the base")
    in_a, in_b = (1 if ids and factor[0] == 1 else count for factor in (a, b))  # 1 is shared
    outputs = outputs if pair == WHOLE else outputs // 2
    shapes = (in_a, b[2], inputs), (in_b, outputs, a[1]), (count,)
    return dict(zip(PAIRS[pair], shapes, strict=True))
