"""The folder that a fetch writes to, and the means to stop the thread that does it.

Only names from `files` and names of our own are written, so no path in a source decides where
a byte goes.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources import files


class Cancelled(BaseException):
    """Ends a fetch that nobody waits for, past the handlers that explain faults."""


@dataclass(frozen=True)
class Member:
    """A file in a source, which has not been read yet."""

    size: int
    chunks: Callable[[], Iterable[bytes]]
    position: int = 0  # a compressed stream is best read in this order


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cancelled = threading.Event()

    def pause(self, seconds: float = 0) -> None:
        if self.cancelled.wait(seconds):
            raise Cancelled

    def write(self, name: str, chunks: Iterable[bytes], where: str) -> str:
        """Returns the digest of what it wrote. The size that a listing gave is not trusted."""
        digest, size, limit = hashlib.sha256(), 0, files.limit_of(name)
        self.pause()
        with (self.folder / name).open("wb") as file:
            for chunk in chunks:
                self.pause()
                if (size := size + len(chunk)) > limit:
                    message = f"{name} from {where} has more than the limit of {limit:,} bytes."
                    raise Refusal(Reason.TOO_LARGE, message)
                digest.update(chunk)
                file.write(chunk)
        return f"sha256:{digest.hexdigest()}"

    def take(self, members: Mapping[str, Member], where: str) -> None:
        """Writes the files that make the adapter, and reads no other."""
        for name, member in sorted(chosen(members, where).items(), key=lambda m: m[1].position):
            self.write(name, member.chunks(), where)


def chosen(members: Mapping[str, Member], where: str) -> dict[str, Member]:
    if not members:
        raise Refusal(Reason.SOURCE_NOT_FOUND, f"{where} has no files. Check the path.")
    folder, names = files.choose({path: member.size for path, member in members.items()}, where)
    return {name: members[str(folder / name)] for name in names}


def under(members: Mapping[str, Member], subfolder: str | None) -> dict[str, Member]:
    inside = PurePosixPath((subfolder or "").strip("/"))
    paths = {PurePosixPath(path): member for path, member in members.items()}
    return {
        str(path.relative_to(inside)): member
        for path, member in paths.items()
        if inside in path.parents
    }


def verified(chunks: Iterable[bytes], digest: str, what: str) -> Iterator[bytes]:
    algorithm, _, expected = digest.partition(":")
    found = hashlib.new(algorithm)
    for chunk in chunks:
        found.update(chunk)
        yield chunk
    if found.hexdigest() != expected:
        message = f"{what} arrived damaged: it is not {digest}. If this lasts, upload it again."
        raise Refusal(Reason.SOURCE_UNAVAILABLE, message)
