"""Text files as people save them: with a BOM, in UTF-16, with CRLF, or as a Git LFS pointer."""

import json
from pathlib import Path
from typing import Any

from lorafleet_adapters import invisible
from lorafleet_adapters.refusal import invalid
from lorafleet_adapters.sources.files import gguf, gzipped, is_gzip


def decode(data: bytes, errors: str = "strict") -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    # JSON's own detection goes by the BOM, or by the zero bytes around ASCII.
    return data.decode(json.detect_encoding(data), errors)


def refuse_stand_ins(path: Path) -> None:
    """Refuses a Git LFS pointer, a GGUF file or a gzip file that has the expected file's name."""
    with path.open("rb") as file:
        start = file.read(23)
    if start == b"version https://git-lfs":
        raise invalid(f"{path.name} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if start.startswith(b"GGUF") and b"\0" in start:
        raise gguf(path.name)
    if is_gzip(start):
        raise gzipped(path.name)


def read_text(path: Path) -> str:
    """Reads a user's text file, or refuses it with the cause."""
    refuse_stand_ins(path)
    try:
        return decode(path.read_bytes())
    except UnicodeError as error:
        raise invalid(f"{path.name} is not Unicode text ({error}). Save it as UTF-8.") from error


def read_object(path: Path) -> dict[str, Any]:
    """Reads a user's file that must hold a JSON object, or refuses it with the cause."""
    try:
        value = json.loads(read_text(path), object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        hint = invisible.hint(error.doc[error.pos : error.pos + 1], "that place")
        raise invalid(f"{path.name} is not valid JSON: {error}.{hint}") from error
    except (ValueError, RecursionError) as error:
        raise invalid(f"{path.name} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise invalid(f"{path.name} must hold a JSON object, not {type(value).__name__}.")
    return value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        found[key] = value
    return found
