"""Threads for blocking calls: one for a call that may hang, and executors that survive a fork."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


async def in_own_thread(call: Callable[[], T]) -> T:
    """Runs `call` in a new daemon thread, so that a hang fills no pool and delays no exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def fork_safe_executor(size: int | None, name: str) -> ThreadPoolExecutor:
    """An executor that resets itself in a forked child, which inherits none of its threads."""
    pool = ThreadPoolExecutor(size, name)
    os.register_at_fork(after_in_child=lambda: ThreadPoolExecutor.__init__(pool, size, name))
    return pool
