"""Layers that Tinker trains in pieces, each with its own A, and that the base holds as one."""

from collections import defaultdict

import numpy as np

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.reading import tensors
from lorafleet_adapters.reading.config import LoraConfig
from lorafleet_adapters.reading.factors import Pair, at_one_scale, common_dtype
from lorafleet_adapters.reading.tensors import ModuleTensors
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.shapes import check_shapes

# The pieces of each, in the order of its outputs: a gated delta rule's, and Mamba-2's first two.
_PIECES = {
    "in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
    "in_proj": ("gate_proj", "x_proj"),
}
_LAYER_OF = {piece: layer for layer, pieces in _PIECES.items() for piece in pieces}


def join(found: dict[str, ModuleTensors], config: LoraConfig, base: BaseDescription) -> None:
    """Replaces the pieces with one pair for their layer, in place. Their ranks add up."""
    by_module: dict[str, dict[int, Pair]] = defaultdict(dict)  # by each piece's first output
    for name, saved in list(found.items()):
        parent, _, piece = saved.path.rpartition(".")
        if piece not in _LAYER_OF or name in base.linears:
            continue
        layer = _LAYER_OF[piece]
        module, after = (base.module_at(f"{parent}.{end}") for end in (layer, "out_proj"))
        if module not in base.linears or after not in base.linears:
            continue
        if saved.effective.keys() != {LOW_RANK_A, LOW_RANK_B}:
            raise unsupported(f"{saved.path} is a piece of {layer}, and has more than plain LoRA")
        (outputs, inputs), values = base.linears[module], base.linears[after][1]
        keys = (outputs - values) // 2
        widths = [keys, keys, values] if layer == "in_proj_qkv" else [values, values]
        place = _PIECES[layer].index(piece)
        shapes = {part: tensor.shape for part, tensor in saved.parts.items()}
        check_shapes(name, shapes, [widths[place], inputs])
        if module in found or (start := sum(widths[:place])) in by_module[module]:
            raise invalid(f"{module} is given twice, as {saved.path} too. Save one adapter.")
        scale = tensors.scale_of(name, found.pop(name), config, base)
        by_module[module][start] = Pair(saved.parts[LOW_RANK_A], saved.parts[LOW_RANK_B], scale)
    for module, pieces in by_module.items():
        a, b, scale = _joined(dict(sorted(pieces.items())), base.linears[module][0])
        path = base.paths.get(module, module)
        found[module] = ModuleTensors(path, {LOW_RANK_A: a, LOW_RANK_B: b}, scale=scale)


def _joined(pieces: dict[int, Pair], outputs: int) -> Pair:
    """The As one under another, and each B beside the last. One A for all stays one."""
    scale, pieces = at_one_scale(pieces)
    all_a = [pair.a for pair in pieces.values()]
    shared = all(np.array_equal(all_a[0], a) for a in all_a)
    dtype = common_dtype(all_a)
    a = np.concatenate([one.astype(dtype) for one in (all_a[:1] if shared else all_a)])
    b = np.zeros((outputs, len(a)), common_dtype(pair.b for pair in pieces.values()))
    column = 0
    for row, pair in pieces.items():
        b[row : row + len(pair.b), column : column + len(pair.a)] = pair.b
        column += 0 if shared else len(pair.a)
    return Pair(a, b, scale)
