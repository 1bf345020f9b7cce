"""Revisions of sources whose files arrive one by one: prefixes, folders and web folders."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.files import ARCHIVE, CONFIG, WEIGHTS

_TWO_PARTS = re.compile(r"weights:(\w+),rest:(\w+)")


class Revision(str):
    """One that knows its files' marks, so that a poll can tell which of them have changed."""

    marks: Mapping[str, str]


def of_files(marks: Mapping[str, str]) -> str:
    """Takes for each chosen file a text that changes when the file does."""
    if ARCHIVE in marks:  # which arrives whole
        return f"archive:{_short_hash(marks[ARCHIVE])}"
    weights = {name: mark for name, mark in marks.items() if name in WEIGHTS}
    rest = {name: mark for name, mark in marks.items() if name not in WEIGHTS}
    revision = Revision(f"weights:{_short_hash(weights)},rest:{_short_hash(rest)}")
    revision.marks = marks
    return revision


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def changed_files(first: str, second: str) -> set[str] | None:
    """None for revisions that arrive whole. Any file of weights is given as `WEIGHTS[0]`.

    A revision from a status has no marks, and its small files then count as the config.
    """
    one, other = _TWO_PARTS.fullmatch(first), _TWO_PARTS.fullmatch(second)
    if not (one and other):
        return None
    changed = {WEIGHTS[0]} if one[1] != other[1] else set()
    if isinstance(first, Revision) and isinstance(second, Revision):
        return changed | {n for n, _ in first.marks.items() ^ second.marks.items()} - {*WEIGHTS}
    return changed | ({CONFIG} if one[2] != other[2] else set())


def confirm(revision: str, get_revision: Callable[[], str], where: str) -> None:
    """Refuses unless the source still has the revision that it had before its files were read."""
    try:
        same = get_revision() == revision
    except Refusal as refusal:
        if refusal.retry:
            raise
        same = False  # an upload may begin by deleting
    if not same:
        raise changed(where)


def changed(where: str) -> Refusal:
    message = f"{where} changed while it was read. Let the upload finish."
    return Refusal(Reason.SOURCE_UNAVAILABLE, message)
