"""A base model's linear layers, as the kernels hold them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

GROUP_STEP = 16  # a group's size is a multiple of this


def unpack_nibbles(words: Tensor) -> Tensor:
    """int32 [rows, columns] as uint8 [8 * rows, columns], each word's lowest nibble first."""
    nibbles = words.new_empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for place in range(8):
        nibbles[:, place] = words >> 4 * place & 15
    return nibbles.flatten(0, 1)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """The inverse of `unpack_nibbles`."""
    words = nibbles.new_zeros(-(-len(nibbles) // 8), nibbles.shape[1], dtype=torch.int32)
    for place in range(8):
        part = nibbles[place::8]
        words[: len(part)] |= part.int() << 4 * place
    return words


@dataclass(frozen=True)
class FourBit:
    """A 4-bit weight: (nibble - zero) * scale, with a zero and a scale for each group of inputs."""

    words: Tensor  # int32 [inputs / 8, outputs]
    scales: Tensor  # float32 [groups, outputs]
    zeros: Tensor  # uint8 [groups, outputs]
    group_size: int
    in_features: int
    order: Tensor | None = None  # the input that each row belongs to, if they were sorted by group

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[1], self.in_features

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes + self.zeros.nbytes

    def map(self, change: Callable[[Tensor], Tensor]) -> "FourBit":
        words, scales, zeros = map(change, (self.words, self.scales, self.zeros))
        return replace(self, words=words, scales=scales, zeros=zeros)

    def outputs(self, rows: slice) -> "FourBit":
        return self.map(lambda part: part[:, rows])

    @staticmethod
    def joined(weights: Sequence["FourBit"]) -> "FourBit | None":
        """Their outputs side by side, or None if they group their inputs differently."""
        kinds = {(w.group_size, w.order is None or tuple(w.order.tolist())) for w in weights}
        if len(kinds) > 1:
            return None
        parts = zip(*((w.words, w.scales, w.zeros) for w in weights), strict=True)
        words, scales, zeros = (torch.cat(part, dim=1) for part in parts)
        return replace(weights[0], words=words, scales=scales, zeros=zeros)

    def ordered(self, x: Tensor) -> Tensor:
        """The inputs `x`, in the order of this weight's rows."""
        return x if self.order is None else x.index_select(1, self.order)

    def dense(self) -> Tensor:
        """Dequantises to float32 [outputs, inputs]."""
        groups = torch.arange(self.in_features, device=self.words.device) // self.group_size
        weight = unpack_nibbles(self.words)[: self.in_features].float()
        weight = weight.sub_(self.zeros[groups]).mul_(self.scales[groups])
        return (weight if self.order is None else weight[self.order.argsort()]).T


@dataclass(frozen=True)
class PackedWeight:
    """A linear layer's weight and bias, in the layout of the backend that packed them."""

    weight: Tensor | FourBit
    bias: Tensor | None
    out_features: int
    in_features: int
