"""Text as its bytes arrive. It never gives half a character, or any part of a stop string."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    def __init__(self, stops: Sequence[str], trim_start: bool = False) -> None:
        self.stopped = False
        self._stops = stops
        self._trimming = trim_start
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # text that may begin a stop string

    def add(self, data: bytes, last: bool) -> str:
        """The text that is now safe to send. With `last`, nothing is held back."""
        text = self._held + self._characters.decode(data, last)
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        if found := [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        safe = len(text) if last else self._unambiguous(text)
        self._held = text[safe:]
        return text[:safe]

    def _unambiguous(self, text: str) -> int:
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        return next(starts, len(text))
