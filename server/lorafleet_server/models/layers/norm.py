"""The RMS norm, and its gain, which an adapter may replace."""

import torch
from torch import Tensor

from lorafleet_adapters.artifact import REPLACE
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.lora.modules import ModuleLayout, Modules, Room, SavedModule
from lorafleet_server.lora.own_weights import GAIN

_WHOLE = slice(None)


class Gain:
    """A vector in fp32 that an adapter may replace, within a CUDA graph too.

    It is its weight plus `offset`. Under tensor parallelism a rank may hold only a `part` of it.
    """

    def __init__(
        self, modules: Modules, name: str, weight: Tensor, offset: float = 0.0, part: slice = _WHOLE
    ) -> None:
        self.name = name
        self._kernels = modules.kernels
        self._offset = offset
        self._part = part
        self._whole = weight.to("cpu", torch.float32, copy=True)
        self.gain = self._as_gain(weight)
        self._number = len(modules.norms)
        modules.by_name[name], modules.norms[name] = self, self.gain

    def of(self, x: Tensor, adapters: AdapterBatch) -> Tensor:
        """One vector for all tokens of `x`, or one for each if an adapter has replaced it."""
        if adapters.own:
            return adapters.own.gains(self._number, self.gain)
        gain = self.gain
        for tokens, replaced in adapters.overrides(self.name):
            gain = gain if gain.dim() == 2 else gain.repeat(x.shape[0], 1)
            gain[tokens] = replaced
        return gain

    def measure(self, saved: SavedModule) -> ModuleLayout:
        # The whole is compared, since the first rank picks for all whether a graph reads gains.
        is_same = saved.parts[REPLACE].float().equal(self._whole)
        return ModuleLayout({} if is_same else {GAIN: self.gain.nbytes})

    def bind(self, saved: SavedModule, layout: ModuleLayout, room: Room) -> Tensor:
        return room.put(GAIN, self._as_gain(saved.parts[REPLACE]))

    def _as_gain(self, weight: Tensor) -> Tensor:
        return weight[self._part].to(self._kernels.device).float() + self._offset


class Norm(Gain):
    """An RMS norm. Its gain is its weight plus `offset`, which is 1 in Gemma."""

    def __init__(
        self,
        modules: Modules,
        name: str,
        weight: Tensor,
        eps: float,
        offset: float = 0.0,
        part: slice = _WHOLE,
    ) -> None:
        super().__init__(modules, name, weight, offset, part)
        self.eps = eps

    def __call__(self, x: Tensor, adapters: AdapterBatch) -> Tensor:
        """The norm of `x`, in fp32."""
        return self._kernels.norm(x, self.of(x, adapters), self.eps)

    def after_adding(
        self, residual: Tensor, delta: Tensor | None, adapters: AdapterBatch
    ) -> Tensor:
        """Adds `delta` to `residual` in place, and returns the norm of the sum."""
        return self._kernels.add_norm(residual, delta, self.of(residual, adapters), self.eps)

    def on_heads(
        self, qkv: Tensor, first: int, heads: int, adapters: AdapterBatch, step: int = 1
    ) -> None:
        """Norms some of the heads in place, each on its own."""
        self._kernels.norm_heads(qkv, first, heads, self.of(qkv, adapters), self.eps, step)
