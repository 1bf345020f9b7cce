"""Where child processes write: to a server's own stderr, or into a library user's `logging`."""

import json
import logging
import os
import threading

log = logging.getLogger(__name__)

_pipe: int | None = None


def stderr() -> int | None:
    """The descriptor to give a child process as its `stderr`. None lets it inherit ours."""
    return _pipe


def send_to_logging() -> None:
    """Turns each line that later children write to stderr into a log record of this process."""
    global _pipe
    if _pipe is None:
        reader, _pipe = os.pipe()
        threading.Thread(target=_relay, args=(reader,), name="lorafleet-log", daemon=True).start()


def _relay(reader: int) -> None:
    with open(reader, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            try:  # as `lorafleet_fleet.logs` writes JSON
                fields = json.loads(line)
                level = logging.getLevelNamesMapping()[fields["level"].upper()]
                text = "\n".join(fields[key] for key in ("message", "exception") if key in fields)
                name = fields["logger"] if fields["logger"].startswith("lorafleet") else __name__
            except (ValueError, LookupError, TypeError, AttributeError):
                name, level, text = __name__, logging.WARNING, line.rstrip()
            logging.getLogger(name).log(level, "%s", text)


def _forget() -> None:
    """A fork has the pipe, and not the thread that reads it."""
    global _pipe
    _pipe = None


os.register_at_fork(after_in_child=_forget)
