"""Keeps the cost of a digest that many objects share linear in their number."""

import asyncio
from collections.abc import Hashable, Iterable

from lorafleet_operator.index import AdapterIndex
from lorafleet_operator.work_queue import WorkQueue

_FEW = 16  # objects, for which a digest is placed at every change
_COOLDOWN_SECONDS = 0.002  # for each object, since placing a digest reads them all


class SharedDigests:
    """Limits how often a shared digest is placed, and how often its objects are reconciled."""

    def __init__(self, index: AdapterIndex, queue: WorkQueue) -> None:
        self._index = index
        self._queue = queue
        self._cooling_down: dict[str, bool] = {}  # by digest, whether it has changed meanwhile
        self._states: dict[str, int] = {}

    def rate_limit(self, digests: Iterable[str]) -> list[str]:
        """The digests to place now. The others are queued again when their cooldown ends."""
        due = []
        for digest in digests:
            if digest in self._cooling_down:
                self._cooling_down[digest] = True
                continue
            due.append(digest)
            if (users := len(self._index.users(digest))) > _FEW:
                self._cooling_down[digest] = False
                seconds = min(users * _COOLDOWN_SECONDS, 5)
                asyncio.get_running_loop().call_later(seconds, self._end_cooldown, digest)
        return due

    def affected(self, digest: str, state: Hashable) -> Iterable[str]:
        """A digest's objects if its `Placer.state_of` differs from the last call's, else none."""
        if not (users := self._index.users(digest)):
            self._states.pop(digest, None)
            return ()
        before, self._states[digest] = self._states.get(digest), hash(state)
        return users if before != self._states[digest] else ()

    def _end_cooldown(self, digest: str) -> None:
        if self._cooling_down.pop(digest):
            self._queue.add_digest(digest)
