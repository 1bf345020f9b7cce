"""How the layers' cache specs become tensors and block tables.

Paged layers are split into cache groups of one size. A sequence has a block table for each group,
so a group of sliding-window layers can free blocks that the others still need. All groups use the
same tensors (the n-th layer of each uses the n-th), so any block can serve any group and there is
one pool, which suits long and short requests alike. Most models have a single group.
"""

import bisect
import math
from collections import Counter
from collections.abc import Sequence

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

_MOST_GROUPS = 8  # each costs the host a set of tables in every step


class CacheLayout:
    """A model's cache groups, and what a block and a sequence cost.

    `step_tokens` is the most that one step computes.
    """

    def __init__(
        self, specs: Sequence[CacheSpec], dtype: torch.dtype, step_tokens: int, groups: int = 1
    ) -> None:
        self._dtype = dtype
        self._step_tokens = step_tokens
        self.windows: list[int] = []  # by group: the widest of its layers'
        self.group_of: list[int | None] = [None] * len(specs)  # by layer; None for a state
        self._tensor_of: dict[int, tuple[int, int, int]] = {}  # KV heads, head size, a number

        paged = [(layer, spec) for layer, spec in enumerate(specs) if isinstance(spec, PagedSpec)]
        paged.sort(key=lambda item: -item[1].window)
        size = -(-len(paged) // groups) or 1
        for first in range(0, len(paged), size):
            taken: Counter[tuple[int, int]] = Counter()
            for layer, spec in paged[first : first + size]:
                shape = spec.kv_heads, spec.head_dim
                self.group_of[layer] = len(self.windows)
                self._tensor_of[layer] = *shape, taken[shape]
                taken[shape] += 1
            self.windows.append(paged[first][1].window)
        for layer, one in enumerate(specs):
            if isinstance(one, SharedSpec):
                self.group_of[layer] = self.group_of[one.layer]
                self._tensor_of[layer] = self._tensor_of[one.layer]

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
        elements = sum(2 * heads * width for heads, width, _ in set(self._tensor_of.values()))
        self.block_bytes = BLOCK_TOKENS * (elements * dtype.itemsize + token_bytes)

    @classmethod
    def best(
        cls, specs: Sequence[CacheSpec], dtype: torch.dtype, step_tokens: int, context: int
    ) -> "CacheLayout":
        """The grouping that gains most on the longest sequence, less what it costs the shortest.

        A short one pays when the layers do not divide evenly, or differ in shape.
        """
        layouts = [cls(specs, dtype, step_tokens, n + 1) for n in range(_MOST_GROUPS)]
        plain = {n: layouts[0].peak_blocks(n) * layouts[0].block_bytes or 1 for n in (1, context)}
        return min(
            layouts,
            key=lambda one: sum(one.peak_blocks(n) * one.block_bytes / plain[n] for n in plain),
        )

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
        names = dict.fromkeys(self._tensor_of.values())
        return self._by_layer(
            {name: KVCache.empty(blocks, *name[:2], self._dtype, device) for name in names},
            slots,
            device,
        )

    def lay_out(self, buffer: Tensor, slots: int = 0) -> Cache:
        """Each layer's cache, as views of a buffer in which each block is one run of bytes."""
        names = list(dict.fromkeys(self._tensor_of.values()))
        pages = [heads * width * BLOCK_TOKENS for heads, width, _ in names for _ in "kv"]
        count = len(buffer) // sum(pages)
        parts = buffer[: count * sum(pages)].view(count, -1).split(pages, dim=1)
        return self._by_layer(
            {
                name: KVCache(
                    keys.unflatten(1, (name[0], -1, BLOCK_TOKENS)),
                    values.unflatten(1, (name[0], BLOCK_TOKENS, -1)),
                )
                for name, keys, values in zip(names, parts[::2], parts[1::2], strict=True)
            },
            slots,
            buffer.device,
        )

    def _by_layer(
        self, tensors: dict[tuple[int, int, int], KVCache], slots: int, device: torch.device
    ) -> Cache:
        def cache(layer: int) -> LayerCache:
            if shapes := self._slot_shapes.get(layer):
                return tuple(lasting((slots, *shape), torch.float32, device) for shape in shapes)
            return tensors[self._tensor_of[layer]] if layer in self._tensor_of else {}

        return [cache(layer) for layer in range(len(self.group_of))]
