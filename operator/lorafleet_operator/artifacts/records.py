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
    version: PastVersion
    reading: int = 0  # the `READING` that made the artifact; 0 if that is not known
    # Of the base that the artifact's tensors were made for.
    tied_head: bool = False
    vocab_size: int = 0
    left_out: str | None = None  # as in `Summary`, since the artifact cannot show it

    def write_to(self, path: Path) -> None:
        """Makes a zip with no files if there is none."""
        comment = self.model_dump_json(exclude={"version": {"warnings"}})
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = comment.encode()

    @classmethod
    def read_from(cls, path: Path) -> "Record | None":
        """None if the file is absent or damaged."""
        try:
            with zipfile.ZipFile(path) as archive:
                return cls.model_validate_json(archive.comment, extra="ignore")
        except (FileNotFoundError, zipfile.BadZipFile, ValueError):
            return None


def record_name(namespace: str, source: SourceSpec) -> str:
    place = hashlib.sha256(json.dumps(source.redacted().place).encode()).hexdigest()[:16]
    return f"{namespace}_{place}.zip"


def is_of(name: str, namespace: str) -> bool:
    return name.startswith(f"{namespace}_")  # which no namespace has in its name
