"""What one forward pass is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.tables import AttentionBatch, LoraBatch
from lorafleet_kernels.weights import PackedWeight


@dataclass(frozen=True)
class OwnRows:
    """Outputs that an adapter computes from rows of its own, with all its primitives folded in."""

    columns: Tensor  # ascending, in the product's output
    layer: PackedWeight
    bias: Tensor


@dataclass
class OwnEmbedding:
    rows: tuple[Tensor, PackedWeight] | None = None  # ascending token ids, and their rows
    low_rank: tuple[Tensor, Tensor, float] | None = None  # [tokens, rank], [rank, hidden], scale
    gain: Tensor | None = None

    def apply(self, x: Tensor, ids: Tensor, kernels: Kernels) -> Tensor:
        """`x` has the base's rows for `ids`."""
        if self.rows:
            own, layer = self.rows
            places = torch.searchsorted(own, ids).clamp(max=len(own) - 1)
            x = torch.where((own[places] == ids)[:, None], kernels.rows(layer, places), x)
        if self.low_rank:
            a, b, scale = self.low_rank
            x = x.addmm(a[ids].float(), b.float(), alpha=scale)
        return x if self.gain is None else x * self.gain


@dataclass
class OwnWeights:
    """What an adapter has beyond the kernels' tables. Its tensors lie in the arena."""

    vocab_size: int
    embedding: OwnEmbedding | None = None
    gains: dict[str, Tensor] = field(default_factory=dict)  # by norm
    rows: dict[int, list[OwnRows]] = field(default_factory=dict)  # by a product's first module


@dataclass(frozen=True)
class Adapters:
    """Of a run of tokens. Plain LoRA, DoRA and biases need only `lora`."""

    lora: LoraBatch | None
    own: Sequence[tuple[slice, OwnWeights]]


@dataclass(frozen=True)
class Step:
    token_ids: Tensor
    angles: Mapping[str, Tensor]  # by the layer's type
    attention: AttentionBatch
    adapters: Adapters
    sampled_rows: Tensor  # the tokens whose logits are wanted
    sampled_adapters: Adapters  # of those alone
