"""How `lorafleet status` finds this user's `lorafleet up`: by its private folder."""

import contextlib
import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _TOKEN, _URL = "lorafleet-up-", "admin-token", "url"


@contextlib.contextmanager
def announced(url: str) -> Iterator[Path]:
    """Gives a new admin token's file, in a folder that has room for other state too."""
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX) as folder,
        Path(folder, _URL).open("w") as file,
    ):
        Path(folder, _TOKEN).write_text(secrets.token_hex(32))
        print(url, end="", file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)  # which ends with the process, however that ends
        yield Path(folder, _TOKEN)


def running_ups() -> dict[str, str]:
    """Their admin tokens, by URL."""
    found = {}
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (folder / _URL).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                if folder.stat().st_uid == os.getuid():
                    found[file.read()] = (folder / _TOKEN).read_text()
    return found
