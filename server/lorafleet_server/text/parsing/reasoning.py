"""Parses the reasoning with which a model may begin its reply."""

from dataclasses import dataclass
from typing import Literal

from lorafleet_server.text.parsing.cursor import Cursor, Waiting
from lorafleet_server.text.parsing.settings import ReasoningParser

# Whether a reply begins with reasoning: it cannot, it may open the tag, or the prompt has.
Thinking = Literal["no", "maybe", "begun"]


@dataclass(frozen=True, kw_only=True)
class ReasoningTags:
    """What a model puts around its reasoning."""

    open: str
    close: str
    marks: tuple[str, ...]  # each may be a token of its own
    padding: str = ""  # inside the tags, which the template adds again
    switch: str = ""  # if there is one, the model reasons only when its prompt has this


THINK = ReasoningTags(open="<think>", close="</think>", marks=("<think>", "</think>"))
GEMMA_THOUGHT = ReasoningTags(
    open="<|channel>thought",
    close="<channel|>",
    marks=("<|channel>", "<channel|>"),
    padding="\n",
    switch="<|think|>",
)


def reasoning_tags_of(template: str, forced: ReasoningParser | None) -> ReasoningTags | None:
    """The forced parser's tags, or else those that the template mentions."""
    if forced not in (None, "none"):
        return GEMMA_THOUGHT if forced == "gemma4" else THINK
    mentioned = (t for t in (GEMMA_THOUGHT, THINK) if any(mark in template for mark in t.marks))
    return next(mentioned, None)


def thinking_after(prompt_end: str, tags: ReasoningTags = THINK) -> Thinking:
    """A reasoning model's state after a prompt. A template turns it off by closing the tag."""
    end = prompt_end.rstrip()
    return "begun" if end.endswith(tags.open) else "no" if end.endswith(tags.close) else "maybe"


def read_reasoning(
    cursor: Cursor, tags: ReasoningTags, thinking: Thinking, hold_back: float
) -> Waiting[bool]:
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
    if (yield from cursor.skip(tags.open)):
        yield from cursor.skip(tags.padding)
        start, hold_back = cursor.at, 0
    else:
        cursor.at = start
        if thinking == "maybe":
            return False
    given, closings = start, (tags.padding + tags.close, tags.close)
    while (more := (yield from cursor.peek())) and not (yield from cursor.sees(*closings)):
        cursor.at += 1
        if cursor.at - start > hold_back:
            cursor.emit("reasoning", cursor.since(given))
            given = cursor.at
    if hold_back and not more and cursor.stopped:
        cursor.at = start
        return False
    cursor.emit("reasoning", cursor.since(given))
    yield from cursor.skip(tags.padding)
    yield from cursor.skip(tags.close)
    return True
