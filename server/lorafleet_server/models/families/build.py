"""Makes a decoder's modules from its checkpoint, as its layers' plans ask for them."""

import copy
from collections.abc import Callable
from typing import Protocol, Self

import torch
from torch import Tensor

from lorafleet_server.lora.modules import Modules
from lorafleet_server.models.cuts import WHOLE, Cut
from lorafleet_server.models.families.config import DecoderConfig
from lorafleet_server.models.layers.linear import Linear
from lorafleet_server.models.layers.norm import Gain, Norm
from lorafleet_server.models.layers.parameter import Parameter
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.shard import Shard

_HEADROOM = 2.0**-6


class Summed(Protocol):
    """A layer that needs a sum over all ranks. It is given the function once they have joined."""

    all_reduce: Callable[[Tensor], None] | None


class Builder:
    """Makes modules by their names within a block. Each is added to `modules`, and cut to size."""

    def __init__(
        self, config: DecoderConfig, checkpoint: Checkpoint, modules: Modules, shard: Shard | None
    ) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self.modules = modules
        self.shard = shard
        self.share = shard.share if shard else WHOLE
        in_float16 = modules.kernels.activation_dtype == torch.float16
        # What the inputs of an MLP's or an expert's last product are multiplied by.
        self.headroom = _HEADROOM if in_float16 and config.family.outgrows_float16 else 1.0
        self.summed: list[Summed] = []
        self.depth, self.prefix = 0, ""  # of the block; a module outside the blocks has no prefix

    def at(self, depth: int) -> Self:
        """The builder of the block at that depth."""
        builder = copy.copy(self)
        builder.depth, builder.prefix = depth, f"layers.{depth}."
        return builder

    def cut(self, name: str) -> Cut:
        """This rank's part of a module."""
        return self.shard.cut(self.prefix + name) if self.shard else Cut()

    def linear(self, *names: str, input_scale: float = 1.0, summed: bool = True) -> Linear:
        """One layer for up to three modules that share an input.

        If it is cut by inputs, it adds up the ranks' results, unless it is not to be `summed`.
        """
        shard, paths = self.shard, [self.prefix + name for name in names]
        weights = {path: self.checkpoint.linear(path) for path in paths}
        if shard:
            weights = {path: shard.cut_base(path, whole) for path, whole in weights.items()}
        linear = Linear(self.modules, weights, input_scale=input_scale, sharding=shard)
        if summed and self.cut(names[0]).inputs:
            self.summed.append(linear)
        return linear

    def norm(self, name: str, offset: float | None = None) -> Norm:
        """An RMS norm. Its gain is its weight plus `offset`, which is by default the family's."""
        config, path = self.config, self.prefix + name
        offset = config.family.gain_offset if offset is None else offset
        weight = self.checkpoint.plain(path)
        return Norm(self.modules, path, weight, config.norm_eps, offset, self._part(name))

    def gain(self, name: str) -> Gain:
        """A vector that its layer can take for each token, so that a graph follows an adapter's."""
        path = self.prefix + name
        return Gain(self.modules, path, self.checkpoint.plain(path), part=self._part(name))

    def parameter(self, name: str, prepare: Callable[[Tensor], Tensor] | None = None) -> Parameter:
        """Any other small tensor. `prepare` makes of this rank's part what its layer reads."""
        path = self.prefix + name
        whole = self.checkpoint.plain(path)
        return Parameter(self.modules, path, whole, self.cut(name), prepare)

    def _part(self, name: str) -> slice:
        (part,) = self.cut(name).outputs or (slice(None),)
        return part
