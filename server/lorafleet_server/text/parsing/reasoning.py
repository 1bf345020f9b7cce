"""The thoughts with which a reasoning model begins its reply."""

from typing import Literal

from lorafleet_server.text.parsing.cursor import Cursor, Waiting

OPEN, CLOSE = "<think>", "</think>"

# Whether a reply begins with thoughts: it cannot, it may open them, or the prompt has.
Thinking = Literal["no", "maybe", "begun"]


def thinking_after(prompt_end: str) -> Thinking:
    """For a model that reasons. A template turns that off by closing the thoughts itself."""
    end = prompt_end.rstrip()
    return "begun" if end.endswith(OPEN) else "no" if end.endswith(CLOSE) else "maybe"


def read_reasoning(cursor: Cursor, thinking: Thinking, held: float) -> Waiting[bool]:
    """Moves to the start of the answer, and says whether there were thoughts before it.

    An adapter may answer at once though the prompt opened the tag, which shows only when it stops
    without closing it. So the first `held` characters wait. With 0, they are thoughts in any case.
    """
    if thinking == "no":
        return False
    start = cursor.at
    yield from cursor.skip_any()
    # Some models write the tag again, though the prompt has it.
    if (yield from cursor.skip(OPEN)):
        start, held = cursor.at, 0
    else:
        cursor.at = start
        if thinking == "maybe":
            return False
    given = start
    while (more := (yield from cursor.peek())) and not (yield from cursor.skip(CLOSE)):
        cursor.at += 1
        if cursor.at - start > held:
            cursor.give("reasoning", cursor.since(given))
            given = cursor.at
    if held and not more and cursor.stopped:
        cursor.at = start
        return False
    cursor.give("reasoning", cursor.since(given).removesuffix(CLOSE))
    return True
