"""How large and how slow an adapter may be. The limits are in a variable that workers inherit."""

import functools
import os
import re
from dataclasses import dataclass, fields
from typing import Any, TypeVar, cast

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sizes import parse_size

T = TypeVar("T")

VARIABLE = "LORAFLEET_ADAPTER_LIMITS"


@dataclass(frozen=True)
class Limits:
    """The limits on one adapter, with their defaults."""

    weights_bytes: int = 16 << 30
    text_bytes: int = 128 << 20
    archive_bytes: int = 32 << 30
    header_bytes: int = 32 << 20  # an index of files or tensors, which is kept in memory
    files: int = 100_000
    tensors: int = 200_000
    regex_seconds: float = 1
    validation_seconds: float = 300
    stall_seconds: float = 120


def current() -> Limits:
    """The limits that this process's environment sets. Raises `ValueError` for bad ones."""
    return parse(Limits, VARIABLE, os.environ.get(VARIABLE, ""))


def parse(kind: type[T], variable: str, text: str) -> T:
    """Reads a dataclass of limits from text such as `weightsBytes=32Gi,files=500000`."""
    return cast(T, _parse(cast(Any, kind), variable, text))


@functools.lru_cache(maxsize=4)
def _parse(kind: Any, variable: str, text: str) -> Any:
    known = {spelled(field.name): field for field in fields(kind)}
    given: dict[str, Any] = {}
    for entry in filter(str.strip, text.split(",")):
        name, _, value = map(str.strip, entry.partition("="))
        if name not in known:
            raise ValueError(f"{variable} has no limit {name!r}. It takes {', '.join(known)}.")
        field, number = known[name], parse_size(value) or 0
        given[field.name] = int(number) if field.type is int else number
        if not given[field.name]:
            raise ValueError(f"{name} in {variable} must be above 0, such as 500 or 32Gi.")
    return kind(**given)


def check(limit: str, count: int, what: str, remedy: str = "") -> None:
    """Refuses with `TooLarge` if `count` is above the named limit.

    The last `{}` in `what` stands for the limit's value: `sql.zip has more than {} files`.
    """
    if count > (most := getattr(current(), limit)):
        before, _, after = what.rpartition("{}")
        raise exceeded(limit, f"{before}{most:,}{after}", remedy)


def exceeded(limit: str, problem: str, remedy: str = "") -> Refusal:
    """The refusal for something that is past the named limit."""
    return Refusal(Reason.TOO_LARGE, f"{problem} (the limit {spelled(limit)}). {remedy}".strip())


def spelled(name: str) -> str:
    """A limit's name as users write it, in camel case."""
    return re.sub("_(.)", lambda letter: letter[1].upper(), name)
