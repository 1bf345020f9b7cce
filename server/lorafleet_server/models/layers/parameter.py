"""A small tensor that a layer computes with itself, and that an adapter may change."""

from collections.abc import Callable

import torch
from torch import Tensor

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B, REPLACE
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.lora.expert_pairs import add_products, pairs_of
from lorafleet_server.lora.modules import ModuleLayout, Modules, Room, SavedModule
from lorafleet_server.models.cuts import Cut


class Parameter:
    """Such as a convolution's taps, or a router's bias.

    An adapter may replace it or put LoRA on it. Either way the arena holds the merged
    tensor, as an override, so that a step with such an adapter runs outside any CUDA graph.
    `value` and the overrides are in fp32, cut to the rank's part and then passed to `prepare`.
    """

    def __init__(
        self,
        modules: Modules,
        name: str,
        whole: Tensor,
        cut: Cut,
        prepare: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.name = name
        self._device = modules.kernels.device
        self._whole = whole.to("cpu", torch.float32, copy=True)  # a view would keep its file mapped
        self._cut = cut
        self._prepare = prepare
        self.value = self._as_value(self._whole)
        modules.by_name[name] = self

    def is_overridden(self, adapters: AdapterBatch) -> bool:
        """Whether any token of the batch has another value than the base's."""
        return any(adapters.overrides(self.name))

    def for_tokens(self, adapters: AdapterBatch, tokens: int) -> Tensor:
        """`value`, or if it is overridden a value for each token, in a new first dimension."""
        if not self.is_overridden(adapters):
            return self.value
        values = self.value.repeat(tokens, *[1] * self.value.dim())
        for rows, value in adapters.overrides(self.name):
            values[rows] = value
        return values

    def measure(self, saved: SavedModule) -> ModuleLayout:
        # The whole is compared, so that all ranks agree on whether there is an override.
        is_same = self._merged(saved).equal(self._whole)
        return ModuleLayout({} if is_same else {REPLACE: self.value.nbytes})

    def bind(self, saved: SavedModule, layout: ModuleLayout, room: Room) -> Tensor:
        return room.put(REPLACE, self._as_value(self._merged(saved)))

    def _merged(self, saved: SavedModule) -> Tensor:
        parts, scale = saved.parts, saved.header.scales.get(self.name, 0.0)
        merged = parts.get(REPLACE, self._whole).to(torch.float32, copy=True)
        if merged.dim() == 3:  # PEFT takes any such tensor for a stack of matrices
            return add_products(merged, pairs_of(self.name, parts, len(merged)), scale, False)
        if LOW_RANK_A in parts:
            merged.addmm_(parts[LOW_RANK_B].float(), parts[LOW_RANK_A].float(), alpha=scale)
        return merged

    def _as_value(self, whole: Tensor) -> Tensor:
        part = self._cut.rows(whole).to(self._device)
        return (self._prepare(part) if self._prepare else part).contiguous()


class Unused:
    """A module that text never passes through, so that an adapter's change to it needs no room."""

    def measure(self, saved: SavedModule) -> ModuleLayout:
        return ModuleLayout()

    def bind(self, saved: SavedModule, layout: ModuleLayout, room: Room) -> None:
        return None
