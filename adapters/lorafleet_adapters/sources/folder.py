"""`file://` and `./` sources, which are read where they lie."""

import os
from pathlib import Path

from lorafleet_adapters import limits
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources import files, revisions
from lorafleet_adapters.sources.location import Fetched, Source


def fetch(source: Source) -> Fetched:
    folder, revision = _find(source)
    return Fetched(
        folder, revision, lambda: revisions.confirm(revision, lambda: look(source), source.uri)
    )


def look(source: Source) -> str:
    return _find(source)[1]


def _find(source: Source) -> tuple[Path, str]:
    path = (source.root or Path()) / source.uri.removeprefix("file://") / (source.subfolder or "")
    try:
        _check_allowed(path, source)
        folder, names = files.choose(_listing(path), str(path))
        for name in names:  # a link may lead out of the root
            _check_allowed(path / folder / name, source)
        stats = {name: (path / folder / name).stat() for name in names}
    except PermissionError as error:
        message = f"{error.filename} may not be read. Check its owner and mode."
        raise Refusal(Reason.SOURCE_FORBIDDEN, message) from error
    except NotADirectoryError as error:
        message = f"{path} is not a folder. Give the folder that holds {files.CONFIG}."
        raise Refusal(Reason.SOURCE_NOT_FOUND, message) from error
    except (OSError, ValueError, RuntimeError) as error:  # absent, too long, or a loop of links
        cause = getattr(error, "strerror", error)
        message = f"there is no folder at {path} ({cause}). Check the path."
        raise Refusal(Reason.SOURCE_NOT_FOUND, message) from error
    # A copy can keep the size and the time of modification, but not the time of change.
    marks = {name: f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for name, s in stats.items()}
    return path / folder, revisions.of_files(marks)


def _check_allowed(path: Path, source: Source) -> None:
    if source.trusted:
        return
    if source.root is None:
        message = "local sources are off. Start the operator with --local-root to allow a volume."
        raise Refusal(Reason.SOURCE_FORBIDDEN, message)
    if not path.resolve().is_relative_to(source.root.resolve()):
        message = f"{path} leads outside {source.root}. Put the adapter's files under that folder."
        raise Refusal(Reason.SOURCE_FORBIDDEN, message)


def _listing(path: Path) -> dict[str, int]:
    """Regular files here and, if no adapter is here, one level down, where checkpoints lie."""
    entries: list[Path] = []

    def add(folder: Path) -> None:
        entries.extend(folder.iterdir())
        what = f"{path} has more than {{}} files"
        limits.check("files", len(entries), what, "Give the adapter's own folder.")

    add(path)
    if not (path / files.CONFIG).exists():
        for folder in [e for e in entries if e.is_dir() and os.access(e, os.R_OK | os.X_OK)]:
            add(folder)
    return {e.relative_to(path).as_posix(): e.stat().st_size for e in entries if e.is_file()}
