"""Reads zip and tar files as listings. It unpacks no entry to its own path, and makes no link."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

from lorafleet_adapters import limits
from lorafleet_adapters.refusal import invalid, unsupported
from lorafleet_adapters.sources import files
from lorafleet_adapters.sources.scratch import Scratch, SourceFile, under

_PACK_IT_ALONE = "Pack the adapter's folder alone."
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst")
_CHUNK_BYTES = 1 << 20
_LINKS_IN_A_ROW = 8
_WRAPPING_FOLDERS = 16
_MACOS_FILES = re.compile(r"(^|/)(__MACOSX/|\._[^/]*$|\.DS_Store$)")
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)


def is_archive(name: str) -> bool:
    """Whether the name has an archive's suffix."""
    return name.lower().endswith(_SUFFIXES)


def begins_as_tar(start: bytes) -> bool:
    """Whether these first bytes are those of a tar file, plain or compressed with gzip."""
    return start[257:263] in (b"ustar\0", b"ustar ") or files.is_gzip(start)


def unpack(subfolder: str | None, scratch: Scratch, where: str) -> None:
    """Replaces the archive in the scratch folder with the adapter's files."""
    with listed(scratch, where) as members:
        take(members, subfolder, scratch, where)


def take(
    members: Mapping[str, SourceFile], subfolder: str | None, scratch: Scratch, where: str
) -> None:
    """Writes the adapter's files from an archive's listing to the scratch folder."""
    where = f"{subfolder} in {where}" if subfolder else where
    scratch.take(unwrapped(members, subfolder), subfolder, where)


def unwrapped(members: Mapping[str, SourceFile], subfolder: str | None) -> dict[str, SourceFile]:
    """Strips the folders, like `opt/ml/model`, that wrap a whole archive, and macOS's own files."""
    members = {path: member for path, member in members.items() if not _MACOS_FILES.search(path)}
    for _ in range(_WRAPPING_FOLDERS):
        tops = {path.partition("/")[0] for path in members}
        if under(members, subfolder) or len(tops) != 1:
            break
        members = under(members, tops.pop())
    return members


@contextlib.contextmanager
def listed(scratch: Scratch, where: str) -> Iterator[dict[str, SourceFile]]:
    """Opens the scratch folder's archive, gives its files by path, and removes it.

    The format is told by content, since servers decompress files and people misname them.
    """
    path = scratch.folder / files.ARCHIVE
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"GGUF"):
        raise files.gguf(where)
    if start.startswith(_ZSTANDARD):
        raise unsupported(f"{where} is compressed with Zstandard", "Use gzip.")
    opener = next((o for magic, o in _DECOMPRESSORS.items() if start.startswith(magic)), None)
    with opener(path) if opener else path.open("rb") as stream:
        path.unlink()
        reader = _Bounded(stream, scratch, where)
        with _damage(where):
            is_zip = start.startswith((b"PK\x03\x04", b"PK\x05\x06"))
            members = _zip(reader, where) if is_zip else _tar(reader, where)
        reader.allowance = None
        yield members


class _Bounded(io.BufferedIOBase):
    """Keeps a small archive from taking much memory or time while it is listed."""

    def __init__(self, stream: IO[bytes], scratch: Scratch, where: str) -> None:
        self.allowance: int | None = limits.current().header_bytes
        self.last = b""  # what was read last, while listing
        self._stream = stream
        self._scratch = scratch
        self._where = where

    def read(self, size: int | None = -1) -> bytes:
        self._scratch.pause()
        size = -1 if size is None else size
        if self.allowance is None:
            return self._stream.read(size)
        data = self._stream.read(self.allowance + 1 if size < 0 else min(size, self.allowance + 1))
        self.allowance -= len(data)
        self._scratch.advance(len(data))
        self.last = data
        if self.allowance < 0:
            problem = f"{self._where} lists too many files"
            raise limits.exceeded("header_bytes", problem, _PACK_IT_ALONE)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET:
            self._check(offset)
            for step in range(self.tell(), offset, 16 * _CHUNK_BYTES):  # it may be decompressing
                self._stream.seek(step)
                self._scratch.advance(min(offset - step, 16 * _CHUNK_BYTES))
        return self._stream.seek(offset, whence)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def finish(self) -> None:
        """Reads to the end, where a compressed stream has its checksum."""
        while data := self._stream.read(_CHUNK_BYTES):
            self._scratch.advance(len(data))
            self._check(self.tell())

    def _check(self, offset: int) -> None:
        what = f"{self._where} unpacks to more than {{}} bytes"
        limits.check("archive_bytes", offset, what, _PACK_IT_ALONE)


