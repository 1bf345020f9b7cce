"""Parses a chat's reply as it is generated: reasoning, then text and tool calls.

transformers' `ResponseParser` does not serve: it raises on a call that is cut short or malformed,
which must come back as text, and it ends a call at a closing tag inside a JSON string.
"""

import math
from dataclasses import dataclass

from lorafleet_server.text.parsing.cursor import Cursor, Part, Waiting
from lorafleet_server.text.parsing.reasoning import CLOSE, OPEN, Thinking, read_reasoning
from lorafleet_server.text.tools.formats import HERMES, ToolFormat
from lorafleet_server.text.tools.parser import read_calls, read_forced_calls

# For a stream whose prompt opened the reasoning: fits a direct answer, and takes a few seconds.
_HOLD_BACK_CHARACTERS = 1024


@dataclass(frozen=True, kw_only=True)
class ReplySpec:
    """What a reply may hold."""

    thinking: Thinking = "no"
    tool_format: ToolFormat = HERMES
    tool_names: frozenset[str] = frozenset()  # those that may be called
    must_call: bool = False
    has_grammar: bool = False  # a grammar makes the reasoning close its tag

    @property
    def marks(self) -> tuple[str, ...]:
        """The delimiters that the parser must see, even where they are special tokens."""
        tags = () if self.thinking == "no" else (OPEN, CLOSE)
        return tags + (self.tool_format.marks if self.tool_names else ())


class ReplyParser:
    """Parses one choice's reply, a token at a time."""

    def __init__(self, spec: ReplySpec, streamed: bool = True) -> None:
        self.reasoning_tokens = 0
        self._tokens = 0
        self._cursor = Cursor()
        self._hold_back = _HOLD_BACK_CHARACTERS if streamed else math.inf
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
        hold_back = 0 if spec.has_grammar else self._hold_back
        if (yield from read_reasoning(cursor, spec.thinking, hold_back)):
            self.reasoning_tokens = self._tokens
            yield from cursor.skip_any("\n")
        if spec.must_call:
            yield from read_forced_calls(cursor, spec.tool_format)
        elif spec.tool_names:
            yield from read_calls(cursor, spec.tool_format, spec.tool_names)
        else:
            yield from cursor.emit_rest()
