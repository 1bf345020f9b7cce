"""A caller's grammar is first compiled in a process that can be lost.

llguidance recurses along a chain of references, so a long one overflows the stack and ends the
process. Some short patterns take it minutes, and a thread cannot be stopped.
"""

import atexit
import contextlib
import functools
import json
import resource
import signal
import subprocess
import sys
import threading
from collections import deque
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

SECONDS = 5  # of CPU time
LONGEST = 1 << 20
TOO_LONG = f"it has more than {LONGEST:,} bytes"
TOO_HARD = "it is nested too deeply, or takes too long to compile. Simplify it."
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than a thread of ours has

Worker = subprocess.Popen[bytes]
_idle: deque[Worker] = deque()


def survives(grammar: str) -> bool:
    """Whether compiling it ends, in a grammar or in an error. Any thread may ask."""
    return _ask("compile", grammar) is not None


@functools.lru_cache(32)
def as_lark(text: str) -> str:
    """From Lark or GBNF. llguidance does this in Python, and may hold the GIL for minutes."""
    if len(text) > LONGEST:
        raise ValueError(TOO_LONG)
    converted, result = _ask("convert", text) or (False, TOO_HARD)
    if not converted:
        raise ValueError(result)
    return str(result)


def _ask(task: str, text: str) -> Any:
    """None if the worker was lost."""
    worker = _take_worker()
    assert worker.stdin and worker.stdout
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(json.dumps([SECONDS, task, text]).encode() + b"\n")
        worker.stdin.flush()
    if (line := worker.stdout.readline()).endswith(b"\n"):
        _idle.append(worker)
        return json.loads(line)
    worker.communicate()
    return None


def _take_worker() -> Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            worker.communicate()
        return worker
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is the parent's to handle; a worker ends with its input
    )


@atexit.register
def _dismiss_workers() -> None:
    while _idle:
        _idle.pop().communicate()


def _work() -> None:
    tokens = LLTokenizer("byte")
    for line in sys.stdin:
        seconds, task, text = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
        reply = [True, ""]
        if task == "compile":
            LLMatcher.validate_grammar(text)  # which goes on past a token that `tokens` lacks
            LLMatcher(tokens, text, log_level=0).compute_bitmask()
        else:
            try:
                reply = [True, any_to_lark(text)]
            except Exception as error:  # the reader of GBNF raises plain exceptions
                reply = [False, str(error)]
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such cap
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_work).start()
