"""Parses a chat's reply as it is generated: reasoning, then text and tool calls.

transformers' `ResponseParser` does not serve: it raises on a call that is cut short or malformed,
which must come back as text, and it ends a call at a closing tag inside a JSON string. It gives a
call's arguments only once they are whole, and needs a description of the format, which few
tokenizers have.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from lorafleet_server.text.parsing.cursor import Cursor, Part, Waiting
from lorafleet_server.text.parsing.harmony import read_messages
from lorafleet_server.text.parsing.reasoning import THINK, ReasoningTags, Thinking, read_reasoning
from lorafleet_server.text.tools.formats import HARMONY, HERMES, ToolFormat
from lorafleet_server.text.tools.parser import read_calls, read_forced_calls
from lorafleet_server.text.tools.schema import Tool

# For a stream whose prompt opened the reasoning: fits a direct answer, and takes a few seconds.
_HOLD_BACK_CHARACTERS = 1024


@dataclass(frozen=True, kw_only=True)
class ReplySpec:
    """What a reply may hold."""

    thinking: Thinking = "no"
    reasoning_tags: ReasoningTags = THINK  # Harmony has channels in their place
    tool_format: ToolFormat = HERMES
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called, by name
    must_call: bool = False
    has_grammar: bool = False  # a grammar makes the reasoning close its tag
    continues: bool = False  # it goes on with the chat's last message

    @property
    def marks(self) -> tuple[str, ...]:
        """The delimiters that the parser must see, even where they are special tokens."""
        if self.tool_format is HARMONY:
            return HARMONY.marks
        tags = () if self.thinking == "no" else self.reasoning_tags.marks
        return tags + (self.tool_format.marks if self.tools else ())


class ReplyParser:
    """Parses one choice's reply, a token at a time."""

    def __init__(self, spec: ReplySpec, streamed: bool = True) -> None:
        self._cursor = Cursor()
        self._hold_back = _HOLD_BACK_CHARACTERS if streamed else math.inf
        self._reading = self._read(spec)

    @property
    def reasoning_tokens(self) -> int:
        """How many tokens the reasoning has taken, with its tags."""
        return self._cursor.reasoning_tokens

    def add(self, text: str, last: bool, stopped: bool = False) -> list[Part]:
        """Takes one token's text, and gives what is now certain. `last` holds nothing back.

        `stopped` says that the reply has come to its end, and not to its limit of tokens.
        """
        cursor = self._cursor
        cursor.text, cursor.ended, cursor.found = cursor.text + text, last, []
        cursor.stopped = stopped
        cursor.tokens += 1
        next(self._reading, None)
        return cursor.found

    def _read(self, spec: ReplySpec) -> Waiting[None]:
        cursor = self._cursor
        if spec.tool_format is HARMONY:
            splits = spec.thinking != "no"
            yield from read_messages(cursor, spec.tools, splits, spec.must_call, spec.has_grammar)
            return
        hold_back = 0 if spec.has_grammar else self._hold_back
        if (yield from read_reasoning(cursor, spec.reasoning_tags, spec.thinking, hold_back)):
            cursor.reasoning_tokens = cursor.tokens
            yield from cursor.skip_any("\n")
        if spec.must_call:
            yield from read_forced_calls(cursor, spec.tool_format, spec.tools)
        elif spec.tools:
            yield from read_calls(cursor, spec.tool_format, spec.tools)
        else:
            yield from cursor.emit_rest()
