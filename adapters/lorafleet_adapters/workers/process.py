"""What every worker process is given: a bare environment, a way to the log, and its end.

A worker reads strangers' files and requests, so it gets none of its parent's credentials.
"""

import functools
import logging
import os
import subprocess
import sys
import threading
import time
from typing import Any

from lorafleet_adapters.refusal import printable

log = logging.getLogger(__name__)

# What Python needs to find its libraries, read file names and make temporary files; our limits.
_INHERITED = frozenset(
    {
        *("PATH", "HOME", "USER", "TMPDIR", "LANG", "LC_ALL", "LC_CTYPE", "TZ"),
        *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH"),
        *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONPLATLIBDIR"),
        *("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "PYTHONUTF8"),
        *("LORAFLEET_ADAPTER_LIMITS", "LORAFLEET_REQUEST_LIMITS"),
    }
)
_SET = {
    "OPENBLAS_NUM_THREADS": "1",  # each thread's buffer would count against the cap on memory
    "HF_HUB_OFFLINE": "1",
}
_LONGEST_LINE = 1 << 16


def command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def options() -> dict[str, Any]:
    """For `subprocess.Popen`, or asyncio's equivalent."""
    return {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": _log_pipe(),
        "env": {name: value for name, value in os.environ.items() if name in _INHERITED} | _SET,
        "start_new_session": True,  # Ctrl-C is the parent's to handle
    }


def end_with_parent() -> None:
    """Call it in the child. Its input may never end, since a fork of the parent holds the pipe."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


@functools.cache
def _log_pipe() -> int:
    """A library's warning may quote a file's name, so each line is logged as a quotation."""
    reader, writer = os.pipe()

    def relay() -> None:
        with os.fdopen(reader, encoding="utf-8", errors="backslashreplace", newline="\n") as lines:
            while line := lines.readline(_LONGEST_LINE):
                if line.strip():
                    log.warning("A worker wrote: %s", printable(line.rstrip()))

    threading.Thread(target=relay, name="lorafleet-workers-log", daemon=True).start()
    return writer


os.register_at_fork(after_in_child=_log_pipe.cache_clear)  # a fork lacks the thread that reads it
