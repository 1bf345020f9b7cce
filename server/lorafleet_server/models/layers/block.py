"""One layer of a decoder: a mixer and a feed-forward part, each behind a norm."""

from dataclasses import dataclass
from typing import Protocol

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

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    output_norms: tuple[Norm, ...] = ()  # after the mixer and after the MLP, in some families

    def __call__(
        self,
        residual: Tensor,
        delta: Tensor | None,
        batch: ForwardBatch,
        cache: LayerCache,
        outputs_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        adapters = batch.adapters
        x = self.mixer_norm.after_adding(residual, delta, adapters)
        delta = self.mixer(x, batch, cache, outputs_only)
        if outputs_only:
            residual, adapters = residual[batch.output_rows], batch.output_adapters
        if self.output_norms:
            delta = self.output_norms[0](delta, adapters)
        delta = self.mlp(self.mlp_norm.after_adding(residual, delta, adapters), adapters)
        if self.output_norms:
            delta = self.output_norms[1](delta, adapters)
        return residual, delta
