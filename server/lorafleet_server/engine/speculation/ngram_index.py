"""Finds where a sequence's last few tokens came before, at a cost that its length does not change.

It is a hash table with one position to a slot, as in LZ4. A collision forgets the older n-gram,
which only costs a draft. In return, numpy indexes a whole prompt with no loop over its tokens.
"""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

_HASH_BITS = 31
_MULTIPLIER = 0x4F1BBCDD  # 2**31 over the golden ratio, which spreads keys over the top bits
_SLOTS_PER_NGRAM = 4  # at least, when the table is built
_FEWEST_TOKENS = 1024  # that a table is built for, so that short texts seldom collide


class NgramIndex:
    """The latest end of each n-gram in `tokens`, to which the caller appends.

    n is `shortest`, its doublings, and `longest`. The last token is left for `add`.
    """

    def __init__(self, tokens: "array[int]", shortest: int, longest: int) -> None:
        self._tokens = tokens
        self._sizes = {min(shortest << power, longest) for power in range(longest.bit_length() + 1)}
        self._longest = longest
        self._build(len(tokens))

    def add(self, end: int) -> int:
        """Indexes the n-grams that end at `end`. Returns where the longest last ended, or 0."""
        if end > self._capacity:
            self._build(end)
        tokens, found = self._tokens, 0
        for size, slot in self._slots(tokens, end, min(end, self._longest)):
            earlier, self._ends[slot] = self._ends[slot], end
            if (
                size <= earlier < end
                and tokens[earlier - size : earlier] == tokens[end - size : end]
            ):
                found = earlier
        return found

    def _build(self, end: int) -> None:
        """Makes a table that lasts until the sequence has doubled."""
        self._capacity = 2 * max(end, _FEWEST_TOKENS)
        self._bits = (self._capacity // 2 * len(self._sizes) * _SLOTS_PER_NGRAM).bit_length()
        self._ends = array("i", [0]) * (1 << self._bits)
        table, ends = np.frombuffer(self._ends, np.intc), np.arange(1, end)
        for size, slots in self._slots(np.array(self._tokens), ends, min(end, self._longest)):
            table[slots[size - 1 :]] = ends[size - 1 :]

    def _slots(self, tokens: Any, end: Any, longest: int) -> Iterator[tuple[int, Any]]:
        """Each size, with the slot of its n-gram before `end`. It takes integers or arrays."""
        key = 0
        for size in range(1, longest + 1):
            key = (key + tokens[end - size] + 1) * _MULTIPLIER & (1 << _HASH_BITS) - 1
            if size in self._sizes:
                yield size, key >> _HASH_BITS - self._bits
