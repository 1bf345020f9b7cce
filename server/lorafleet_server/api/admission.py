"""How much of a pod one adapter's requests may take: places in its queue, and its threads."""

import asyncio
import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import Self, TypeVar

from fastapi import Request

from lorafleet_fleet.serving import request_limits
from lorafleet_fleet.serving.replies import DIGEST_HEADER, POD_HEADER
from lorafleet_fleet.serving.web import ApiError

T = TypeVar("T")

BACKLOG = 4096  # tokens or events that a reply may be ahead of its reader, before it is paused
_THREADS = 2  # of one adapter's at a time; every pool that they are drawn from has at least four


def is_check(model: str, request: Request) -> bool:
    """Whether it is one of the operator's `spec.checks`, which are not billed.

    A served name may look like a digest, but a router also names the pod, and only a holder of the
    admin token gets past `Holdings.resolve` with a digest.
    """
    return request.headers.get(DIGEST_HEADER) == model and POD_HEADER not in request.headers


class Admission:
    def __init__(self) -> None:
        self._queue, self._checks = _Queue(), _Queue()
        self._semaphores = weakref.WeakValueDictionary[Hashable, asyncio.Semaphore]()

    def reserve(self, digest: str | None, choices: int, is_check: bool = False) -> "Reservation":
        """Takes a request's places, or refuses it. Checks have a queue of their own."""
        return (self._checks if is_check else self._queue).take(digest, choices)

    async def run_limited(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """For work on a thread, so that a slow template or schema holds up only its own line."""
        semaphore = self._semaphores.setdefault(key, asyncio.Semaphore(_THREADS))
        await semaphore.acquire()
        task = asyncio.ensure_future(work())
        task.add_done_callback(lambda _: semaphore.release())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or it is logged
        return await asyncio.shield(task)  # a thread goes on though its client has left


class _Queue:
    """An adapter may hold as many places as it leaves free, so a flood never takes the last."""

    def __init__(self) -> None:
        self._held: Counter[str | None] = Counter()
        self._total = 0

    def take(self, digest: str | None, choices: int) -> "Reservation":
        length = request_limits.current().queue_length
        size = max(1, min(choices, length // 4))  # so that a pod with light traffic takes any
        if self._held[digest] + size > length - self._total - size + 1:
            message = (
                f"This model has its share of the {length:,} places in the pod's queue "
                "(the limit queueLength). Try again shortly."
            )
            raise ApiError(429, "queue_full", message)
        return Reservation(functools.partial(self._count, digest), size)

    def _count(self, digest: str | None, change: int) -> None:
        self._total += change
        self._held[digest] += change
        if not self._held[digest]:
            del self._held[digest]


class Reservation:
    """A request's places in a queue. It holds them only while the engine has work to do for it."""

    def __init__(self, count: Callable[[int], None], size: int) -> None:
        self._count = count
        self._size = size
        self._held = 0
        self._hold(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._hold(0)

    @contextlib.contextmanager
    def vacated(self) -> Iterator[None]:
        """While its reader lags. It comes back even to a full queue, since its reply has begun."""
        self.release()
        yield
        self._hold(self._size)

    def _hold(self, size: int) -> None:
        self._count(size - self._held)
        self._held = size
