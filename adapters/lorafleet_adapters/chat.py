"""A chat template, rendered in transformers' sandbox. Importing this takes seconds."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Messages = Sequence[Mapping[str, Any]]

RENDER_SECONDS = 2.0  # of the thread's own CPU time
# The renderer takes these for itself, so a caller cannot have them as a template's variables.
RESERVED = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    }
)
_MARK = "Is this shown?"
_QUESTION = {"role": "user", "content": _MARK}


class TemplateFailure(Exception):
    pass


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]

    def render(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
        return self._render(messages, self._takes_parts, variables or {})

    def trial(self) -> str:
        """The prompt for a simple chat. Raises unless there is one that holds the question."""
        try:
            prompt = self.render([_QUESTION])
        except TemplateFailure:
            prompt = self.render([{"role": "system", "content": "Be brief."}, _QUESTION])
        if _MARK not in prompt:
            raise TemplateFailure("it leaves the user's message out")
        return prompt

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """A multimodal model's template may read only a list of parts, and drop plain text."""

        def shows(as_parts: bool) -> bool:
            try:
                return _MARK in self._render([_QUESTION], as_parts, {})
            except TemplateFailure:
                return False

        return not shows(False) and shows(True)

    def _render(self, messages: Messages, as_parts: bool, variables: Mapping[str, Any]) -> str:
        if as_parts:
            messages = [
                {**m, "content": [{"type": "text", "text": m.get("content") or ""}]}
                for m in messages
            ]
        options = {**self.special_tokens, "add_generation_prompt": True, **variables}
        try:
            with _time_limit():
                chats = [[dict(message) for message in messages]]
                rendered = render_jinja_template(chats, chat_template=self.source, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateFailure(str(error) or type(error).__name__) from error
        return str(rendered[0][0])  # the prompts, and the first of those


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """A thread cannot be stopped from outside, so the template's own lines watch the clock."""
    deadline, before = time.thread_time() + RENDER_SECONDS, sys.gettrace()

    def watch(frame: FrameType, *_: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.thread_time() > deadline:
            raise TimeoutError(f"it ran for more than {RENDER_SECONDS:g} seconds")
        return watch

    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(before)
