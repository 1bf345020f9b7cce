"""Clients that read slowly or not at all: their replies pause, and their connections are closed."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import TypeVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from lorafleet_fleet.serving import request_limits
from lorafleet_fleet.serving.replies import POD_HEADER

T = TypeVar("T")

# Without this limit, the kernel would buffer megabytes and hide a slow reader's progress.
_UNSENT_BYTES = 1 << 17
# A router gets a longer timeout: it drops stalled clients itself, and its buffers hide progress.
_ROUTER_FACTOR = 10
# A large reply gets a shorter one, since it waits in memory. A stream is only paused.
_LARGE_BYTES, _LARGE_FACTOR = 1 << 20, 1 / 20


def limit_unsent_bytes(listener: socket.socket) -> None:
    """Limits what the kernel buffers for each of the listener's connections."""
    with contextlib.suppress(OSError):  # as under gVisor
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


class WriteTimeoutProtocol(HttpToolsProtocol):
    """Aborts a connection whose client has read nothing for the limit `readerSeconds`.

    The application cannot do this: its last write returns at once, and a close waits for the
    client.
    """

    _stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte starts the timer

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def _watch(self, stalled: float = 0) -> None:
        unsent = self.transport.get_write_buffer_size()
        most = request_limits.current().reader_seconds
        if unsent > _LARGE_BYTES:
            most *= _LARGE_FACTOR
        if POD_HEADER.lower().encode() in dict(self.headers or ()):
            most *= _ROUTER_FACTOR
        step = min(1, most)

        def check() -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._watch()
            elif stalled + step < most:
                self._watch(stalled + step)
            else:
                self.transport.abort()

        self._stall = self.loop.call_later(step, check)

    def _stop_watching(self) -> None:
        if self._stall:
            self._stall.cancel()


async def read_ahead(
    source: AsyncGenerator[T],
    most: int,
    paused: Callable[[], contextlib.AbstractContextManager[object]],
) -> AsyncGenerator[T]:
    """Buffers the source's items, so that it can finish before a slow reader does.

    Once it is `most` items ahead, it waits within `paused` until the reader has caught up.
    """
    backlog: deque[T] = deque()
    arrived, emptied = asyncio.Event(), asyncio.Event()

    async def pump() -> None:
        async with contextlib.aclosing(source):
            async for item in source:
                backlog.append(item)
                arrived.set()
                if len(backlog) >= most:
                    await asyncio.sleep(0)  # a reader that keeps up may not have had its turn
                if len(backlog) >= most:
                    emptied.clear()
                    with paused():
                        await emptied.wait()

    pumping = asyncio.create_task(pump())
    pumping.add_done_callback(lambda _: arrived.set())
    try:
        while backlog or not pumping.done():
            if backlog:
                yield backlog.popleft()
            else:
                emptied.set()
                arrived.clear()
                await arrived.wait()
        pumping.result()
    finally:
        backlog.clear()
        pumping.cancel()
        await asyncio.gather(pumping, return_exceptions=True)
