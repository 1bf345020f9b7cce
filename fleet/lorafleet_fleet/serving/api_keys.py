"""API keys in a folder, as a Secret is mounted: a file for each namespace, with a key on each line.

The folder is read again while it is in use, so that keys can be rotated. A file's keys depend only
on what it holds now, so a router that has run for long agrees with one that has just started.
"""

import hashlib
import logging
import math
import re
import time
from collections.abc import Collection
from pathlib import Path

from lorafleet_adapters.reading.text import decode
from lorafleet_adapters.refusal import printable

log = logging.getLogger(__name__)

METRICS_FILE = "_metrics"  # the file of the keys for /metrics; no namespace can have this name
FRESH_SECONDS = 1.0
_SHORTEST = 16  # so that a half-written file cannot yield a key that is short enough to guess


class KeyFolder:
    """Looks API keys up in a folder's files, which it reads again at most once a second."""

    def __init__(self, folder: Path, namespaces: Collection[str]) -> None:
        self._folder = folder
        self._names = {*namespaces, METRICS_FILE}
        self._read_at = -math.inf
        self._files: dict[str, bytes] = {}  # as last read
        self._names_by_hash: dict[bytes, frozenset[str]] = {}
        self._problems: set[str] = set()

    def files_with(self, key: bytes) -> frozenset[str]:
        """The names of the files that hold this key: namespaces, or `METRICS_FILE`."""
        if (now := time.monotonic()) - self._read_at >= FRESH_SECONDS:
            self._read_at = now
            self._read()
        # Keys are looked up by hash, so that timing reveals nothing about them.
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
            try:
                self._files[name] = (self._folder / name).read_bytes()
            except FileNotFoundError:  # the kubelet removes a key's link after its file
                if not self._folder.exists():
                    self._files[name] = before.get(name, b"")
            except OSError as error:
                self._files[name] = before.get(name, b"")
                problems.add(f"{self._folder / name} cannot be read: {error.strerror}.")
        for problem in sorted(problems - self._problems):
            log.warning("%s", printable(problem))
        self._problems = problems
        if self._files != before:
            self._index(before)

    def _index(self, before: dict[str, bytes]) -> None:
        found = self._names_by_hash = {}
        for name, data in self._files.items():
            keys, problems = _parse(data)
            if data != before.get(name):
                for problem in problems:
                    log.warning("%s: %s.", self._folder / name, problem)
            for key in keys:
                hashed = hashlib.sha256(key.encode()).digest()
                found[hashed] = found.get(hashed, frozenset()) | {name}


def _parse(data: bytes) -> tuple[list[str], list[str]]:
    """A file's keys, and what is wrong with its other lines."""
    keys, problems = [], []
    for number, line in enumerate(decode(data, "replace").splitlines(), 1):
        line = line.lstrip("\ufeff").strip()  # files that were joined keep their BOMs
        if not re.fullmatch("[!-~]*", line):
            problems.append(f"line {number} is not printable ASCII with no spaces, so it is no key")
        elif len(line) >= _SHORTEST:
            keys.append(line)
        elif line:
            problems.append(f"line {number} has fewer than {_SHORTEST} characters, so it is no key")
    return keys, problems
