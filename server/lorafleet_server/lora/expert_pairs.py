"""An artifact's LoRA on stacked experts, in one form however it is stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet_adapters.artifact import GATE, PAIRS, WHOLE
from lorafleet_adapters.refusal import invalid


@dataclass(frozen=True)
class ExpertPair:
    """A and B for some of a layer's experts. A factor of length 1 is shared by all of those."""

    name: str  # `WHOLE`, `GATE` or `UP`: the outputs that it changes
    experts: Tensor  # [n], ascending
    a: Tensor  # [n or 1, rank, inputs]
    b: Tensor  # [n or 1, its outputs, rank]

    def rows(self, outputs: int, interleaved: bool) -> slice:
        """Its outputs among an expert's, where gate and up alternate or the gate comes first."""
        if self.name == WHOLE:
            return slice(0, outputs)
        half = 0 if self.name == GATE else 1
        if interleaved:
            return slice(half, outputs, 2)
        return slice(half * outputs // 2, (half + 1) * outputs // 2)

    def within(self, experts: range) -> "ExpertPair":
        """Its part for a stack of only those experts. It has none if all are left alone."""
        own = slice(*(int((self.experts < end).sum()) for end in (experts.start, experts.stop)))
        a, b = (factor if len(factor) == 1 else factor[own] for factor in (self.a, self.b))
        return ExpertPair(self.name, self.experts[own] - experts.start, a, b)

    def of(self, expert: int) -> "ExpertPair":
        """Its part for a stack of that expert alone."""
        return self.within(range(expert, expert + 1))


def is_interleaved(module: object) -> bool:
    """Whether gate and up alternate in the outputs of one of transformers' experts modules."""
    return not getattr(module, "is_concatenated", True)


def pairs_of(module: str, parts: Mapping[str, Tensor], experts: int) -> list[ExpertPair]:
    """The pairs among a module's parts, less the experts for which A or B is all zeros."""
    pairs = []
    for name, (a_part, b_part, ids_part) in PAIRS.items():
        if a_part not in parts:
            continue
        a, b, ids = parts[a_part], parts[b_part], parts.get(ids_part, torch.arange(experts))
        in_range = ids.dtype == torch.int64 and ((ids >= 0) & (ids < experts)).all()
        if not in_range or (ids.diff() <= 0).any():
            raise invalid(f"the artifact's {module}/{ids_part} are not ascending ids of experts.")
        changed = (a.flatten(1).any(1) & b.flatten(1).any(1)).expand(len(ids))
        if not changed.all():
            a, b = (factor if len(factor) == 1 else factor[changed] for factor in (a, b))
        if changed.any():
            pairs.append(ExpertPair(name, ids[changed], a, b))
    return pairs


def add_products(
    weight: Tensor, pairs: Sequence[ExpertPair], scale: float, interleaved: bool
) -> Tensor:
    """Adds each expert's `scale * BA` to an fp32 weight [experts, outputs, inputs], in place."""
    for pair in pairs:
        own = weight[:, pair.rows(weight.shape[1], interleaved)]
        a, b = (factor.expand(len(pair.experts), -1, -1) for factor in (pair.a, pair.b))
        for place, expert in enumerate(pair.experts.tolist()):  # all at once would double memory
            own[expert] += scale * (b[place].to(weight) @ a[place].to(weight))
    return weight
