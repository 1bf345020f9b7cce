"""Makes a decoder's layers from its config and its checkpoint."""

import torch

from lorafleet_server.lora.modules import Modules
from lorafleet_server.models.families.config import (
    ATTENTION_NORM,
    HEAD_NORMS,
    PRODUCTS,
    DecoderConfig,
)
from lorafleet_server.models.interface import PagedSpec
from lorafleet_server.models.layers.attention import Attention
from lorafleet_server.models.layers.block import Block
from lorafleet_server.models.layers.linear import Linear
from lorafleet_server.models.layers.mlp import GatedMlp
from lorafleet_server.models.layers.norm import Norm
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.shard import Shard

_HEADROOM = 2.0**-6  # an MLP that would overflow fp16 runs its last product on inputs this small


class Builder:
    """Makes a decoder's layers. Each is added to `modules`, and cut to any `shard`."""

    def __init__(
        self, config: DecoderConfig, checkpoint: Checkpoint, modules: Modules, shard: Shard | None
    ) -> None:
        self.summed: list[Linear] = []  # the layers whose outputs the ranks must add up
        self._config = shard.config if shard else config
        self._checkpoint = checkpoint
        self._modules = modules
        self._shard = shard

    def block(self, number: int) -> Block:
        """The layer at that depth."""
        family, prefix = self._config.family, f"layers.{number}."
        return Block(
            self.norm(prefix + ATTENTION_NORM),
            self.attention(prefix, number),
            self.norm(prefix + family.mlp_norm),
            self.mlp(prefix),
            tuple(self.norm(prefix + name) for name in family.output_norms),
        )

    def attention(self, prefix: str, number: int) -> Attention:
        """The mixer of the layer whose modules' names begin with `prefix`."""
        config = self._config
        kind = config.attention[config.layer_types[number]]
        return Attention(
            number,
            self.linear(prefix, PRODUCTS["qkv"]),
            self.linear(prefix, PRODUCTS["out"]),
            tuple(self.norm(prefix + name) for name in HEAD_NORMS if config.family.head_norms),
            config.heads,
            PagedSpec(config.kv_heads, config.head_dim, kind.scoring.window),
            kind.scoring,
            kind.rotary,
            config.family.interleaved_rotary,
        )

    def mlp(self, prefix: str) -> GatedMlp:
        """The feed-forward part of that layer."""
        in_float16 = self._modules.kernels.activation_dtype == torch.float16
        scale = _HEADROOM if in_float16 and self._config.family.outgrows_float16 else 1.0
        gate_up = self.linear(prefix, PRODUCTS["gate_up"])
        return GatedMlp(gate_up, self.linear(prefix, PRODUCTS["down"], scale), self._config.gelu)

    def linear(self, prefix: str, names: tuple[str, ...], input_scale: float = 1.0) -> Linear:
        """One layer for modules that share an input."""
        shard = self._shard
        weights = {prefix + name: self._checkpoint.linear(prefix + name) for name in names}
        if shard:
            weights = {name: shard.cut_base(name, whole) for name, whole in weights.items()}
        linear = Linear(self._modules, weights, input_scale=input_scale, sharding=shard)
        if shard and shard.inputs(linear.names[0]):
            self.summed.append(linear)
        return linear

    def norm(self, name: str) -> Norm:
        """The norm of that name."""
        config, weight = self._config, self._checkpoint.plain(name)
        return Norm(self._modules, name, weight, config.norm_eps, config.family.gain_offset)
