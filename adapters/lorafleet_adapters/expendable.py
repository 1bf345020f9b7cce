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
from collections import deque
from collections.abc import Callable
from typing import Any

from lorafleet_adapters.refusal import Reason, Refusal

_MOST_WORKERS = 4
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)  # as when the whole container lacks memory
_STACK_BYTES = 1 << 20  # less than a thread of ours has

Worker = subprocess.Popen[bytes]


class Lost(Exception):
    """The job ran out of time or memory, and its process has ended."""


class Workers:
    """Each runs `module`, which calls `work`. They start when they are needed."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._idle: deque[Worker] = deque()
        self._places = threading.Semaphore(_MOST_WORKERS)
        atexit.register(self._dismiss)

    def ask(self, seconds: float, *job: object) -> Any:
        """What the worker makes of it within that much CPU time. Any thread may ask."""
        data = pickle.dumps((seconds, job))
        with self._places:
            for _ in range(2):
                worker = self._take()
                assert worker.stdin and worker.stdout
                with contextlib.suppress(BrokenPipeError):
                    worker.stdin.write(data)
                    worker.stdin.flush()
                if (line := worker.stdout.readline()).endswith(b"\n"):
                    return self._read(worker, line)
                worker.communicate()
                if worker.returncode <= 0 and -worker.returncode not in _FROM_OUTSIDE:
                    raise Lost
        # No verdict on the job, which a caller might remember.
        message = f"a worker was killed or could not start (status {worker.returncode})."
        raise Refusal(Reason.LOAD_FAILED, message, retry=True)

    def _read(self, worker: Worker, line: bytes) -> Any:
        reply, is_fit = json.loads(line)  # no pickle, since that process may have been led
        if is_fit:
            self._idle.append(worker)
        else:
            worker.communicate()
        return reply

    def _take(self) -> Worker:
        with contextlib.suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                worker.communicate()
            return worker
        return subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each would count against the cap
            start_new_session=True,  # Ctrl-C is the parent's to handle; it ends with its input
        )

    def _dismiss(self) -> None:
        while self._idle:
            self._idle.pop().communicate()


def work(do: Callable[..., Any], memory_bytes: int) -> None:
    """A worker's whole life. `do` takes a job's arguments, and gives what JSON can hold."""
    replies, sys.stdout = sys.stdout, sys.stderr  # libraries may print

    def loop() -> None:
        with contextlib.suppress(EOFError, MemoryError):
            while True:
                seconds, job = pickle.load(sys.stdin.buffer)
                signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
                reply = do(*job)
                signal.setitimer(signal.ITIMER_PROF, 0)
                print(json.dumps([reply, _has_room(memory_bytes // 2)]), file=replies, flush=True)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such cap
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=loop).start()


def _has_room(size: int) -> bool:
    """What one job leaves in a cache must not fail the next. These pages are never touched."""
    try:
        bytes(size)
    except MemoryError:
        return False
    return True
