"""Who holds which block of the KV cache, and which prefixes can be shared. No tensors here."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by all that came before it. The chain starts at the adapter's digest."""
    return hashlib.sha256(parent + array("I", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, count: int) -> None:
        self._users = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused but remembered, oldest first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is remembered."""
        found = []
        for key in keys:
            if key not in self._by_key:
                break
            found.append(self._by_key[key])
        return found

    def can_allocate(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(block in self._idle for block in shared) <= self.free

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        """Takes the shared blocks, followed by `count` new ones."""
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._take() for _ in range(count))]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def remember(self, block: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix is forgotten from its end.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block
