"""A server's life: it takes a port, serves, and stops cleanly."""

import asyncio
import contextlib
import math
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Iterator

import uvicorn
from fastapi import FastAPI

from lorafleet_fleet.serving import slow_readers

DRAIN_VARIABLE = "LORAFLEET_DRAIN_SECONDS"
DEFAULT_DRAIN_SECONDS = 25
_FLUSH_SECONDS = 2  # after a drain, to send the errors that end its requests


class StartupError(Exception):
    """A process cannot start. The message is for the person who ran the command."""


def url_of(host: str, port: int) -> str:
    """The HTTP URL of an address, with brackets for IPv6."""
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def bind(host: str, port: int) -> socket.socket:
    """Takes the port now, to fail early. Connections are refused until `serving` begins."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)  # or asyncio leaves Nagle on
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        message = f"cannot listen on {host}:{port} ({error.strerror}). Use --host or --port."
        raise StartupError(message) from error
    return listener


def drain_seconds() -> float:
    """How long a stopping server lets its requests finish."""
    given = os.environ.get(DRAIN_VARIABLE) or DEFAULT_DRAIN_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(given)) < math.inf:
            return seconds
    raise StartupError(f"{DRAIN_VARIABLE} must be 0 or more seconds, not {given!r}.")


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `until_signalled` handles them, since a process may run several servers


@contextlib.asynccontextmanager
async def serving(app: FastAPI, listener: socket.socket) -> AsyncIterator[str]:
    """Serves within the block, and gives its URL. On the way out, requests get time to finish."""
    seconds = drain_seconds()
    config = uvicorn.Config(
        app,
        http=slow_readers.WriteTimeoutProtocol,
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,  # longer than our own clients keep a connection idle
        timeout_graceful_shutdown=math.ceil(seconds) + _FLUSH_SECONDS,
    )
    slow_readers.limit_unsent_bytes(listener)
    try:
        listener.listen(config.backlog)
    except OSError as error:
        raise StartupError(f"cannot listen on {listener.getsockname()}: {error}") from error
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield url_of(*listener.getsockname()[:2])
    finally:
        app.state.drain.begin(seconds)
        server.should_exit = True
        await task


async def until_signalled(main: Awaitable[None]) -> None:
    """Runs `main`, and cancels it on a signal so that its clean-up runs."""
    task = asyncio.ensure_future(main)

    def stop(number: int) -> None:
        # Only another Ctrl-C cuts the clean-up short; a supervisor's SIGTERM may follow the first.
        if number == signal.SIGINT or not task.cancelling():
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def first_to_end(*work: Awaitable[None]) -> None:
    """Runs all until one ends, then stops the rest. Unlike a task group, it raises plain errors."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    done.pop().result()
