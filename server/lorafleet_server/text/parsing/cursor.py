"""A place in a text that is still being written, so that a parser can read as if it were whole.

A parser is a generator. It pauses wherever it needs text that has not come, and so what it finds
does not depend on how the text was cut.
"""

from collections.abc import Generator
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
Kind = Literal["reasoning", "text", "call", "arguments"]

_BETWEEN_STRINGS = frozenset("{}[]:, \t\r\n+-.0123456789Etruefalsn")


class Part(NamedTuple):
    """Some of a reply. A `call` has a tool's whole name, and its `arguments` follow it."""

    kind: Kind
    text: str


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.stopped = False  # it ended, and not for want of tokens
        self.found: list[Part] = []

    def since(self, start: int) -> str:
        return self.text[start : self.at]

    def give(self, kind: Kind, text: str) -> None:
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
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1

    def give_rest(self) -> Waiting[None]:
        while (yield from self.peek()):
            self.give("text", self.text[self.at :])
            self.at = len(self.text)

    def json(self, given_as: Kind | None = None) -> Waiting[str]:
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
            if given_as:
                self.give(given_as, character)
            if not depth:
                break
        return self.since(start)
