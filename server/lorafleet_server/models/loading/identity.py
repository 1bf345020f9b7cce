"""A hash of all of a base's weights, which its path and the cut of its shards do not change."""

import contextlib
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from lorafleet_server.models.loading.checkpoint import weight_files
from lorafleet_server.models.spec import ModelError

_THREADS = 8
_CHUNK_BYTES = 1 << 20


def hash_weights(folder: Path) -> str:
    """Hashes the tensors and nothing else, so that pods of different releases agree."""
    hashes: dict[str, str] = {}
    for path in weight_files(folder):
        try:
            hashes |= _remembered(path)
        except (OSError, ValueError, LookupError) as error:
            raise ModelError(f"{path} cannot be read: {error}") from error
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:16]


def _remembered(path: Path) -> dict[str, str]:
    """A file's hashes. One in the Hub's cache never changes, so they are saved beside it."""
    note = None
    with contextlib.suppress(OSError, ValueError):  # no link, no note yet, or a read-only cache
        if (blob := path.readlink()).parent.name == "blobs":
            note = cached_assets_path("lorafleet", subfolder="tensor-hashes") / blob.name
            return dict(json.loads(note.read_text()))
    hashes = _hash_tensors(path)
    if note:
        with contextlib.suppress(OSError):
            note.write_text(json.dumps(hashes))  # a reader takes a partial one for none
    return hashes


def _hash_tensors(path: Path) -> dict[str, str]:
    """Each tensor's hash, streamed from the file so that none is ever in memory."""
    with path.open("rb") as file, ThreadPoolExecutor(_THREADS) as threads:
        header_bytes = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(header_bytes))
        entries.pop("__metadata__", None)

        def hash_one(entry: dict[str, Any]) -> str:
            digest = hashlib.sha256(json.dumps([entry["dtype"], entry["shape"]]).encode())
            start, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
            for at in range(start, end, _CHUNK_BYTES):
                digest.update(os.pread(file.fileno(), min(_CHUNK_BYTES, end - at), at))
            return digest.hexdigest()

        return dict(zip(entries, threads.map(hash_one, entries.values()), strict=True))
