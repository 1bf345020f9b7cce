"""The time that a stopping server gives its requests."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import ContextVar

_timeout: ContextVar[asyncio.Timeout | None] = ContextVar("drain", default=None)


class Drained(Exception):
    """A request was still in flight when the drain's time ran out."""


class Drain:
    """Tracks a server's requests, to cancel those that outlast its shutdown."""

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._requests: set[asyncio.Timeout] = set()

    def begin(self, seconds: float) -> None:
        """Gives every request, present or future, until that many seconds from now."""
        self._deadline = asyncio.get_running_loop().time() + seconds
        for timeout in self._requests:
            timeout.reschedule(self._deadline)

    @contextlib.asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        """Wraps one request. It cancels the block at the drain's end, and raises `Drained`."""
        token = _timeout.set(timeout := asyncio.timeout_at(self._deadline))
        try:
            async with timeout:
                self._requests.add(timeout)
                yield
        except TimeoutError:
            if timeout.expired():
                raise Drained from None
            raise
        finally:
            self._requests.discard(timeout)
            _timeout.reset(token)


def is_over() -> bool:
    """Whether the current request is being cancelled by a drain, and not by its client."""
    return (timeout := _timeout.get()) is not None and timeout.expired()
