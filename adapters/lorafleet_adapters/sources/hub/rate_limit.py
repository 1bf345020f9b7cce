"""Backs off after a 429 from the Hub, which counts all the calls that are made with one token."""

import hashlib
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass

from lorafleet_adapters.sources.network import transport

_WINDOW_SECONDS = 300  # the Hub's, and so the longest back-off when no header gives one
_LONGEST_SECONDS = 3600


@dataclass(frozen=True)
class _Backoff:
    until: float
    in_a_row: int


_backoffs: dict[tuple[str, bytes], _Backoff] = {}
_changing = threading.Lock()


class RateLimit:
    """The back-off that all of this process's calls to one endpoint with one token share."""

    def __init__(self, endpoint: str, token: str | None) -> None:
        self._key = endpoint, hashlib.sha256((token or "").encode()).digest()

    def seconds_left(self) -> float:
        """How long to wait before the next call."""
        backoff = _backoffs.get(self._key)
        return max(0, backoff.until - time.monotonic()) if backoff else 0

    def record(self, status: int, headers: Mapping[str, str]) -> None:
        """Records a reply. A reply that arrives during a back-off neither ends nor escalates it."""
        with _changing:
            now = time.monotonic()
            last = _backoffs.get(self._key, _Backoff(now, 0))
            is_over = last.until <= now
            if status != 429:
                if is_over:
                    _backoffs.pop(self._key, None)
                return
            in_a_row = min(last.in_a_row + is_over, 10)
            seconds = transport.retry_after(headers)
            if seconds is None:
                seconds = min(transport.FIRST_PAUSE_SECONDS * 4**in_a_row, _WINDOW_SECONDS)
            for key in [
                key for key, backoff in _backoffs.items() if backoff.until < now - _LONGEST_SECONDS
            ]:
                del _backoffs[key]
            until = max(last.until, now + min(seconds, _LONGEST_SECONDS))
            _backoffs[self._key] = _Backoff(until, in_a_row)
