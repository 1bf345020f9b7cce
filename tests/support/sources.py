"""Fetching as the tests of each source do it, with files that need be no real adapter."""

import asyncio
import io
import tarfile
import traceback
import zipfile

import pytest

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources import fetching
from lorafleet_adapters.sources.files import CONFIG
from lorafleet_adapters.sources.location import Source

WEIGHTS = "adapter_model.safetensors"
TEMPLATE = "chat_template.jinja"
ADAPTER = {CONFIG: b'{"r": 4}', WEIGHTS: b"first weights", TEMPLATE: b"{{ messages }}"}
UNNEEDED = {"optimizer.pt": b"state", "README.md": b"# card", "adapter_model.bin": b"pickle"}
HIDDEN = "hunter2"  # in every credential, so that a leak is found


def fetch(uri, **fields):
    """The files by name, and the revision, which a look must agree with."""
    found, revision = download(uri, **fields)
    assert get_revision(uri, **fields) == revision and len(revision) < 100
    return found, revision


def download(uri, **fields):
    async def run():
        async with fetching.fetched(Source(uri, **fields)) as files:
            paths = (path for path in files.folder.rglob("*") if path.is_file())
            found = {path.relative_to(files.folder).as_posix(): path.read_bytes() for path in paths}
            return found, files.revision

    return asyncio.run(run())


def get_revision(uri, **fields):
    return asyncio.run(fetching.get_revision(Source(uri, **fields)))


def refusal(uri, **fields):
    """As `Reason: message`."""
    with pytest.raises(Refusal) as caught:
        download(uri, **fields)
    assert HIDDEN not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def within(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def written(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def tar(files, compression=""):
    """A text in place of bytes makes a link to it."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(data, str):
                entry.type, entry.linkname, data = tarfile.SYMTYPE, data, b""
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return out.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return out.getvalue()
