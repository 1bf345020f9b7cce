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

# The kernel would take megabytes, and then hide a slow reader's progress for minutes.
_UNSENT_BYTES = 1 << 17
# A router drops its own stalled readers, and its buffers hide a slow one's progress from a pod.
_ROUTER_PATIENCE = 10
# A stream is paused and costs little to keep, but a whole reply waits in memory.
_LARGE_BYTES, _LARGE_PATIENCE = 1 << 20, 1 / 20


def limit_unsent_bytes(listener: socket.socket) -> None:
    """Its connections inherit this."""
    with contextlib.suppress(OSError):  # as under gVisor
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


class ImpatientProtocol(HttpToolsProtocol):
    """Aborts a connection whose client has taken nothing for the limit `readerSeconds`.

    The application cannot: its last write returns at once, and a close waits for the client.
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
            most *= _LARGE_PATIENCE
        if POD_HEADER.lower().encode() in dict(self.headers or ()):
            most *= _ROUTER_PATIENCE
        step = min(1, most)

        def look() -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._watch()
            elif stalled + step < most:
                self._watch(stalled + step)
            else:
                self.transport.abort()

        self._stall = self.loop.call_later(step, look)

    def _stop_watching(self) -> None:
        if self._stall:
            self._stall.cancel()


async def read_ahead(
    source: AsyncGenerator[T],
    most: int,
    paused: Callable[[], contextlib.AbstractContextManager[object]],
) -> AsyncGenerator[T]:
    """The source's items. It runs at its own pace, so that it can end before its reader does.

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
