"""How much of a pod one adapter's requests may take: places in its queue, and its threads."""

import asyncio
import contextlib
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import TypeVar

from lorafleet_fleet import request_limits
from lorafleet_fleet.web import ApiError

T = TypeVar("T")

_THREADS = 2  # of one adapter's at a time; every pool that they are drawn from has at least four


class Admission:
    def __init__(self) -> None:
        self._queue, self._checks = _Queue(), _Queue()
        self._turns = weakref.WeakValueDictionary[Hashable, asyncio.Semaphore]()

    def place(
        self, model: str | None, digest: str | None, choices: int
    ) -> contextlib.AbstractContextManager[None]:
        """Held until the request ends. The operator asks its checks with the digest for a name."""
        return (self._checks if digest and model == digest else self._queue).place(digest, choices)

    async def in_turn(self, line: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """For work on a thread, so that a slow template or schema holds up only its own line."""
        turns = self._turns.setdefault(line, asyncio.Semaphore(_THREADS))
        await turns.acquire()
        task = asyncio.ensure_future(work())
        task.add_done_callback(lambda _: turns.release())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or it is logged
        return await asyncio.shield(task)  # a thread goes on though its client has left


class _Queue:
    """An adapter may hold as many places as it leaves free, so a flood never takes the last."""

    def __init__(self) -> None:
        self._held: Counter[str | None] = Counter()
        self._total = 0

    @contextlib.contextmanager
    def place(self, digest: str | None, choices: int) -> Iterator[None]:
        length = request_limits.current().queue_length
        size = max(1, min(choices, length // 4))  # so that a pod with light traffic takes any
        if self._held[digest] + size > length - self._total - size + 1:
            message = (
                f"This model has its share of the {length:,} places in the pod's queue "
                "(the limit queueLength). Try again shortly."
            )
            raise ApiError(429, "queue_full", message)
        self._held[digest] += size
        self._total += size
        try:
            yield
        finally:
            self._total -= size
            self._held[digest] -= size
            if not self._held[digest]:
                del self._held[digest]
