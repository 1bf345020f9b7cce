"""Takes a chat's reply apart as it is written: reasoning, then text and tool calls."""

from dataclasses import dataclass

from lorafleet_server.text.cursor import Cursor, Part, Waiting
from lorafleet_server.text.reasoning import CLOSE, OPEN, Thinking, read_reasoning
from lorafleet_server.text.tool_calls import read_calls, read_forced_calls
from lorafleet_server.text.tool_formats import HERMES, ToolFormat


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What a reply may hold."""

    thinking: Thinking = "no"
    form: ToolFormat = HERMES
    callable: frozenset[str] = frozenset()  # the tools' names
    must_call: bool = False

    @property
    def marks(self) -> tuple[str, ...]:
        """A reader needs to see these, even where they are special tokens."""
        thoughts = () if self.thinking == "no" else (OPEN, CLOSE)
        return thoughts + (self.form.marks if self.callable else ())


class ReplyReader:
    def __init__(self, shape: ReplyShape) -> None:
        self.reasoning_tokens = 0
        self._tokens = 0
        self._cursor = Cursor()
        self._reading = self._read(shape)

    def add(self, text: str, last: bool) -> list[Part]:
        """Takes one token's text, and gives what is now certain. `last` holds nothing back."""
        cursor = self._cursor
        cursor.text, cursor.ended, cursor.found = cursor.text + text, last, []
        self._tokens += 1
        next(self._reading, None)
        return cursor.found

    def _read(self, shape: ReplyShape) -> Waiting[None]:
        cursor = self._cursor
        if (yield from read_reasoning(cursor, shape.thinking)):
            self.reasoning_tokens = self._tokens
            yield from cursor.skip_any("\n")
        if shape.must_call:
            yield from read_forced_calls(cursor, shape.form)
        elif shape.callable:
            yield from read_calls(cursor, shape.form, shape.callable)
        else:
            yield from cursor.give_rest()
