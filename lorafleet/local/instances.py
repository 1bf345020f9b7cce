"""Lets `lorafleet status` find this user's running `lorafleet up`, through a private folder."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

_PREFIX, _TOKEN, _URL = "lorafleet-up-", "admin-token", "url"


@contextlib.contextmanager
def registered(url: str) -> Iterator[Path]:
    """Registers this process for the block, and gives the file of a new admin token.

    The file's folder is temporary, and may be used for other state.
    """
    for abandoned, _, is_running in _instances():
        if not is_running:  # it was killed, and its store and its pods' disks may be large
            shutil.rmtree(abandoned, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX) as folder,
        Path(folder, _URL).open("w") as file,
    ):
        Path(folder, _TOKEN).write_text(secrets.token_hex(32))
        fcntl.flock(file, fcntl.LOCK_EX)  # which ends with the process, however that ends
        print(url, end="", file=file, flush=True)
        yield Path(folder, _TOKEN)


def running_ups() -> dict[str, str]:
    """The admin token of each `lorafleet up` that this user is running, by URL."""
    found = {}
    for folder, url, is_running in _instances():
        with contextlib.suppress(OSError):  # it has just ended
            if is_running:
                found[url] = (folder / _TOKEN).read_text()
    return found


def _instances() -> Iterator[tuple[Path, str, bool]]:
    """Each of this user's folders, its URL, and whether its process still runs."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, ValueError):
            if folder.lstat().st_uid != os.getuid():
                continue
            with (folder / _URL).open() as file:
                if url := file.read():  # or it is starting, and has yet to take the lock
                    yield folder, url, _is_locked(file)


def _is_locked(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
