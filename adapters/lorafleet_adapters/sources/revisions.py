"""Revisions of sources whose files arrive one by one: prefixes, folders and web folders."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.files import ARCHIVE, WEIGHTS

_TWO_PARTS = re.compile(r"weights:(\w+),rest:\w+")


def of_files(marks: Mapping[str, str]) -> str:
    """Takes for each chosen file a text that changes when the file does."""
    if ARCHIVE in marks:  # which arrives whole
        return f"archive:{_short_hash(marks[ARCHIVE])}"
    weights = {name: mark for name, mark in marks.items() if name in WEIGHTS}
    rest = {name: mark for name, mark in marks.items() if name not in WEIGHTS}
    return f"weights:{_short_hash(weights)},rest:{_short_hash(rest)}"


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def only_small_files_differ(first: str, second: str) -> bool:
    one, other = _TWO_PARTS.fullmatch(first), _TWO_PARTS.fullmatch(second)
    return bool(one and other and one[1] == other[1] and first != second)


def confirm(revision: str, look: Callable[[], str], where: str) -> None:
    """Refuses unless the source still has the revision that it had before its files were read."""
    try:
        same = look() == revision
    except Refusal as refusal:
        if refusal.retry:
            raise
        same = False  # an upload may begin by deleting
    if not same:
        raise changed(where)


def changed(where: str) -> Refusal:
    message = f"{where} changed while it was read. Let the upload finish."
    return Refusal(Reason.SOURCE_UNAVAILABLE, message)
