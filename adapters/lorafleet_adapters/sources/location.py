"""What a person asked for, and what a source made of it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from lorafleet_adapters.refusal import Reason, Refusal


@dataclass(frozen=True)
class Source:
    uri: str
    revision: str | None = None
    subfolder: str | None = None
    root: Path | None = None  # local paths must lie under it; None allows none
    trusted: bool = False  # given by whoever runs the pod: any local path will do
    guessed: bool = False  # a bare name, taken for a Hub id since no folder has it


@dataclass(frozen=True)
class Fetched:
    folder: Path
    revision: str | None = None


def trusted_source(text: str) -> Source:
    """For a command line or the load route, which also take a bare path or Hub id."""
    source = Source(text, trusted=True)
    if "://" in text:
        return source
    if not text.strip() or "\0" in text:
        raise Refusal(Reason.SOURCE_NOT_FOUND, f"{text!r} is not a path or a Hub id.")
    path = Path(text).expanduser() if text.startswith("~/") else Path(text)
    if re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}/*", text) and not path.exists():
        return replace(source, uri=f"hf://{text}", guessed=True)
    return replace(source, uri=f"file://{path.absolute()}")
