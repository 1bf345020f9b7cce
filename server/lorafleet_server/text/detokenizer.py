"""Text as its bytes arrive. It never gives half a character, or any part of a stop string."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    def __init__(
        self, stops: Sequence[str], trim_start: bool = False, show_stop: bool = False
    ) -> None:
        self.stopped: str | None = None  # by this stop string
        self._show_stop = show_stop
        self._stops = stops
        self._trimming = trim_start
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # text that may begin a stop string

    def add(self, data: bytes, last: bool, may_stop: bool = True) -> str:
        """The text that is now safe to send. With `last`, nothing is held back."""
        text = self._held + self._characters.decode(data, last)
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        # One that ends in the held text was complete while it could not yet stop the answer.
        starts = ((text.find(s, max(0, len(self._held) - len(s) + 1)), s) for s in self._stops)
        if may_stop and (found := [(at + len(s), at, s) for at, s in starts if at >= 0]):
            end, start, self.stopped = min(found)
            return text[: end if self._show_stop else start]
        safe = len(text) if last else self._unambiguous(text)
        self._held = text[safe:]
        return text[:safe]

    def _unambiguous(self, text: str) -> int:
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        return next(starts, len(text))
