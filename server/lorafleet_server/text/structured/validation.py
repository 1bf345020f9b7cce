"""Validates a client's grammar in a worker process, before the pod compiles it.

llguidance recurses along a chain of references, so a long one overflows the stack and ends the
process. Some short patterns take it minutes, and a thread cannot be stopped.
"""

import functools

from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from lorafleet_adapters.workers.pool import WorkerLost, WorkerPool
from lorafleet_adapters.workers.process import serve_jobs
from lorafleet_fleet.serving.request_limits import excess
from lorafleet_server.text.structured import complexity

SECONDS = 5  # of CPU time
_TOO_HARD = "it is nested too deeply, or takes too long to compile. Simplify it."
_MEMORY_BYTES = 1 << 30
_KEPT_BYTES = 64 << 20  # a worker that a grammar leaves this much larger is replaced

_workers = WorkerPool(__name__)


def check_size(text: str) -> None:
    """Raises a `ValueError` for a grammar over the limit `schemaBytes`."""
    if problem := excess("schema_bytes", len(text.encode()), "it has more than {} bytes"):
        raise ValueError(problem)


@functools.lru_cache(32)
def check(grammar: str) -> None:
    """Raises a `ValueError` unless a grammar can be enforced to the end. It is thread-safe."""
    check_size(grammar)
    _ask("check", grammar)


@functools.lru_cache(32)
def as_lark(text: str) -> str:
    """Converts Lark or GBNF to Lark, in the worker: it may hold the GIL for minutes."""
    check_size(text)
    return _ask("convert", text)


def _ask(task: str, text: str) -> str:
    try:
        succeeded, result = _workers.run(SECONDS, task, text)
    except WorkerLost:
        raise ValueError(_TOO_HARD) from None
    if not succeeded:
        raise ValueError(result)
    return str(result)


def _do(tokens: LLTokenizer, task: str, text: str) -> tuple[bool, str]:
    if task == "check":
        problem = complexity.problem_with(text, tokens)
        return not problem, problem or ""
    try:
        return True, any_to_lark(text)
    except Exception as error:  # the reader of GBNF raises plain exceptions
        return False, str(error)


if __name__ == "__main__":
    serve_jobs(functools.partial(_do, complexity.trial_tokens()), _MEMORY_BYTES, _KEPT_BYTES)
