"""Text as its tokens arrive. It never gives half a character, or any part of a stop string."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 6  # how a token reads depends on those before it: leading spaces, for one


class Detokenizer:
    def __init__(
        self, decode: Callable[[Sequence[int]], str], context: Sequence[int], stops: Sequence[str]
    ) -> None:
        self.stopped = False
        self._decode = decode
        self._stops = stops
        self._context = list(context[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []  # tokens that end within a character
        self._held = ""  # text that may begin a stop string

    def add(self, token: int | None, last: bool) -> str:
        """The text that is now safe to send. With `last`, nothing is held back."""
        text = self._held + self._read(token, last)
        if found := [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        safe = len(text) if last else self._unambiguous(text)
        self._held = text[safe:]
        return text[:safe]

    def _read(self, token: int | None, last: bool) -> str:
        self._pending += [] if token is None else [token]
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        if not last and after.endswith("\ufffd") and len(self._pending) < 2 * _CONTEXT_TOKENS:
            return ""
        # The context is no prefix if it ended within a character.
        text = after[len(before) :] if after.startswith(before) else self._decode(self._pending)
        if text:
            self._context = self._pending
        self._pending = []
        return text

    def _unambiguous(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        starts = range(max(0, len(text) - longest + 1), len(text))
        return next(
            (i for i in starts if any(s.startswith(text[i:]) for s in self._stops)), len(text)
        )
