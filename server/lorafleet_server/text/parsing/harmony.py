"""Parses gpt-oss's replies, in the Harmony format: a series of messages, each with a header.

    <|channel|>analysis<|message|>Thoughts<|end|><|start|>assistant<|channel|>final<|message|>Text

A header with a recipient, as in `to=functions.NAME`, makes its message a call. OpenAI's own parser
does not serve: it reads ids of a vocabulary that it downloads, and raises on a malformed header.
"""

import functools
import re
from collections.abc import Collection

from lorafleet_server.text.parsing.cursor import Cursor, Kind, Waiting
from lorafleet_server.text.tools.formats import CHANNEL, END, HARMONY, MESSAGE, START
from lorafleet_server.text.tools.parser import checked_arguments

_LONGEST_HEADER = 512  # characters


def read_messages(
    cursor: Cursor, names: Collection[str], splits_reasoning: bool, must_call: bool, is_guided: bool
) -> Waiting[None]:
    """Emits the analysis channel as reasoning, other channels as text, and calls of these names."""
    seen: set[Kind] = set()

    def ends() -> Waiting[bool]:
        for mark in (END,) if is_guided else (END, *HARMONY.stops):
            if (yield from cursor.skip(mark)):
                return True
        return False

    def ends_before_header() -> Waiting[bool]:
        """Text and arguments may quote a mark, so it counts only if a header or nothing follows."""
        start = cursor.at
        if not (yield from ends()):
            return False
        yield from cursor.skip_any()
        if (yield from cursor.sees(START, CHANNEL, END, *HARMONY.stops)):
            return True
        if not (yield from cursor.peek()):
            return True
        cursor.at = start
        return False

    def begin(kind: Kind) -> None:
        cursor.emit(kind, "\n" * (kind in seen))
        seen.add(kind)

    while (yield from cursor.peek()):
        first_token = cursor.tokens
        if (header := (yield from _header(cursor))) is None:
            return
        recipient = re.search(r"\bto=([^\s<]+)", header)
        name = recipient[1].removeprefix("functions.") if recipient else ""
        if recipient and must_call:
            cursor.emit("call", name)
            yield from cursor.json("arguments")
        elif recipient:
            characters: list[str] = []
            if is_guided:  # its arguments are JSON, whose strings may hold a mark
                characters.append((yield from cursor.json()))
            yield from cursor.copy_until(ends_before_header, characters.append)
            body = "".join(characters)
            if name in names and (arguments := checked_arguments(body)):
                cursor.emit("call", name)
                cursor.emit("arguments", arguments)
            else:
                begin("text")
                cursor.emit("text", f"{recipient[0]} {body}")
        elif splits_reasoning and f"{CHANNEL}analysis" in header:
            begin("reasoning")
            yield from cursor.copy_until(ends, functools.partial(cursor.emit, "reasoning"))
            cursor.reasoning_tokens += cursor.tokens - first_token + 1
        elif is_guided and f"{CHANNEL}final" in header:
            begin("text")
            yield from cursor.emit_rest()
        elif not (yield from ends_before_header()):
            begin("text")
            yield from cursor.copy_until(ends_before_header, functools.partial(cursor.emit, "text"))


def _header(cursor: Cursor) -> Waiting[str | None]:
    """Moves past a header, and returns it. Gives None if the limit of tokens cut it.

    Text with no header, as from an adapter that answers at once, gets an empty one.
    """
    start = cursor.at
    if (yield from cursor.sees(START, CHANNEL, MESSAGE, " to=", "to=")):
        while cursor.at - start < _LONGEST_HEADER and (yield from cursor.peek()):
            if (yield from cursor.skip(MESSAGE)):
                return cursor.since(start)
            cursor.at += 1
        if cursor.at - start < _LONGEST_HEADER and not cursor.stopped:
            return None
    cursor.at = start
    return ""
