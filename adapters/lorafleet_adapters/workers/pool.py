"""Pools of worker processes, for untrusted input that may take any time, memory or stack.

A process can be killed, which a thread cannot. A job goes to its worker as a pickle. The reply
comes back as one line of JSON, so that a compromised worker cannot run code in its parent.
"""

import asyncio
import atexit
import contextlib
import json
import os
import pickle
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.workers import memory
from lorafleet_adapters.workers.process import JOB_RAISED, Worker
from lorafleet_adapters.workers.threads import in_own_thread

_SLOW_SECONDS = 0.4  # a job counts as slow after this long for each busy worker
_START_SECONDS = 2.0  # added for a job that has to start its worker
_MEMORY_POLL_SECONDS = 0.05
_KILLED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)  # as when the node lacks memory

_tenant: ContextVar[str | None] = ContextVar("tenant", default=None)
_pools = weakref.WeakSet["WorkerPool"]()


@dataclass(frozen=True)
class PoolLimits:
    """How many workers a pool runs."""

    size: int = 4
    eager: int = 4  # these start on demand, and the others only once every running job is slow
    per_tenant: int = 4  # for the jobs of `run_async` under one `on_behalf_of`
    idle_seconds: float | None = None  # after which all idle workers but one are stopped


class WorkerLost(Exception):
    """The job crashed its worker or used up its CPU time. A second try would end the same way."""


class TimedOut(WorkerLost):
    """The job ran past its deadline."""


class OutOfMemory(WorkerLost):
    """The job does not fit in the container's memory, even with no other large job beside it."""


@contextlib.contextmanager
def on_behalf_of(namespace: str) -> Iterator[None]:
    """Counts the block's jobs against that tenant, so that its slow ones cannot fill a pool."""
    token = _tenant.set(namespace)
    try:
        yield
    finally:
        _tenant.reset(token)


@dataclass(eq=False)
class _Job:
    data: bytes
    wall_seconds: float | None = None
    is_aborted: bool = False
    _worker: Worker | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def exchange(self, worker: Worker) -> bytes:
        """Gives the worker's reply, or nothing if it has died. Raises `TimedOut` if aborted."""
        with self._lock:
            if self.is_aborted:
                raise TimedOut
            self._worker = worker
        deadline = threading.Timer(self.wall_seconds, self.abort) if self.wall_seconds else None
        try:
            if deadline:
                deadline.daemon = True
                deadline.start()
            line = worker.exchange(self.data)
        finally:
            if deadline:
                deadline.cancel()
            with self._lock:
                self._worker = None
        if self.is_aborted:
            raise TimedOut
        return line

    def abort(self) -> bool:
        """Ends the job from another thread. Returns whether a worker had to be killed."""
        with self._lock:
            self.is_aborted = True
            if self._worker:
                memory.kill(self._worker.pid)
            return self._worker is not None


