"""An event loop in a thread of its own, which serves callers in any thread or loop alike."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from lorafleet_server.engine.request import EngineError

Resource = TypeVar("Resource")
T = TypeVar("T")

_CLOSED = "this Engine is closed"
_FORKED = "this Engine belongs to the process that made it. Make another in this one."


class Background(Generic[Resource]):
    """Enters `opening` on its own loop, and runs calls on what that gives until `close`.

    If entering fails, the constructor raises the error.
    """

    def __init__(self, opening: contextlib.AbstractAsyncContextManager[Resource]) -> None:
        self._owner = os.getpid()
        self._closed = False
        self._lock = threading.Lock()  # so that no call begins once the loop is ending
        self._calls: set[asyncio.Task[object]] = set()
        self._resource: Future[Resource] = Future()
        self._loop = asyncio.new_event_loop()
        self._main = self._loop.create_task(self._hold(opening))
        self._thread = threading.Thread(target=self._run, name="lorafleet", daemon=True)
        self._thread.start()
        try:
            self._resource.result()
        except BaseException:
            self.close()
            raise

    def submit(self, call: Callable[[Resource], Awaitable[T]]) -> Future[T]:
        """Starts a call on the loop. Cancelling the future cancels the call."""
        if os.getpid() != self._owner:  # a fork has no loop's thread, so the call would never end
            raise EngineError(_FORKED)
        with self._lock:
            if self._closed:
                raise EngineError(_CLOSED)
            return asyncio.run_coroutine_threadsafe(self._call(call), self._loop)

    def wait(self, call: Callable[[Resource], Awaitable[T]]) -> T:
        """Runs a call on the loop, and blocks until it returns."""
        future = self.submit(call)
        try:
            return future.result()
        finally:
            future.cancel()  # for a Ctrl-C

    def close(self) -> None:
        """Cancels the calls in flight, exits `opening`, and ends the thread."""
        if os.getpid() != self._owner:  # what a fork has inherited is still its parent's
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._main.cancel)
        if threading.current_thread() is not self._thread:  # garbage is collected in any thread
            self._thread.join()

    def _run(self) -> None:
        with contextlib.closing(self._loop), contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._main)

    async def _hold(self, opening: contextlib.AbstractAsyncContextManager[Resource]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                self._resource.set_result(await stack.enter_async_context(opening))
            except Exception as error:
                self._resource.set_exception(error)
            try:
                await asyncio.Event().wait()
            finally:
                for call in self._calls:
                    call.cancel()
                await asyncio.gather(*self._calls, return_exceptions=True)

    async def _call(self, call: Callable[[Resource], Awaitable[T]]) -> T:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            return await call(self._resource.result())
        except asyncio.CancelledError:
            if self._closed:
                raise EngineError(_CLOSED) from None
            raise
        finally:
            self._calls.remove(task)
