"""Weights that the class computes with itself: norms, routers, convolutions and the like.

Reading one gives its value under the running rows' adapter, so any code that uses it is right.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorafleet_adapters.artifact import (
    BIAS,
    LOW_RANK_A,
    LOW_RANK_B,
    LOW_RANK_BIAS,
    MAGNITUDE,
    PAIRS,
    REPLACE,
    ROWS,
    pairs_in,
)
from lorafleet_adapters.modules import EMBEDDING
from lorafleet_kernels.interface import Kernels
from lorafleet_server.lora.change import BaseWeight, Change
from lorafleet_server.lora.expert_pairs import ExpertPair, add_products, is_interleaved, pairs_of
from lorafleet_server.lora.modules import ModuleLayout, Room, SavedModule
from lorafleet_server.models.transformers.rows import Context


class Holder(NamedTuple):
    """Where one of the class's tensors lies, and what adapters call it."""

    module: Any
    attribute: str
    parts: dict[str, int]  # canonical name: rows. A fused linear has several
    is_transposed: bool  # held as [inputs, outputs], whereas artifacts have [outputs, inputs]
    is_linear: bool

    @property
    def name(self) -> str:
        return next(iter(self.parts))

    def held(self, attribute: str | None = None) -> Any:
        """The base's tensor, as the module holds it."""
        attribute = attribute or self.attribute
        return dict.get(_table(self.module, attribute), attribute)

    def oriented(self, tensor: Tensor) -> Tensor:
        """Turns the module's orientation into an artifact's, or back."""
        return tensor.mT if self.is_transposed else tensor


class ComputedTensors(dict[str, Any]):
    """A module's table of parameters or buffers, in which some are computed when they are read."""

    def __init__(self, held: dict[str, Any]) -> None:
        super().__init__(held)
        self.computed: dict[str, Callable[[], Any]] = {}

    def __getitem__(self, attribute: str) -> Any:
        compute = self.computed.get(attribute)
        return compute() if compute else super().__getitem__(attribute)


def compute_on_read(module: Any, attribute: str, compute: Callable[[], Any] | None) -> None:
    """Makes `module.<attribute>` the result of `compute`, or with None the held tensor again."""
    kind = "_buffers" if attribute in module._buffers else "_parameters"
    if not isinstance(vars(module)[kind], ComputedTensors):
        vars(module)[kind] = ComputedTensors(vars(module)[kind])
    vars(module)[kind].computed[attribute] = compute


def _table(module: Any, attribute: str) -> Any:
    return module._buffers if attribute in module._buffers else module._parameters


@dataclass(eq=False)
class WeightOverride:
    """An adapter's weight is `(replace or the base's) + scale * b @ a`."""

    replace: Tensor | None = None
    low_rank: tuple[Tensor, Tensor] | None = None  # a, b
    expert_pairs: list[ExpertPair] = field(default_factory=list)  # for a stack, in place of that
    scale: float = 0.0
    bias: Tensor | None = None


class AdaptedParameter:
    """One such weight, with its bias if it is a linear's."""

    def __init__(self, holder: Holder, dtype: torch.dtype, context: Context, kernels: Kernels):
        self._holder = holder
        self._dtype = dtype  # that the class computes with
        self._context = context
        self._kernels = kernels
        compute_on_read(holder.module, holder.attribute, self._weight)
        if holder.is_linear:
            compute_on_read(holder.module, "bias", self._bias)

    def measure(self, saved: SavedModule) -> ModuleLayout:
        held, sizes = self._holder.oriented(self._holder.held()), {}
        if self._is_stored_merged(saved):
            shape = saved.header.adapted_shape(saved.name, held.shape)
            sizes[REPLACE] = torch.Size(shape).numel() * held.itemsize
        else:
            factors = (part for pair in pairs_in(saved.parts) for part in pair)
            itemsize = self._kernels.dtype.itemsize
            sizes = {part: saved.parts[part].numel() * itemsize for part in factors}
            if REPLACE in saved.parts and not saved.parts[REPLACE].to(held).equal(held):
                sizes[REPLACE] = saved.parts[REPLACE].numel() * held.itemsize
        if BIAS in saved.parts or LOW_RANK_BIAS in saved.parts:
            sizes[BIAS] = saved.header.adapted_shape(saved.name, held.shape)[0] * 4
        return ModuleLayout(sizes)

    def bind(self, saved: SavedModule, layout: ModuleLayout, room: Room) -> WeightOverride:
        override = WeightOverride(scale=saved.header.scales.get(saved.name, 0.0))
        dtype = self._kernels.dtype
        if self._holder.held().dim() == 3:
            for pair in pairs_of(saved.name, saved.parts, len(self._holder.held())):
                a_part, b_part, _ = PAIRS[pair.name]
                a, b = room.put(a_part, pair.a, dtype), room.put(b_part, pair.b, dtype)
                override.expert_pairs.append(replace(pair, a=a, b=b))
        elif LOW_RANK_A in room.places:
            a, b = (room.put(part, saved.parts[part], dtype) for part in (LOW_RANK_A, LOW_RANK_B))
            override.low_rank = a, b
        if self._is_stored_merged(saved):
            change = self._change(saved)
            merged = torch.cat([change.merged(rows) for rows in change.blocks()])
            override.replace = room.put(REPLACE, merged, self._holder.held().dtype)
        elif REPLACE in layout.sizes:
            override.replace = room.put(REPLACE, saved.parts[REPLACE], self._holder.held().dtype)
        if BIAS in layout.sizes:
            override.bias = room.put(BIAS, self._change(saved).bias())
        return override

    def _is_stored_merged(self, saved: SavedModule) -> bool:
        return saved.name == EMBEDDING or MAGNITUDE in saved.parts or ROWS in saved.parts

    def _change(self, saved: SavedModule) -> Change:
        holder = self._holder
        weight, bias = holder.oriented(holder.held()), holder.held("bias")
        base = BaseWeight(
            lambda rows: weight[rows].float(),
            None if bias is None else bias.float(),
            list(weight.shape),
            weight.device,
            is_embedding=saved.name == EMBEDDING,
        )
        return Change(saved.name, saved.parts, saved.header, base)

    def _weight(self) -> Any:
        override, held = self._context.rows.override(self._holder.name), self._holder.held()
        if override is None and held.dtype == self._dtype:
            return held
        return self._context.recent(self, override)

    def value(self, override: WeightOverride | None) -> Tensor:
        """The weight under an adapter, as the class computes with it."""
        holder, override = self._holder, override or WeightOverride()
        weight = holder.oriented(holder.held()) if override.replace is None else override.replace
        if override.low_rank:
            a, b = override.low_rank
            weight = (b.float() @ a.float()).mul_(override.scale).add_(weight)
        if pairs := override.expert_pairs:
            weight = weight.to(torch.float32, copy=True)
            add_products(weight, pairs, override.scale, is_interleaved(holder.module))
        return holder.oriented(weight.to(self._dtype))

    def _bias(self) -> Any:
        override = self._context.rows.override(self._holder.name)
        bias = self._holder.held("bias") if not override or override.bias is None else override.bias
        return None if bias is None else bias.to(self._dtype)
