"""Runs of dense blocks as one native call, which spares a CPU the Python between operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.stack import LayerWeights, RunStack, Stack
from lorafleet_kernels.tables import AttentionBatch, KVCache
from lorafleet_server.lora.batch import AdapterBatch
from lorafleet_server.models.batch import ForwardBatch
from lorafleet_server.models.interface import Cache, PagedSpec
from lorafleet_server.models.layers.attention import Attention
from lorafleet_server.models.layers.block import Block
from lorafleet_server.models.layers.mlp import GatedMlp


@dataclass(frozen=True)
class FusedBlocks:
    """A decoder's first blocks. They give the same bits as they do one operation at a time."""

    run: RunStack
    attentions: Sequence[Attention]
    modules: frozenset[str]

    def covers(self, adapters: AdapterBatch) -> bool:
        """False if an adapter overrides one of its modules, which only Python applies."""
        return all(self.modules.isdisjoint(b.overrides) for _, b in adapters.overriding)

    def __call__(self, residual: Tensor, batch: ForwardBatch, cache: Cache) -> Tensor:
        """Updates the residual in place, and returns the last block's `delta`."""
        angles = [attention.angles(batch) for attention in self.attentions]
        tables = cast(Sequence[AttentionBatch], batch.attention[: len(angles)])
        pages = cast(Sequence[KVCache], cache[: len(angles)])
        return self.run(residual, pages, angles, tables, batch.adapters.lora)


def fuse(blocks: Sequence[Block], kernels: Kernels) -> FusedBlocks | None:
    """As many of the first blocks as the kernels can run in one call."""
    layers, attentions, shared = [], [], None
    modules: set[str] = set()
    for block in blocks:
        attention, mlp = block.mixer, block.mlp
        if type(attention) is not Attention or type(mlp) is not GatedMlp:
            break
        if not (_is_plain(block) and attention.is_plain):
            break
        cache = cast(PagedSpec, attention.cache_spec)
        linears = (attention.qkv, attention.out, mlp.gate_up, mlp.down)
        eps = block.input_norms[0].eps
        settings = (attention.heads, eps, mlp.gelu, attention.interleaved_rotary)
        sizes = (cache.kv_heads, cache.head_dim, mlp.gate_up.projection.widths)
        if any(len(linear.weights) > 1 for linear in linears) or mlp.down.input_scale != 1:
            break
        if shared not in (None, (settings, sizes)):
            break
        norms = (block.input_norms, block.output_norms, attention.head_norms)
        gains, output_gains, head_gains = ([norm.gain for norm in group] for group in norms)
        products = [(linear.weights[0], linear.projection) for linear in linears]
        layers.append(LayerWeights(products, gains, output_gains, head_gains, attention.scoring))
        attentions.append(attention)
        modules.update(name for linear in linears for name in linear.names)
        modules.update(norm.name for group in norms for norm in group)
        shared = settings, sizes
    run = shared and kernels.stack(Stack(layers, *shared[0]))
    return FusedBlocks(run, attentions, frozenset(modules)) if run else None


def _is_plain(block: Block) -> bool:
    """Whether it joins its parts as a `Stack` does. A subclass may do anything."""
    return type(block) is Block and bool(block.input_norms) and block.residual_multiplier == 1
