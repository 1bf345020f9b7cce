"""How the layers' cache specs become tensors and block tables.

Paged layers are split into cache groups of about one size in bytes. A sequence has a block table
for each group, so a group of sliding-window layers can free blocks that the others still need.
Each group lays its layers over the same bytes of a block, whatever their shapes. So any block can
serve any group and there is one pool, which suits long and short requests alike. Most models have a
single group.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lorafleet_kernels.memory import lasting
from lorafleet_kernels.tables import BLOCK_TOKENS, NO_WINDOW, KVCache
from lorafleet_server.models.interface import (
    Cache,
    CacheSpec,
    LayerCache,
    PagedSpec,
    RecurrentSpec,
    SharedSpec,
    StateSpec,
)

# Each group costs the host a set of tables in every step, so it must save a share of the memory.
_MOST_GROUPS, _GROUP_COST = 12, 0.01


class _Place(NamedTuple):
    """Where a layer's keys and then its values lie in a block, in elements."""

    offset: int
    kv_heads: int
    head_dim: int

    @property
    def size(self) -> int:
        return 2 * self.kv_heads * self.head_dim * BLOCK_TOKENS


class CacheLayout:
    """A model's cache groups, and what a block and a sequence cost.

    `step_tokens` is the most that one step computes. A group takes layers up to `room` elements.
    """

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        dtype: torch.dtype,
        step_tokens: int,
        room: float = math.inf,
    ) -> None:
        self._dtype = dtype
        self._step_tokens = step_tokens
        self.windows: list[int] = []  # by group: the widest of its layers'
        self.group_of: list[int | None] = [None] * len(specs)  # by layer; None for a state
        self._places: dict[int, _Place] = {}  # by layer

        offset = self._block_size = 0
        for layer, spec in _widest_windows_first(specs):
            place = _Place(offset, spec.kv_heads, spec.head_dim)
            if not self.windows or offset + place.size > room:
                self.windows.append(spec.window)
                place = place._replace(offset=0)
            self.group_of[layer], self._places[layer] = len(self.windows) - 1, place
            offset = place.offset + place.size
            self._block_size = max(self._block_size, offset)
        for layer, one in enumerate(specs):
            if isinstance(one, SharedSpec):
                self.group_of[layer] = self.group_of[one.layer]
                self._places[layer] = self._places[one.layer]

        states = [spec for spec in specs if isinstance(spec, StateSpec)]
        self.has_state = bool(states)  # in layers' own forms, which cannot be copied or captured
        self._slot_shapes = {
            n: s.shapes for n, s in enumerate(specs) if isinstance(s, RecurrentSpec)
        }
        self.is_recurrent = bool(self._slot_shapes)
        slot = sum(math.prod(shape) for shapes in self._slot_shapes.values() for shape in shapes)
        self.sequence_bytes = 4 * slot + sum(spec.sequence_bytes for spec in states)
        if token_bytes := sum(spec.token_bytes for spec in states):
            # State that grows is counted in the blocks, so one group must keep all of them.
            self.windows[:1] = [NO_WINDOW]
        self.block_bytes = self._block_size * dtype.itemsize + BLOCK_TOKENS * token_bytes

    @classmethod
    def best(
        cls, specs: Sequence[CacheSpec], dtype: torch.dtype, step_tokens: int, context: int
    ) -> "CacheLayout":
        """The grouping that gains most on the longest sequence, less what it costs the shortest.

        A short one pays when the layers do not divide evenly.
        """
        sizes = [_Place(0, s.kv_heads, s.head_dim).size for _, s in _widest_windows_first(specs)]
        rooms = sorted(itertools.accumulate(sizes), reverse=True) or [0]
        layouts = [cls(specs, dtype, step_tokens, room) for room in rooms]
        layouts = [layout for layout in layouts if len(layout.windows) <= _MOST_GROUPS]
        plain = {n: layouts[0].peak_blocks(n) * layouts[0].block_bytes or 1 for n in (1, context)}

        def cost(one: "CacheLayout") -> float:
            memory = sum(one.peak_blocks(n) * one.block_bytes / plain[n] for n in plain)
            return memory + _GROUP_COST * len(one.windows)

        return min(layouts, key=cost)

    def most_blocks(self, window: int) -> int:
        """The most that a sequence holds in a group: the window and a step, however aligned."""
        return -(-(window + self._step_tokens + BLOCK_TOKENS - 2) // BLOCK_TOKENS)

    def peak_blocks(self, length: int) -> int:
        """The most that a sequence of this length holds at once, in all groups."""
        whole = -(-length // BLOCK_TOKENS)
        return sum(min(whole, self.most_blocks(window)) for window in self.windows)

    def longest_within(self, blocks: int, length: int) -> int:
        """The longest sequence, up to `length`, that so many blocks can serve."""
        return bisect.bisect_right(range(1, length + 1), blocks, key=self.peak_blocks)

    def allocate(self, blocks: int, device: torch.device, slots: int = 0) -> Cache:
        """Each layer's cache. A `State` starts empty, and its layer fills it."""
        places = dict.fromkeys(self._places.values())
        if sum(place.size for place in places) > self._block_size:  # groups cut a block unalike
            return self.lay_out(lasting((blocks * self._block_size,), self._dtype, device), slots)
        paged = {
            place: KVCache.empty(blocks, place.kv_heads, place.head_dim, self._dtype, device)
            for place in places
        }
        return self._by_layer(paged, slots, device)

    def lay_out(self, buffer: Tensor, slots: int = 0) -> Cache:
        """Each layer's cache, as views of a buffer in which each block is one run of bytes."""
        count = len(buffer) // self._block_size
        blocks = buffer[: count * self._block_size].view(count, -1)

        def view(place: _Place) -> KVCache:
            keys, values = blocks.narrow(1, place.offset, place.size).chunk(2, dim=1)
            return KVCache(
                keys.unflatten(1, (place.kv_heads, -1, BLOCK_TOKENS)),
                values.unflatten(1, (place.kv_heads, BLOCK_TOKENS, -1)),
            )

        paged = {place: view(place) for place in self._places.values()}
        return self._by_layer(paged, slots, buffer.device)

    def _by_layer(self, paged: dict[_Place, KVCache], slots: int, device: torch.device) -> Cache:
        def cache(layer: int) -> LayerCache:
            if shapes := self._slot_shapes.get(layer):
                return tuple(lasting((slots, *shape), torch.float32, device) for shape in shapes)
            return paged[self._places[layer]] if layer in self._places else {}

        return [cache(layer) for layer in range(len(self.group_of))]


def _widest_windows_first(specs: Sequence[CacheSpec]) -> list[tuple[int, PagedSpec]]:
    paged = [(layer, spec) for layer, spec in enumerate(specs) if isinstance(spec, PagedSpec)]
    return sorted(paged, key=lambda item: -item[1].window)
