"""Regular expressions from users. `regex` can time a match out, but not the compiling before it."""

import re
from typing import Any

import regex

ERRORS = (regex.error, TimeoutError, RecursionError, ValueError, KeyError, OverflowError)

_MOST_GROWTH = 100_000
# With what verbose mode allows inside. The first group is a lone character that is repeated.
_REPEAT = re.compile(r"([\w\].])?(?:\+|\{([\d\s#]+))")


def compiled(pattern: str) -> Any:
    """Compiles a pattern, unless its repeats would make that take too long. Raises `ERRORS`."""
    if _unrolled_size(pattern) > len(pattern) + _MOST_GROWTH:
        raise ValueError("it has too many or too long repeats")
    return regex.compile(pattern, cache_pattern=False)


def _unrolled_size(pattern: str) -> int:
    """An upper bound: `x{n}` compiles to n copies, and a repeated group may hold all the rest."""
    size, copies = len(pattern), 1
    for repeat in _REPEAT.finditer(pattern):
        digits = "".join((repeat[2] or "1").split()) or "0"
        count = int(digits) if digits.isdecimal() and len(digits) < 10 else _MOST_GROWTH + 1
        if repeat[1]:
            size += count
        else:
            copies = min(copies * (count + 1), _MOST_GROWTH)
    return size * copies
