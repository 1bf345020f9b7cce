"""A cursor over a text that is still being generated, so that parsers read as if it were whole.

A parser is a generator. It yields wherever it needs text that has not come yet, so what it finds
does not depend on where the tokens were cut.
"""

from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
Kind = Literal["reasoning", "text", "call", "arguments"]

_BETWEEN_STRINGS = frozenset("{}[]:, \t\r\n+-.0123456789Etruefalsn")


class Part(NamedTuple):
    """A part of a reply. A `call` has a tool's whole name, and its `arguments` follow it."""

    kind: Kind
    text: str


class Cursor:
    """The text so far, a position in it, and the parts found since the last token."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.stopped = False  # it ended, and not for want of tokens
        self.found: list[Part] = []
        self.tokens = 0  # that the text has come in
        self.reasoning_tokens = 0

    def since(self, start: int) -> str:
        """The text from `start` up to the cursor."""
        return self.text[start : self.at]

    def emit(self, kind: Kind, text: str) -> None:
        """Emits a part, joined to the previous one if that is of the same kind."""
        if not text:
            return
        if self.found and self.found[-1].kind == kind != "call":
            text = self.found.pop().text + text
        self.found.append(Part(kind, text))

    def peek(self) -> Waiting[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip(self, literal: str) -> Waiting[bool]:
        """Moves past `literal`, if it comes next."""
        while not self.text.startswith(literal, self.at):
            if self.ended or not literal.startswith(self.text[self.at : self.at + len(literal)]):
                return False
            yield
        self.at += len(literal)
        return True

    def skip_any(self, characters: str = " \t\r\n") -> Waiting[None]:
        """Moves past a run of these characters."""
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1

    def sees(self, *literals: str) -> Waiting[bool]:
        """Whether one of these comes next."""
        for literal in literals:
            if (yield from self.skip(literal)):
                self.at -= len(literal)
                return True
        return False

    def until_any(self, characters: str) -> Waiting[str]:
        """Moves up to the next of these characters, and returns the text that it passed."""
        start = self.at
        while (character := (yield from self.peek())) and character not in characters:
            self.at += 1
        return self.since(start)

    def copy_until(
        self, closes: Callable[[], Waiting[bool]], write: Callable[[str], None]
    ) -> Waiting[bool]:
        """Writes characters until `closes` moves past a delimiter. False if the text ends first."""
        while not (yield from closes()):
            if not (character := (yield from self.peek())):
                return False
            self.at += 1
            write(character)
        return True

    def emit_rest(self) -> Waiting[None]:
        """Emits all the remaining text, as it comes."""
        while (yield from self.peek()):
            self.emit("text", self.text[self.at :])
            self.at = len(self.text)

    def json(self, emit_as: Kind | None = None) -> Waiting[str]:
        """Moves past an object or an array, or as far as the text could still be one."""
        start, depth, in_string, escaped = self.at, 0, False, False
        while character := (yield from self.peek()):
            if in_string:
                in_string = escaped or character != '"'
                escaped = not escaped and character == "\\"
            elif character in "{[":
                depth += 1
            elif depth and character == '"':
                in_string = True
            elif depth and character in _BETWEEN_STRINGS:
                depth -= character in "}]"
            else:
                break
            self.at += 1
            if emit_as:
                self.emit(emit_as, character)
            if not depth:
                break
        return self.since(start)
