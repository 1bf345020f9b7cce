"""Takes a chat's reply apart as it is written: reasoning, then text and tool calls."""

import math
from dataclasses import dataclass

from lorafleet_server.text.parsing.cursor import Cursor, Part, Waiting
from lorafleet_server.text.parsing.reasoning import CLOSE, OPEN, Thinking, read_reasoning
from lorafleet_server.text.tools.formats import HERMES, ToolFormat
from lorafleet_server.text.tools.parser import read_calls, read_forced_calls

# Of a stream whose prompt opened the thoughts: room for a direct answer, and a few seconds' wait.
_HELD_CHARACTERS = 1024


@dataclass(frozen=True, kw_only=True)
class ReplySpec:
    """What a reply may hold."""

    thinking: Thinking = "no"
    form: ToolFormat = HERMES
    callable: frozenset[str] = frozenset()  # the tools' names
    must_call: bool = False
    is_bound: bool = False  # by a grammar, under which thoughts are always closed

    @property
    def marks(self) -> tuple[str, ...]:
        """A reader needs to see these, even where they are special tokens."""
        thoughts = () if self.thinking == "no" else (OPEN, CLOSE)
        return thoughts + (self.form.marks if self.callable else ())


class ReplyParser:
    def __init__(self, spec: ReplySpec, streamed: bool = True) -> None:
        self.reasoning_tokens = 0
        self._tokens = 0
        self._cursor = Cursor()
        self._held = _HELD_CHARACTERS if streamed else math.inf
        self._reading = self._read(spec)

    def add(self, text: str, last: bool, stopped: bool = False) -> list[Part]:
        """Takes one token's text, and gives what is now certain. `last` holds nothing back.

        `stopped` says that the reply has come to its end, and not to its limit of tokens.
        """
        cursor = self._cursor
        cursor.text, cursor.ended, cursor.found = cursor.text + text, last, []
        cursor.stopped = stopped
        self._tokens += 1
        next(self._reading, None)
        return cursor.found

    def _read(self, spec: ReplySpec) -> Waiting[None]:
        cursor = self._cursor
        held = 0 if spec.is_bound else self._held
        if (yield from read_reasoning(cursor, spec.thinking, held)):
            self.reasoning_tokens = self._tokens
            yield from cursor.skip_any("\n")
        if spec.must_call:
            yield from read_forced_calls(cursor, spec.form)
        elif spec.callable:
            yield from read_calls(cursor, spec.form, spec.callable)
        else:
            yield from cursor.give_rest()
