"""API keys in a folder, as a Secret is mounted: a file for each namespace, with a key on each line.

The folder is read again while it is in use, so that keys can be rotated.
"""

import hashlib
import logging
import math
import time
from collections.abc import Collection
from pathlib import Path

from lorafleet_adapters.refusal import printable
from lorafleet_fleet.admin.token import parse_tokens

log = logging.getLogger(__name__)

SCRAPERS = "_metrics"  # the file of the keys for /metrics; no namespace can have this name
FRESH_SECONDS = 1.0
_SHORTEST = 16  # so that the start of a key, in a half-written file, is not one that can be guessed


class KeyFolder:
    def __init__(self, folder: Path, namespaces: Collection[str]) -> None:
        self._folder = folder
        self._names = {*namespaces, SCRAPERS}
        self._read_at = -math.inf
        self._files: dict[str, tuple[bytes, list[str]]] = {}  # as last read, and the last good keys
        self._names_by_hash: dict[bytes, frozenset[str]] = {}
        self._problems: set[str] = set()

    def files_with(self, key: bytes) -> frozenset[str]:
        if (now := time.monotonic()) - self._read_at >= FRESH_SECONDS:
            self._read_at = now
            self._read()
        # By its hash, so that the time of a look-up says nothing of any key.
        return self._names_by_hash.get(hashlib.sha256(key).digest(), frozenset())

    def _read(self) -> None:
        before, problems = self._files, set()
        try:
            # A mounted Secret has `..data` and its like, and an editor may leave a hidden file.
            names = {path.name for path in self._folder.iterdir() if not path.name.startswith(".")}
        except OSError as error:
            names = set(before)
            problems.add(f"{self._folder} cannot be listed: {error.strerror}.")
        for name in names - self._names:
            problems.add(f"{self._folder / name} is not used: no such namespace is served here.")
        self._files = {}
        for name in names & self._names:
            data, keys = before.get(name, (None, []))
            try:
                if data != (data := (self._folder / name).read_bytes()):
                    keys = parse_tokens(data, _SHORTEST)
            except OSError as error:
                problems.add(self._unusable(name, error.strerror))
            except ValueError as error:
                log.warning("%s", self._unusable(name, error))
            if data is not None:
                self._files[name] = data, keys
        for problem in sorted(problems - self._problems):
            log.warning("%s", printable(problem))
        self._problems = problems
        if self._files != before:
            self._index()

    def _unusable(self, name: str, cause: object) -> str:
        return (
            f"{self._folder / name} cannot be used, so its last keys hold until it is corrected "
            f"or removed: {cause}."
        )

    def _index(self) -> None:
        found = self._names_by_hash = {}
        for name, (_, keys) in self._files.items():
            for key in keys:
                hashed = hashlib.sha256(key.encode()).digest()
                found[hashed] = found.get(hashed, frozenset()) | {name}
