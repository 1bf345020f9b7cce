"""A run of a decoder's layers, for a backend that computes them in one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from lorafleet_kernels.tables import AttentionBatch, KVCache, LoraBatch, Projection, Scoring
from lorafleet_kernels.weights import PackedWeight


@dataclass(frozen=True)
class LayerWeights:
    """One dense decoder layer: attention, and then a gated MLP."""

    products: Sequence[tuple[PackedWeight, Projection]]  # qkv, out, gate and up, down
    gains: Sequence[Tensor]  # of the norms before attention and before the MLP
    output_gains: Sequence[Tensor]  # of those after them, if there are any
    head_gains: Sequence[Tensor]  # of q and k, if there are any
    scoring: Scoring


@dataclass(frozen=True)
class Stack:
    """Consecutive layers of one shape, and the settings that they share."""

    layers: Sequence[LayerWeights]
    heads: int
    eps: float
    gelu: bool
    interleaved_rotary: bool


# Takes the residual, each layer's cache, angles and attention tables, and the adapters' tables.
# It updates the residual in place, and returns the last layer's output, which is yet to be added.
RunStack = Callable[
    [Tensor, Sequence[KVCache], Sequence[Tensor], Sequence[AttentionBatch], LoraBatch | None],
    Tensor,
]