class WorkerPool:
    """Runs jobs in processes that start when needed. Each runs `module`, which calls `serve_jobs`.

    A job that fails through its own fault raises `WorkerLost`. One whose worker is killed for
    another cause is tried once more, and then raises a `Refusal` that may be retried.
    """

    def __init__(self, module: str, limits: PoolLimits | None = None) -> None:
        self._module = module
        self._limits = limits or PoolLimits()
        self._reset()
        _pools.add(self)

    def run(self, cpu_seconds: float, *arguments: object) -> Any:
        """Blocks until a worker has done the job within that much CPU time. Any thread may call."""
        return self._run(_Job(pickle.dumps((cpu_seconds, arguments))))

    async def run_async(self, wall_seconds: float, *arguments: object) -> Any:
        """As `run`, with a deadline from when the job gets a worker. Cancelling kills it."""
        async with contextlib.AsyncExitStack() as stack:
            if (tenant := _tenant.get()) is not None:
                share = asyncio.Semaphore(self._limits.per_tenant)
                await stack.enter_async_context(self._shares.setdefault(tenant, share))
            await stack.enter_async_context(self._threads)
            job = _Job(pickle.dumps((0, arguments)), wall_seconds)
            running = asyncio.ensure_future(in_own_thread(lambda: self._run(job)))
            try:
                return await asyncio.shield(running)
            finally:
                if job.abort():  # the caller may remove the job's files once its worker has gone
                    await asyncio.gather(running, return_exceptions=True)
                running.cancel()

    def close(self, keep: int = 0) -> None:
        """Stops the idle workers, but for the `keep` that were used last. The pool stays usable."""
        with self._changed:
            stopping = self._idle[: max(0, len(self._idle) - keep)]
            del self._idle[: len(stopping)]
        for worker in stopping:
            worker.stop()

    def _reset(self) -> None:
        self._idle: list[Worker] = []
        self._slow_at: dict[_Job, float] = {}  # for each job that has a worker
        self._changed = threading.Condition()  # guards those two
        self._queue = threading.Lock()  # held by the job that is next
        self._second_try = threading.Lock()
        self._trim: threading.Timer | None = None
        self._threads = asyncio.Semaphore(self._limits.size)
        self._shares = weakref.WeakValueDictionary[str, asyncio.Semaphore]()  # by tenant

    def _run(self, job: _Job) -> Any:
        try:
            return self._try(job)
        except (OutOfMemory, Refusal):
            pass
        # Other jobs and idle workers may have had the memory, so second tries go one at a time.
        with self._second_try:
            self.close()
            return self._try(job)

    def _try(self, job: _Job) -> Any:
        worker, is_reusable = self._acquire(job), False
        try:
            if job.is_aborted:  # while it waited, so the worker is as good as it was
                is_reusable = True
                raise TimedOut
            worker = worker or Worker(self._module)
            with memory.watching(worker.pid) as watched:
                line = job.exchange(worker)
            if not line:
                raise _failure(worker.wait(), watched)
            reply, is_fit = json.loads(line)
            is_reusable = is_fit and not watched.killed
            return reply
        finally:
            self._release(job, worker, is_reusable)

    def _acquire(self, job: _Job) -> Worker | None:
        """Waits for an idle worker, or until the job may start one, for which it returns None."""
        with self._queue, self._changed:
            while not (worker := self._take_idle()) and (wait := self._seconds_until_growth()) != 0:
                self._changed.wait(wait)
            seconds = _SLOW_SECONDS * (len(self._slow_at) + 1) + (0 if worker else _START_SECONDS)
            self._slow_at[job] = time.monotonic() + seconds
            return worker

    def _take_idle(self) -> Worker | None:
        while self._idle:
            if (worker := self._idle.pop()).poll() is None:
                return worker
            worker.stop()
        return None

    def _seconds_until_growth(self) -> float | None:
        """How long to wait before one more worker may start. None if the pool is full."""
        busy = len(self._slow_at)
        if busy >= self._limits.size:
            return None
        if busy and not memory.has_room():
            return _MEMORY_POLL_SECONDS
        if busy < self._limits.eager:
            return 0
        return max(0, max(self._slow_at.values()) - time.monotonic())

    def _release(self, job: _Job, worker: Worker | None, is_reusable: bool) -> None:
        is_spare = self._idle or len(self._slow_at) > 1
        if worker and not (is_reusable and (not is_spare or memory.has_room())):
            worker.stop()
            worker = None
        with self._changed:
            del self._slow_at[job]
            self._idle += [worker] if worker else []
            self._changed.notify()
            seconds = self._limits.idle_seconds
            if seconds and len(self._idle) > 1 and not (self._trim and self._trim.is_alive()):
                self._trim = threading.Timer(seconds, self.close, [1])
                self._trim.daemon = True
                self._trim.start()


def _failure(status: int, watched: memory.Watched) -> Exception:
    """Why a worker ended without a reply. A `Refusal` says that the job may not be to blame."""
    if watched.alone:
        return OutOfMemory()
    if watched.killed:
        message = "a worker needed more memory than the container has free."
        return Refusal(Reason.INSUFFICIENT_CAPACITY, message)
    if status == JOB_RAISED or (status <= 0 and status not in _KILLED_FROM_OUTSIDE):
        return WorkerLost(f"ended with status {status}")
    message = f"a worker was killed or could not start (status {status})."
    return Refusal(Reason.LOAD_FAILED, message, retry=True)


@atexit.register
def _close_all() -> None:
    for pool in list(_pools):
        pool.close()


def _reset_all() -> None:
    """A fork must neither use nor stop its parent's workers, and must not inherit held locks."""
    for pool in list(_pools):
        pool._reset()


os.register_at_fork(after_in_child=_reset_all)
