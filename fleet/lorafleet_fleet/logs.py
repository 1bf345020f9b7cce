"""Logging, as text or as JSON lines. A line about a request carries the request's id."""

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

FORMAT_VARIABLE = "LORAFLEET_LOG_FORMAT"

# What is known of the request that is being served. Never its prompt or its answer.
request: ContextVar[dict[str, object] | None] = ContextVar("request", default=None)


def note(**fields: object) -> None:
    """Adds fields to the access log's line for the current request."""
    if (known := request.get()) is not None:
        known.update(fields)


def request_id() -> str | None:
    """The id of the request that is being served, if any."""
    known = request.get()
    return str(known["request_id"]) if known else None


def configure(kind: str | None = None) -> None:
    """Sets up logging as "text" or "json". A child process gives None, and follows its parent."""
    os.environ[FORMAT_VARIABLE] = kind or os.environ.get(FORMAT_VARIABLE, "text")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if is_json() else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("", "_adapters", "_fleet", "_kernels", "_operator", "_router", "_server"):
        logging.getLogger(f"lorafleet{package}").setLevel(logging.INFO)
    logging.setLogRecordFactory(_adopted_record)
    logging.captureWarnings(True)
    if is_json():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def is_json() -> bool:
    """Whether this process logs JSON."""
    return os.environ.get(FORMAT_VARIABLE) == "json"


def _adopted_record(name: str | None, *args: Any, **options: Any) -> logging.LogRecord:
    """Makes a log record, and removes any handler that a library has added for itself.

    Libraries add those when they are imported, which may be at any time.
    """
    logger = logging.getLogger(name)
    while logger.parent:
        if own := [h for h in logger.handlers if type(h) is logging.StreamHandler]:
            logger.handlers = [handler for handler in logger.handlers if handler not in own]
            logger.propagate = True
        logger = logger.parent
    return logging.LogRecord(name, *args, **options)  # type: ignore[arg-type]


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class _Text(logging.Formatter):
    """Escapes messages and indents their further lines, so that no text can forge a record."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {}).items()
        line = super().formatMessage(record).rstrip("\n")
        return _escaped(line) + "".join(f" {k}={json.dumps(v)}" for k, v in fields)

    def format(self, record: logging.LogRecord) -> str:
        return "\n  | ".join(map(_escaped, super().format(record).split("\n")))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id(),
            "exception": record.exc_info and self.formatException(record.exc_info),
        } | getattr(record, "fields", {})
        return json.dumps({key: value for key, value in line.items() if value is not None})
