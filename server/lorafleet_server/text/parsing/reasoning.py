"""Parses the reasoning with which a model may begin its reply."""

from typing import Literal

from lorafleet_server.text.parsing.cursor import Cursor, Waiting

OPEN, CLOSE = "<think>", "</think>"

# Whether a reply begins with reasoning: it cannot, it may open the tag, or the prompt has.
Thinking = Literal["no", "maybe", "begun"]


def thinking_after(prompt_end: str) -> Thinking:
    """A reasoning model's state after a prompt. A template turns it off by closing the tag."""
    end = prompt_end.rstrip()
    return "begun" if end.endswith(OPEN) else "no" if end.endswith(CLOSE) else "maybe"


def read_reasoning(cursor: Cursor, thinking: Thinking, hold_back: float) -> Waiting[bool]:
    """Moves to the start of the answer, and says whether reasoning came before it.

    An adapter may answer at once though the prompt opened the tag, which shows only when it stops
    without closing it. So the first `hold_back` characters are not emitted yet. With 0, they count
    as reasoning in any case.
    """
    if thinking == "no":
        return False
    start = cursor.at
    yield from cursor.skip_any()
    # Some models write the tag again, though the prompt has it.
    if (yield from cursor.skip(OPEN)):
        start, hold_back = cursor.at, 0
    else:
        cursor.at = start
        if thinking == "maybe":
            return False
    given = start
    while (more := (yield from cursor.peek())) and not (yield from cursor.skip(CLOSE)):
        cursor.at += 1
        if cursor.at - start > hold_back:
            cursor.emit("reasoning", cursor.since(given))
            given = cursor.at
    if hold_back and not more and cursor.stopped:
        cursor.at = start
        return False
    cursor.emit("reasoning", cursor.since(given).removesuffix(CLOSE))
    return True
