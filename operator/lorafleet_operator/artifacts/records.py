"""What the store keeps of a version beside its artifact: a zip of its config and tokenizer files.

An artifact holds only its differences from one base, so these files make it again for another.
The zip's comment says where the version came from.
"""

import hashlib
import json
import zipfile
from pathlib import Path

from pydantic import BaseModel

from lorafleet_fleet.resource import PastVersion, SourceSpec


class Record(BaseModel):
    """Where a version came from and what it was built for, as its zip's comment has it."""

    version: PastVersion
    reading: int = 0  # the `READER_VERSION` that made the artifact, or 0 if that is not known
    # Of the base that the artifact's tensors were made for.
    tied_head: bool = False
    vocab_size: int = 0
    left_out: str | None = None  # the warning that tensors for images or audio were left out

    def write_to(self, path: Path) -> None:
        """Sets the zip's comment, and makes an empty zip if there is none."""
        comment = self.model_dump_json(exclude={"version": {"warnings"}})
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = comment.encode()

    @classmethod
    def read_from(cls, path: Path) -> "Record | None":
        """Reads a zip's comment. None if the file is absent or damaged."""
        try:
            with zipfile.ZipFile(path) as archive:
                return cls.model_validate_json(archive.comment, extra="ignore")
        except (FileNotFoundError, zipfile.BadZipFile, ValueError):
            return None


def record_name(namespace: str, source: SourceSpec) -> str:
    """The file name of a record. An artifact has one for each namespace and source."""
    place = hashlib.sha256(json.dumps(source.redacted().place).encode()).hexdigest()[:16]
    return f"{namespace}_{place}.zip"


def is_in_namespace(name: str, namespace: str) -> bool:
    """Whether a record's name is one of this namespace's."""
    return name.startswith(f"{namespace}_")  # a namespace's name has no underscore
