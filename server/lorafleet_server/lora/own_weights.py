"""Adapters' norm gains and embedding rows within a CUDA graph, which can follow no override.

Gains are gathered from the arena, by a table. Tokens whose adapter changes the embedding are
embedded before the replay, into a buffer that the graph reads.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lorafleet_kernels.tables import LoraWeights
from lorafleet_server.lora.arena import PAGE

GAIN = "gain"  # a norm's tensor in the arena
BASE_GAIN = -1  # in place of a page, for a norm that an adapter leaves alone


class OwnWeightTables(NamedTuple):
    """A step's part of a graph's tables."""

    tokens: Tensor  # [tokens, 2]: its row of `gain_pages`, and whether it has been embedded
    gain_pages: Tensor  # [sequences, norms]: where in the arena each gain starts


@dataclass(frozen=True)
class OwnWeights:
    """What each row of a batch has in place of the base's gains and embedding."""

    floats: Tensor  # the arena
    page_floats: int
    gain_pages: Tensor  # [rows, norms]
    has_gain: Tensor  # [rows, norms]
    embedded: Tensor  # [tokens, hidden]
    is_embedded: Tensor  # [tokens, 1]

    @classmethod
    def of(cls, tables: OwnWeightTables, weights: LoraWeights, embedded: Tensor) -> Self:
        """Spreads the tables over the step's tokens, on the device."""
        pages = tables.gain_pages[tables.tokens[:, 0]].long()
        page_floats = PAGE * weights.arena.itemsize // torch.float32.itemsize
        is_embedded = tables.tokens[:, 1:].bool()
        return cls(weights.floats, page_floats, pages, pages != BASE_GAIN, embedded, is_embedded)

    def at(self, rows: Tensor) -> Self:
        """The same for some of the rows, which are past the embedding."""
        return replace(self, gain_pages=self.gain_pages[rows], has_gain=self.has_gain[rows])

    def gains(self, norm: int, base: Tensor) -> Tensor:
        """A gain for each row, given a norm's number and its gain in the base."""
        from_each_page = self.floats.unfold(0, len(base), self.page_floats)  # a view
        own = from_each_page[self.gain_pages[:, norm]]
        return torch.where(self.has_gain[:, norm, None], own, base)

    def embedding(self, base: Tensor) -> Tensor:
        """Each token's row of the embedding, given the base's."""
        return torch.where(self.is_embedded, self.embedded, base)
