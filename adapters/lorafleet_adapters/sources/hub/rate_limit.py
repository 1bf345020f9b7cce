"""One back-off for all of a process's calls to a Hub with one token, since the Hub counts so."""

import hashlib
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass

from lorafleet_adapters.sources.network import transport

_WINDOW_SECONDS = 300  # the Hub's, and so the longest back-off when no header gives one
_LONGEST_SECONDS = 3600


@dataclass(frozen=True)
class _Hold:
    until: float
    in_a_row: int


_holds: dict[tuple[str, bytes], _Hold] = {}
_changing = threading.Lock()


class RateLimit:
    def __init__(self, endpoint: str, token: str | None) -> None:
        self._key = endpoint, hashlib.sha256((token or "").encode()).digest()

    def seconds_left(self) -> float:
        hold = _holds.get(self._key)
        return max(0, hold.until - time.monotonic()) if hold else 0

    def note(self, status: int, headers: Mapping[str, str]) -> None:
        """Takes every answer. One that was already under way does not end or double a back-off."""
        with _changing:
            now = time.monotonic()
            last = _holds.get(self._key, _Hold(now, 0))
            is_over = last.until <= now
            if status != 429:
                if is_over:
                    _holds.pop(self._key, None)
                return
            in_a_row = min(last.in_a_row + is_over, 10)
            seconds = transport.asked_pause(headers)
            if seconds is None:
                seconds = min(transport.FIRST_PAUSE_SECONDS * 4**in_a_row, _WINDOW_SECONDS)
            for key in [key for key, hold in _holds.items() if hold.until < now - _LONGEST_SECONDS]:
                del _holds[key]
            until = max(last.until, now + min(seconds, _LONGEST_SECONDS))
            _holds[self._key] = _Hold(until, in_a_row)
