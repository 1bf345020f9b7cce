"""Turns tokens' bytes into text that is safe to stream."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back half a character, and any text that may turn out to be a stop string."""

    def __init__(
        self, stops: Sequence[str], trim_start: bool = False, show_stop: bool = False
    ) -> None:
        self.stopped: str | None = None  # by this stop string
        self._show_stop = show_stop
        self._stops = stops
        self._trimming = trim_start
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # text that may begin a stop string
        self._hidden: set[int] = set()  # the positions in it that are never shown

    def add(self, data: bytes, last: bool, may_stop: bool = True, hidden: str = "") -> str:
        """Returns the text that is now safe to send. With `last`, nothing is held back.

        `hidden` is a special token's text, which is not shown but may be part of a stop string.
        """
        text = self._held + self._characters.decode(data, last)
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        # Keep a hidden token only if it may be in a stop string, or it could split one in two.
        if hidden and (
            self._first_stop(text + hidden) or self._unambiguous(text + hidden) < len(text + hidden)
        ):
            self._hidden.update(range(len(text), len(text + hidden)))
            text += hidden
        if may_stop and (found := self._first_stop(text)):
            end, start, self.stopped = found
            return self._shown(text[: end if self._show_stop else start])
        safe = len(text) if last else self._unambiguous(text)
        shown, self._held = self._shown(text[:safe]), text[safe:]
        if self._hidden:
            self._hidden = {i - safe for i in self._hidden if i >= safe}
        return shown

    def _first_stop(self, text: str) -> tuple[int, int, str] | None:
        """The end, the start and the text of the stop string that ends first."""
        # Skip a match that ends in the held text: it was complete before `min_tokens`.
        starts = ((text.find(s, max(0, len(self._held) - len(s) + 1)), s) for s in self._stops)
        return min(((at + len(s), at, s) for at, s in starts if at >= 0), default=None)

    def _shown(self, text: str) -> str:
        if not self._hidden:
            return text
        return "".join(c for i, c in enumerate(text) if i not in self._hidden)

    def _unambiguous(self, text: str) -> int:
        """The length of the prefix that cannot be part of a stop string."""
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        return next(starts, len(text))
