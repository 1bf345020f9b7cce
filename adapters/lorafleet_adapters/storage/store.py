"""A folder of artifacts by digest. A file appears under its digest whole or not at all.

In the operator's store, an artifact has a folder of records beside it: one for each source that
has given it.
"""

import contextlib
import hashlib
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from lorafleet_adapters.refusal import Reason, Refusal

DIGEST_PATTERN = r"^sha256:[0-9a-f]{64}$"
RECORDS = ".records"
OWNERS = "owners"  # a folder, with a file for each installation that uses the store


def digest_of(path: Path) -> str:
    """A file's SHA-256, as `sha256:HEX`."""
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def is_intact(path: Path, digest: str) -> bool:
    """Whether the file exists and has this digest. It reads the whole file."""
    try:
        return digest_of(path) == digest
    except OSError:
        return False


def file_name(digest: str) -> str:
    """The name of a digest's artifact, in a folder or a bucket."""
    if not re.fullmatch(DIGEST_PATTERN, digest):
        raise ValueError(f"{digest!r} is not a digest")
    return f"{digest.replace(':', '-')}.safetensors"


def records_name(digest: str) -> str:
    """The name of the folder that holds a digest's records."""
    return file_name(digest).replace(".safetensors", RECORDS)


def digests_among(names: Iterable[str], suffix: str = ".safetensors") -> set[str]:
    """The digests of those names that are a store's own and end in `suffix`."""
    pattern = re.compile(f"sha256-([0-9a-f]{{64}}){re.escape(suffix)}")
    found = map(pattern.fullmatch, names)
    return {f"sha256:{match[1]}" for match in found if match}


class Store:
    """A folder of artifacts, each named by its digest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, digest: str) -> Path:
        """Where a digest's artifact is, or would be."""
        return self.folder / file_name(digest)

    def digests(self) -> set[str]:
        """The digests that have an artifact here."""
        return digests_among(path.name for path in self.folder.glob("*.safetensors"))

    def records(self, digest: str) -> Path:
        """The folder of a digest's records."""
        return self.folder / records_name(digest)

    def recorded(self) -> set[str]:
        """The digests that have records, whether or not their artifacts are here."""
        return digests_among((path.name for path in self.folder.glob(f"*{RECORDS}")), RECORDS)

    def holds(self, digest: str) -> bool:
        """Whether an undamaged copy is here. It reads the whole file."""
        return is_intact(self.path(digest), digest)

    def expect(self, size: int) -> None:
        """Announces a download of that size, which a subclass with a budget may refuse."""

    @contextlib.contextmanager
    def incoming(self) -> Iterator[Path]:
        """Gives a temporary path to write to. The file is removed unless `keep` takes it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"incoming-{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def keep(self, path: Path, expected: str | None = None) -> str:
        """Moves a file into the store, and returns its digest, which must be any `expected`."""
        digest = digest_of(path)
        if expected not in (None, digest):
            raise Refusal(
                Reason.DIGEST_MISMATCH, f"the bytes given for {expected} are {digest}", retry=True
            )
        path.replace(self.path(digest))
        return digest

    def remove_unfinished(self) -> None:
        """Removes the partial files that a killed process has left."""
        for path in self.folder.glob("incoming-*"):
            path.unlink(missing_ok=True)

    def remove(self, digest: str) -> None:
        """Removes an artifact and its records."""
        self.path(digest).unlink(missing_ok=True)
        shutil.rmtree(self.records(digest), ignore_errors=True)
