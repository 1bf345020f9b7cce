"""Temporary folders that do not pile up when their process is killed.

A pod's /tmp outlives its container, and one that grows past its limit has the pod evicted. Each
folder is locked while in use, so one that is not locked was left by a process that has died.
"""

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    """Makes a folder for the block, and first removes those that dead processes have left."""
    _remove_abandoned(prefix)
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix))
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(_locked(folder))
            except (BlockingIOError, FileNotFoundError):
                continue  # a process that was starting took it for abandoned
            except OSError:
                pass  # a file system without locks, on which nothing is taken for abandoned
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
            return


@functools.cache
def _remove_abandoned(prefix: str) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with contextlib.suppress(OSError), _locked(folder):
            shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.stat()  # it may have gone in between
        yield
    finally:
        os.close(descriptor)
