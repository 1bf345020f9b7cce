"""Text files as people save them: with a BOM, in UTF-16, with CRLF, or as a Git LFS pointer."""

import json
from pathlib import Path
from typing import Any

from lorafleet_adapters.refusal import invalid


def decode(data: bytes, errors: str = "strict") -> str:
    # JSON's own detection goes by the BOM, or by the zero bytes around ASCII.
    return data.decode(json.detect_encoding(data), errors)


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise invalid(f"{path.name} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return decode(path.read_bytes())
    except UnicodeError as error:
        raise invalid(f"{path.name} is not Unicode text ({error}). Save it as UTF-8.") from error


def read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path), object_pairs_hook=_without_conflicts)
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
