"""The speed-ups that this process has had to give up, for the log, the metrics and the status."""

import logging

log = logging.getLogger(__name__)

_given_up: set[str] = set()


def report(mechanism: str, cause: BaseException | str) -> None:
    """Says that a mechanism, such as "CUDA graphs", is not in use. Its name becomes a label."""
    if isinstance(cause, BaseException):
        cause = f"{type(cause).__name__}: {cause}"
    _given_up.add(mechanism)
    log.warning(
        "SLOW PATH: running without %s. Answers are right, but slower. %s", mechanism, cause
    )


def reported() -> tuple[str, ...]:
    """The mechanisms that have been given up, in alphabetical order."""
    return tuple(sorted(_given_up))
