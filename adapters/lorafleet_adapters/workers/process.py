"""One worker process: how its parent starts it and talks to it, and the loop that it runs.

A worker reads untrusted files and requests, so it gets none of its parent's credentials.
"""

import contextlib
import functools
import json
import logging
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from lorafleet_adapters.refusal import printable
from lorafleet_adapters.workers import memory

log = logging.getLogger(__name__)

JOB_RAISED = os.EX_SOFTWARE  # a worker's exit status after an exception in a job

# What Python needs to find its libraries, read file names and make temporary files; our limits.
_INHERITED = frozenset(
    {
        *("PATH", "HOME", "USER", "TMPDIR", "LANG", "LC_ALL", "LC_CTYPE", "TZ"),
        *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH"),
        *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONPLATLIBDIR"),
        *("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "PYTHONUTF8"),
        *("LORAFLEET_ADAPTER_LIMITS", "LORAFLEET_REQUEST_LIMITS"),
    }
)
_SET = {
    "OPENBLAS_NUM_THREADS": "1",  # each thread's buffer would count against the cap on memory
    "HF_HUB_OFFLINE": "1",
}
_LONGEST_LOG_LINE = 1 << 16
_LONGEST_REPLY = 256 << 20
# Less than the parent's threads have, so that input which passes here cannot overflow theirs.
_STACK_BYTES = 1 << 20


class Worker(subprocess.Popen[bytes]):
    """The parent's handle on a worker process that runs `module`."""

    def __init__(self, module: str) -> None:
        super().__init__(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=_log_pipe(),
            env={name: value for name, value in os.environ.items() if name in _INHERITED} | _SET,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )

    def exchange(self, job: bytes) -> bytes:
        """Sends a job, and gives the line of its reply, or nothing if the worker ends first."""
        assert self.stdin and self.stdout
        with contextlib.suppress(BrokenPipeError):
            self.stdin.write(job)
            self.stdin.flush()
        line = self.stdout.readline(_LONGEST_REPLY)
        if len(line) == _LONGEST_REPLY:
            memory.kill(self.pid)
        return line if line.endswith(b"\n") else b""

    def stop(self) -> None:
        """Kills it and its own workers. Closing its input may not do: a fork can hold the pipe."""
        with contextlib.suppress(BrokenPipeError), self:
            if self.poll() is None:
                memory.kill(self.pid)


def serve_jobs(
    handle: Callable[..., Any], memory_bytes: int | None, kept_bytes: int | None = None
) -> None:
    """A worker's main loop. `handle` takes a job's arguments, and returns what JSON can hold.

    The worker gets `memory_bytes` and a small stack. With None it gets the usual stack, and
    `handle` must cap each job's memory. It is replaced once it has grown by `kept_bytes`.
    """
    replies, sys.stdout = sys.stdout, sys.stderr  # libraries may print
    bytes_at_start = memory.private_bytes(os.getpid())

    def is_fit() -> bool:
        """Whether to take another job: what one leaves in a cache must not fail the next."""
        if kept_bytes and memory.private_bytes(os.getpid()) > bytes_at_start + kept_bytes:
            return False
        return memory_bytes is None or _can_allocate(memory_bytes // 2)

    def loop() -> None:
        try:
            while True:
                cpu_seconds, arguments = pickle.load(sys.stdin.buffer)
                signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
                reply = handle(*arguments)
                signal.setitimer(signal.ITIMER_PROF, 0)
                print(json.dumps([reply, is_fit()]), file=replies, flush=True)
        except (EOFError, MemoryError):
            return
        except Exception:
            traceback.print_exc()
            os._exit(JOB_RAISED)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if memory_bytes is None:
        end_with_parent()
        loop()
        return
    with contextlib.suppress(ValueError):  # macOS has no such cap
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    threading.stack_size(_STACK_BYTES)
    end_with_parent()
    threading.Thread(target=loop).start()


def end_with_parent() -> None:
    """Makes this process exit when its parent does, even if a fork keeps its input open."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def _can_allocate(size: int) -> bool:
    try:
        bytes(size)  # its pages are never touched
    except MemoryError:
        return False
    return True


@functools.cache
def _log_pipe() -> int:
    """The pipe for workers' stderr. Each line is escaped, since it may quote a file's name."""
    reader, writer = os.pipe()

    def relay() -> None:
        with os.fdopen(reader, encoding="utf-8", errors="backslashreplace", newline="\n") as lines:
            while line := lines.readline(_LONGEST_LOG_LINE):
                if line.strip():
                    log.warning("A worker wrote: %s", printable(line.rstrip()))

    threading.Thread(target=relay, name="lorafleet-workers-log", daemon=True).start()
    return writer


os.register_at_fork(after_in_child=_log_pipe.cache_clear)  # a fork lacks the thread that reads it
