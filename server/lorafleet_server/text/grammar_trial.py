"""A caller's grammar is first compiled in a process that can be lost.

llguidance recurses along a chain of references, so a long one overflows the stack and ends the
process. Some short patterns take it minutes, and a thread cannot be stopped.
"""

import functools

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from lorafleet_adapters.expendable import Lost, Workers, work
from lorafleet_fleet.request_limits import excess

SECONDS = 5  # of CPU time
TOO_HARD = "it is nested too deeply, or takes too long to compile. Simplify it."
_MEMORY_BYTES = 1 << 30

_workers = Workers(__name__)


def check_size(text: str) -> None:
    if problem := excess("schema_bytes", len(text.encode()), "it has more than {} bytes"):
        raise ValueError(problem)


def survives(grammar: str) -> bool:
    """Whether compiling it ends, in a grammar or in an error. Any thread may ask."""
    try:
        _workers.ask(SECONDS, "compile", grammar)
    except Lost:
        return False
    return True


@functools.lru_cache(32)
def as_lark(text: str) -> str:
    """From Lark or GBNF. llguidance does this in Python, and may hold the GIL for minutes."""
    check_size(text)
    try:
        converted, result = _workers.ask(SECONDS, "convert", text)
    except Lost:
        raise ValueError(TOO_HARD) from None
    if not converted:
        raise ValueError(result)
    return str(result)


def _do(tokens: LLTokenizer, task: str, text: str) -> tuple[bool, str]:
    if task == "compile":
        LLMatcher.validate_grammar(text)  # which goes on past a token that `tokens` lacks
        LLMatcher(tokens, text, log_level=0).compute_bitmask()
        return True, ""
    try:
        return True, any_to_lark(text)
    except Exception as error:  # the reader of GBNF raises plain exceptions
        return False, str(error)


if __name__ == "__main__":
    work(functools.partial(_do, LLTokenizer("byte")), _MEMORY_BYTES)
