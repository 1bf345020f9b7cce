"""Threads for blocking calls: for one that may never return, and pools that outlive a fork."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


async def in_own_thread(call: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, a call that hangs fills no pool and does not delay exit."""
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
    """For a module's own use. A fork has none of its threads, and would wait for an idle one."""
    pool = ThreadPoolExecutor(size, name)
    os.register_at_fork(after_in_child=lambda: ThreadPoolExecutor.__init__(pool, size, name))
    return pool
