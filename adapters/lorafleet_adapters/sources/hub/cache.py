"""A repository as huggingface_hub has cached it, which is all there is under `HF_HUB_OFFLINE`."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from lorafleet_adapters.sources.scratch import Member

COMMIT = re.compile("[0-9a-f]{40,64}")
_CHUNK_BYTES = 1 << 20


def snapshot(repo: str, revision: str) -> tuple[str, dict[str, Member]] | None:
    """The commit and those of its files that are cached."""
    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    try:
        refs = {p.relative_to(folder / "refs").as_posix(): p for p in folder.glob("refs/**/*")}
        commit = refs[revision].read_text().strip() if revision in refs else revision
        if not COMMIT.fullmatch(commit):
            return None
        top = folder / "snapshots" / commit
        members = {
            p.relative_to(top).as_posix(): Member(p.stat().st_size, functools.partial(_chunks, p))
            for p in top.rglob("*")
            if p.is_file()
        }
    except (OSError, UnicodeError):
        return None
    return (commit, members) if members else None


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
