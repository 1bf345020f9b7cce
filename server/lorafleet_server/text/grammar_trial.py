"""A caller's grammar is first compiled in a process that can be lost.

llguidance recurses along a chain of references, so a long one overflows the stack and ends the
process. Some short patterns take it minutes, and a thread cannot be stopped.
"""

import atexit
import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
from collections import deque

from llguidance import LLMatcher, LLTokenizer

SECONDS = 5  # of CPU time
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than a thread of ours has

Worker = subprocess.Popen[bytes]
_idle: deque[Worker] = deque()


def survives(grammar: str) -> bool:
    """Whether compiling it ends, in a grammar or in an error. Any thread may ask."""
    worker = _take_worker()
    assert worker.stdin and worker.stdout
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(json.dumps([SECONDS, grammar]).encode() + b"\n")
        worker.stdin.flush()
    if worker.stdout.readline():
        _idle.append(worker)
        return True
    worker.communicate()
    return False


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
        seconds, grammar = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
        LLMatcher.validate_grammar(grammar)  # which goes on past a token that `tokens` lacks
        LLMatcher(tokens, grammar, log_level=0).compute_bitmask()
        print(flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such cap
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_work).start()
