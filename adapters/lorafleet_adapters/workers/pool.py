"""Processes that can be lost, for a stranger's input that may take any time, memory or stack.

A thread cannot be stopped, least of all inside one call to native code.
"""

import atexit
import contextlib
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.workers import memory as worker_memory
from lorafleet_adapters.workers import process as worker_process

_MOST_WORKERS = 4
_ROOM_SECONDS = 0.05  # between looks for room, for a job that waits to start a worker
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)  # as when the whole container lacks memory
_STACK_BYTES = 1 << 20  # less than a thread of ours has

Worker = subprocess.Popen[bytes]


class WorkerLost(Exception):
    """The job ran out of time or memory, and its process has ended."""


class WorkerPool:
    """Each runs `module`, which calls `work`. They start when they are needed."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._forget()
        atexit.register(self._dismiss)
        os.register_at_fork(after_in_child=self._forget)

    def run(self, seconds: float, *job: object) -> Any:
        """What the worker makes of it within that much CPU time. Any thread may ask."""
        data = pickle.dumps((seconds, job))
        with self._places:
            for _ in range(2):
                with self._taken() as worker:
                    with worker_memory.watching(worker.pid) as watched:
                        line = _exchange(worker, data)
                    if line.endswith(b"\n"):
                        return self._read(worker, line, watched.killed)
                    worker.wait()
                    _stop(worker)
                crashed = worker.returncode <= 0 and -worker.returncode not in _FROM_OUTSIDE
                if crashed or watched.alone:
                    raise WorkerLost
        # No verdict on the job, which a caller might remember.
        message = f"a worker was killed or could not start (status {worker.returncode})."
        raise Refusal(Reason.LOAD_FAILED, message, retry=True)

    def _read(self, worker: Worker, line: bytes, killed: bool) -> Any:
        reply, is_fit = json.loads(line)  # no pickle, since that process may have been led
        is_spare = self._idle or len(self._busy) > 1
        if is_fit and not killed and (not is_spare or worker_memory.has_room()):
            self._idle.append(worker)
        else:
            _stop(worker)
        return reply

    @contextlib.contextmanager
    def _taken(self) -> Iterator[Worker]:
        """In a container that is nearly full, jobs wait for the worker that there is."""
        with self._taking:
            while self._busy and not self._idle and not worker_memory.has_room():
                time.sleep(_ROOM_SECONDS)
            self._busy.append(worker := self._idle_or_new())
        try:
            yield worker
        finally:
            self._busy.remove(worker)

    def _idle_or_new(self) -> Worker:
        with contextlib.suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _stop(worker)
            return worker
        return subprocess.Popen(worker_process.command(self._module), **worker_process.options())

    def _forget(self) -> None:
        """A fork must neither use nor end its parent's workers, and no thread of it has a lock."""
        self._idle: deque[Worker] = deque()
        self._busy: list[Worker] = []
        self._places = threading.Semaphore(_MOST_WORKERS)
        self._taking = threading.Lock()

    def _dismiss(self) -> None:
        while self._idle:
            _stop(self._idle.pop())


def _exchange(worker: Worker, data: bytes) -> bytes:
    assert worker.stdin and worker.stdout
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(data)
        worker.stdin.flush()
    return worker.stdout.readline()


def _stop(worker: Worker) -> None:
    """Closing its input would not end it, while a fork of this process holds the pipe."""
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


def serve_jobs(do: Callable[..., Any], memory_bytes: int, kept_bytes: int | None = None) -> None:
    """A worker's whole life. `do` takes a job's arguments, and gives what JSON can hold.

    The worker is replaced once its jobs have left it `kept_bytes` larger than it began.
    """
    replies, sys.stdout = sys.stdout, sys.stderr  # libraries may print
    begun = worker_memory.private_bytes(os.getpid())

    def is_fit() -> bool:
        if kept_bytes and worker_memory.private_bytes(os.getpid()) > begun + kept_bytes:
            return False
        return _has_room(memory_bytes // 2)

    def loop() -> None:
        with contextlib.suppress(EOFError, MemoryError):
            while True:
                seconds, job = pickle.load(sys.stdin.buffer)
                signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
                reply = do(*job)
                signal.setitimer(signal.ITIMER_PROF, 0)
                print(json.dumps([reply, is_fit()]), file=replies, flush=True)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such cap
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    threading.stack_size(_STACK_BYTES)
    worker_process.end_with_parent()
    threading.Thread(target=loop).start()


def _has_room(size: int) -> bool:
    """What one job leaves in a cache must not fail the next. These pages are never touched."""
    try:
        bytes(size)
    except MemoryError:
        return False
    return True
