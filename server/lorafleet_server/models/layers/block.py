"""One layer of a decoder: a mixer and a feed-forward part, each behind a norm."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.interface import CacheSpec, LayerCache
from lorafleet_server.models.layers.norm import Norm


class Mixer(Protocol):
    """The part of a block that lets a token see earlier ones, such as attention."""

    @property
    def cache_spec(self) -> CacheSpec:
        """What the engine is to allocate for it."""

    def __call__(
        self, x: Tensor, batch: ForwardBatch, cache: LayerCache, outputs_only: bool
    ) -> Tensor:
        """Caches every token. With `outputs_only`, it returns only the batch's output rows."""


class FeedForward(Protocol):
    """The part of a block that takes each token alone, such as an MLP."""

    def __call__(self, x: Tensor, adapters: AdapterBatch) -> Tensor: ...


@dataclass(frozen=True)
class Block:
    """One decoder layer.

    It takes and returns the residual and a `delta`: the last output, not yet added to it. The next
    norm adds the two in the same kernel. With `outputs_only`, it returns only the output rows.
    """

    mixer: Mixer
    mlp: FeedForward
    input_norms: tuple[Norm, ...]  # before the mixer and before the MLP, in all but OLMo
    output_norms: tuple[Norm, ...] = ()  # after each, in some families
    residual_multiplier: float = 1.0  # on the output of each
    activation_dtype: torch.dtype = torch.float32

    def __call__(
        self,
        residual: Tensor,
        delta: Tensor | None,
        batch: ForwardBatch,
        cache: LayerCache,
        outputs_only: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        adapters = batch.adapters
        x = self._input(0, residual, delta, adapters)
        delta = self.mixer(x, batch, cache, outputs_only)
        if outputs_only:
            residual, adapters = residual[batch.output_rows], batch.output_adapters
        x = self._input(1, residual, self._output(0, delta, adapters), adapters)
        return residual, self._output(1, self.mlp(x, adapters), adapters)

    def _input(
        self, branch: int, residual: Tensor, delta: Tensor | None, adapters: AdapterBatch
    ) -> Tensor:
        if self.input_norms:
            return self.input_norms[branch].after_adding(residual, delta, adapters)
        return (residual if delta is None else residual.add_(delta)).to(self.activation_dtype)

    def _output(self, branch: int, delta: Tensor, adapters: AdapterBatch) -> Tensor:
        if self.output_norms:
            delta = self.output_norms[branch](delta, adapters)
        return delta if self.residual_multiplier == 1 else delta.mul_(self.residual_multiplier)
