"""Our own `Model`: an embedding, a list of blocks, a norm and a head, on the tuned kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_kernels.interface import Kernels
from lorafleet_server.lora.modules import Modules
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.families.build import Builder
from lorafleet_server.models.families.config import FINAL_NORM, DecoderConfig
from lorafleet_server.models.interface import Cache, CacheSpec, SharedSpec
from lorafleet_server.models.layers.embedding import Embedding
from lorafleet_server.models.layers.fusion import fuse
from lorafleet_server.models.layers.head import Head
from lorafleet_server.models.layers.parameter import Unused
from lorafleet_server.models.loading.checkpoint import Checkpoint
from lorafleet_server.models.shard import Shard


class Decoder:
    """The model of a native family, or with a `shard` one rank's part of it."""

    implementation = "native"
    capturable = True

    def __init__(
        self,
        config: DecoderConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        shard: Shard | None = None,
    ) -> None:
        self.spec = config.spec()
        self.kernels = kernels
        self.modules = modules = Modules(kernels)
        self.ranks = shard.size if shard else 1
        build = Builder(config, checkpoint, modules, shard)
        # First, while there is most room: its table has gigabytes, and packing copies it twice.
        self._layer_inputs = config.layer_inputs and config.layer_inputs.build(build)
        self.blocks = [plan.build(build.at(depth)) for depth, plan in enumerate(config.blocks)]
        self._norm = build.norm(FINAL_NORM)
        self._embedding = Embedding(modules, EMBEDDING, checkpoint.plain(EMBEDDING))
        head = self._embedding.weight if config.tied_head else checkpoint.linear(HEAD)
        self._head = Head(modules, head, config.logit_cap, config.logit_divisor)
        checkpoint.finish()
        unused = (name for name in config.shapes() if name.startswith(config.family.unused))
        modules.by_name.update(dict.fromkeys(unused, Unused()))
        self._pad_token, self._placeholders = config.pad_token, config.placeholders
        self._summed = build.summed
        self._rotaries = list(dict.fromkeys(plan.rotary for plan in config.attentions))
        self._embedding_scale = scale = config.embedding_multiplier
        if config.family.scaled_embedding:
            # transformers rounds this one to the weights' dtype, and the models were trained so.
            self._embedding_scale = torch.tensor(scale).to(kernels.dtype).item()
        # Once the last block with a cache of its own has filled it, only the output rows matter.
        specs = enumerate(self.cache_specs())
        self._last = max(depth for depth, spec in specs if not isinstance(spec, SharedSpec))
        # One native call can neither drop rows, as that block does, nor sum across ranks.
        self.fused = None if shard else fuse(self.blocks[: self._last], kernels)

    @property
    def nbytes(self) -> int:
        return self.modules.nbytes

    def cache_specs(self) -> list[CacheSpec]:
        return [block.mixer.cache_spec for block in self.blocks]

    def regime(self, prompt_length: int, length: int) -> str:
        return str([rotary.regime(prompt_length, length) for rotary in self._rotaries])

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self._embedding(self._ids(batch), batch.adapters)

    def forward(self, batch: ForwardBatch, cache: Cache) -> Tensor:
        residual, delta, done = self.embed(batch), None, 0
        if batch.adapters.own:
            residual = batch.adapters.own.embedding(residual)
        if self._embedding_scale != 1:
            residual.mul_(self._embedding_scale)
        if self._layer_inputs:
            self._layer_inputs.prepare(self._ids(batch), residual, batch)
        if self.fused and self.fused.covers(batch.adapters):
            delta, done = self.fused(residual, batch, cache), len(self.fused.attentions)
        for number, block in enumerate(self.blocks[done:], done):
            residual, delta = block(
                residual, delta, batch, cache[number], outputs_only=number == self._last
            )
        return self._norm.after_adding(residual, delta, batch.output_adapters)

    def head(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self._head(hidden, batch.output_adapters)

    def connect(self, all_reduce: Callable[[Tensor], None]) -> None:
        for layer in self._summed:
            layer.all_reduce = all_reduce

    def _ids(self, batch: ForwardBatch) -> Tensor:
        """The tokens as they are embedded."""
        ids = batch.token_ids
        for token in self._placeholders:
            ids = ids.masked_fill(ids == token, self._pad_token or 0)
        return ids