def _tar(reader: _Bounded, where: str) -> dict[str, SourceFile]:
    archive = tarfile.TarFile(fileobj=cast(IO[bytes], reader))
    members, links = {}, {}
    for count, entry in enumerate(archive, 1):
        _check_count(count, where)
        if archive.offset <= entry.offset:  # a negative size would lead back to this header
            raise tarfile.ReadError
        name = _normal(entry.name)
        if entry.isreg():
            read = functools.partial(_chunks, functools.partial(archive.extractfile, entry), where)
            members[name] = SourceFile(entry.size, read, entry.offset)
        elif entry.issym():
            links[name] = _beside(name, entry.linkname)
        elif entry.islnk():
            links[name] = _normal(entry.linkname)
    if reader.last != bytes(tarfile.BLOCKSIZE):  # the library takes a cut or bad header for the end
        raise tarfile.ReadError
    reader.finish()
    return _with_links(members, links, where)


def _zip(reader: _Bounded, where: str) -> dict[str, SourceFile]:
    archive = zipfile.ZipFile(cast(IO[bytes], reader))
    _check_count(len(archive.infolist()), where)
    members, links = {}, {}
    for entry in archive.infolist():
        written = entry.filename.replace("\\", "/")  # Windows PowerShell's separator
        name = _normal(written)
        if written.endswith("/"):
            continue
        # The library inflates the other methods without a bound. Windows Explorer picks Deflate64
        # for a large file alone, such as an optimizer's state, so only a needed one is refused.
        if entry.flag_bits & 1 or entry.compress_type not in (0, zipfile.ZIP_DEFLATED):
            members[name] = SourceFile(entry.file_size, functools.partial(_unreadable, name, where))
        elif stat.S_ISLNK(entry.external_attr >> 16):
            with archive.open(entry) as link:
                links[name] = _beside(name, link.read(4096).decode(errors="replace"))
        else:
            read = functools.partial(_chunks, functools.partial(archive.open, entry), where)
            members[name] = SourceFile(entry.file_size, read)
    return _with_links(members, links, where)


def _check_count(count: int, where: str) -> None:
    limits.check("files", count, f"{where} has more than {{}} files", _PACK_IT_ALONE)


def _with_links(
    members: dict[str, SourceFile], links: dict[str, str], where: str
) -> dict[str, SourceFile]:
    """Resolves links to the files that they name. A dangling one is refused only if it is read."""
    for name, target in links.items():
        for _ in range(_LINKS_IN_A_ROW):
            target = links.get(target, target)
        members[name] = members.get(target) or SourceFile(
            0, functools.partial(_dangling, name, where)
        )
    inside = {name: member for name, member in members.items() if not name.startswith("../")}
    # `zip -r sql.zip ../sql` keeps the dots in every name.
    return inside or {re.sub(r"^(\.\./)+", "", name): member for name, member in members.items()}


def _unreadable(name: str, where: str) -> Iterable[bytes]:
    what = f"{name} in {where} is encrypted, or compressed otherwise than with Deflate"
    raise unsupported(what, "Pack it with `zip -r` or `tar czf`.")


def _dangling(name: str, where: str) -> Iterable[bytes]:
    raise invalid(f"{name} in {where} is a link to a file outside it. Pack it with `tar -h`.")


def _chunks(opener: Callable[[], IO[bytes] | None], where: str) -> Iterator[bytes]:
    with _damage(where), cast(IO[bytes], opener()) as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def _normal(name: str) -> str:
    return posixpath.normpath(name.lstrip("/"))


def _beside(name: str, target: str) -> str:
    return _normal(posixpath.join(posixpath.dirname(name), target))


@contextlib.contextmanager
def _damage(where: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, ValueError, IndexError, OverflowError, RuntimeError) as error:  # bad headers
        message = f"{where} is not a whole zip or tar archive ({type(error).__name__})."
        raise invalid(f"{message} Check that the URI gives the file, or upload it again.") from None
