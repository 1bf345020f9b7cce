"""The processes that validate. One costs a second to start, so quick jobs share a few."""

import asyncio
import contextlib
import json
import weakref
from asyncio.subprocess import Process
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from lorafleet_adapters import limits
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.workers import memory as worker_memory
from lorafleet_adapters.workers import process as worker_process

MOST = 8
_MOST_FOR_A_TENANT = 6
_PROMPT = 2  # that start with no wait, or each reply's way through a busy loop would set the pace
_SLOW_SECONDS = 0.4  # another starts once every job has taken this long for each worker
_START_SECONDS = 2.0
_IDLE_SECONDS = 30.0  # after which all but one end

_tenant: ContextVar[str | None] = ContextVar("tenant", default=None)


@contextlib.contextmanager
def on_behalf_of(namespace: str) -> Iterator[None]:
    """The block's jobs are that tenant's, whose slow adapters must leave workers for others."""
    token = _tenant.set(namespace)
    try:
        yield
    finally:
        _tenant.reset(token)


class _OutOfMemory(Exception):
    def __init__(self, alone: bool) -> None:
        self.alone = alone


class Validators:
    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._slow_at: dict[object, float] = {}  # for each job under way
        self._shares = weakref.WeakValueDictionary[str, asyncio.Semaphore]()  # by tenant
        self._line = asyncio.Lock()
        self._second_try = asyncio.Lock()
        self._freed = asyncio.Event()
        self._trimming: asyncio.Task[None] | None = None

    async def ask(self, job: dict[str, Any]) -> dict[str, Any]:
        if (tenant := _tenant.get()) is None:
            return await self._ask(job)
        async with self._shares.setdefault(tenant, asyncio.Semaphore(_MOST_FOR_A_TENANT)):
            return await self._ask(job)

    async def _ask(self, job: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(_OutOfMemory):
            return await self._try(job)
        # Other jobs and idle workers may have had the memory, so these go one at a time.
        async with self._second_try:
            await self.close()
            try:
                return await self._try(job)
            except _OutOfMemory as error:
                message = "reading the adapter takes more memory than the container has free."
                if error.alone:
                    raise Refusal(Reason.TOO_LARGE, f"{message} Raise its limit.") from None
                raise Refusal(Reason.INSUFFICIENT_CAPACITY, message) from None

    async def _try(self, job: dict[str, Any]) -> dict[str, Any]:
        async with self._line:
            worker = await self._next_free()
            seconds = _SLOW_SECONDS * (len(self._slow_at) + 1) + (0 if worker else _START_SECONDS)
            self._slow_at[turn := object()] = asyncio.get_running_loop().time() + seconds
        try:
            worker = worker or await _start()
            reply = await _exchange(worker, job)
        except BaseException:
            if worker:
                await _stop(worker)
            raise
        else:
            if (self._idle or len(self._slow_at) > 1) and not worker_memory.has_room():
                await _stop(worker)
            else:
                self._idle.append(worker)
            if len(self._idle) > 1 and (not self._trimming or self._trimming.done()):
                self._trimming = asyncio.create_task(self._trim())
            return reply
        finally:
            del self._slow_at[turn]
            self._freed.set()

    async def close(self) -> None:
        if self._trimming:
            self._trimming.cancel()
        while self._idle:
            await _stop(self._idle.pop())

    async def _next_free(self) -> Process | None:
        """None if another is to be started."""
        while True:
            self._idle = [worker for worker in self._idle if worker.returncode is None]
            if self._idle:
                return self._idle.pop()
            all_slow_at = max(self._slow_at.values()) if len(self._slow_at) >= _PROMPT else 0
            may_grow = not self._slow_at or (len(self._slow_at) < MOST and worker_memory.has_room())
            if may_grow and all_slow_at <= asyncio.get_running_loop().time():
                return None
            self._freed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(all_slow_at if may_grow else None):
                    await self._freed.wait()

    async def _trim(self) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        while len(self._idle) > 1:
            await _stop(self._idle.pop(0))


async def _start() -> Process:
    command = worker_process.command("lorafleet_adapters.workers.validation")
    return await asyncio.create_subprocess_exec(*command, **worker_process.options())


async def _exchange(worker: Process, job: dict[str, Any]) -> dict[str, Any]:
    assert worker.stdin and worker.stdout
    worker.stdin.write(json.dumps(job, default=str).encode() + b"\n")
    seconds = limits.current().validation_seconds
    try:
        with worker_memory.watching(worker.pid) as watched:
            line = await asyncio.wait_for(worker.stdout.readline(), seconds)
    except TimeoutError:
        problem = f"reading the adapter took more than {seconds:g} seconds"
        raise limits.exceeded("validation_seconds", problem) from None
    if watched.killed:
        raise _OutOfMemory(watched.alone)
    if not line:
        message = f"the process that read the adapter ended with status {await worker.wait()}."
        raise Refusal(Reason.LOAD_FAILED, message, retry=True)
    reply: dict[str, Any] = json.loads(line)
    return reply


async def _stop(worker: Process) -> None:
    if worker.returncode is None:
        worker_memory.kill(worker.pid)
    await worker.wait()
