"""Lends the KV cache the part of the arena that no adapter is in. No tensors here.

Both lie in one buffer, whose addresses never change:

    | the cache's own blocks | adapters ->          <- borrowed blocks |
                             | the arena                               |

The cache borrows only once running requests hold all its own blocks, and from the far end. So the
two meet only when memory is full. The adapters then win, and the requests in their way are
pre-empted. `beside_steps` keeps an adapter's load behind a step that still uses those blocks.
"""

from collections import Counter
from collections.abc import Sequence

from lorafleet_server.engine.cache.blocks import BlockPool
from lorafleet_server.engine.scheduling.scheduler import Scheduler
from lorafleet_server.lora.residency import Residency


class BorrowingPool(BlockPool):
    """A pool of `own` blocks, followed by `borrowed` ones that the arena can take back."""

    def __init__(self, own: int, borrowed: int) -> None:
        super().__init__(own)
        self.total += borrowed
        self._own = own
        self._first = own  # the lowest block that is still lent
        self._vacant = bytearray(own) + b"\1" * borrowed  # by block: lent, and with no user
        self._borrowers: Counter[int] = Counter()  # the users of each that has any

    @property
    def free(self) -> int:
        return super().free + len(self._vacant) - self._first - len(self._borrowers)

    def can_allocate(self, count: int, shared: Sequence[int] = ()) -> bool:
        return super().can_allocate(count + sum(self._vacant[block] for block in shared), shared)

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        super().allocate(0, [block for block in shared if block < self._own])
        for block in shared:
            if block >= self._own:
                self._use(block)
        blocks = super().allocate(min(count, super().free))
        block = len(self._vacant)
        while len(blocks) < count:
            blocks.append(block := self._vacant.rindex(1, self._first, block))
            self._forget(block)
            self._use(block)
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        super().release([block for block in blocks if block < self._own])
        for block in blocks:
            if block >= self._own:
                self._borrowers[block] -= 1
                if not self._borrowers[block]:
                    del self._borrowers[block]
                    self._vacant[block] = 1

    def in_the_way(self, count: int) -> set[int]:
        """Those of the arena's first `count` blocks that have a user."""
        return {b for b in range(self._first, self._own + count) if b in self._borrowers}

    def leave(self, count: int) -> None:
        """Leaves the arena its first `count` blocks, which must have no user, and uses the rest."""
        first = min(self._own + count, len(self._vacant))
        for block in range(self._first, first):
            self._forget(block)
        self._first, self.total = first, self._own + len(self._vacant) - first

    def _use(self, block: int) -> None:
        self._borrowers[block] += 1
        self._vacant[block] = 0

    def _forget(self, block: int) -> None:
        if block in self._keys:
            del self._by_key[self._keys.pop(block)]


def lend_arena(adapters: Residency, scheduler: Scheduler, block_bytes: int) -> None:
    """Has a scheduler that has no request yet use all of `adapters.buffer` that is free."""
    own = scheduler.cache.pool.total
    scheduler.cache.pool = pool = BorrowingPool(own, adapters.buffer.nbytes // block_bytes - own)

    def resize(arena_bytes: int) -> None:
        count = -(-arena_bytes // block_bytes)
        if blocks := pool.in_the_way(count):
            for sequence in reversed(list(scheduler.running)):
                if not all(map(blocks.isdisjoint, sequence.blocks)):
                    scheduler.batch.preempt(sequence)
        pool.leave(count)

    adapters.on_resize = resize
