"""Renders chat templates in transformers' sandbox, in a worker process.

A template is untrusted code. The sandbox keeps it from Python's objects, and the process bounds its
time and memory.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lorafleet_adapters.refusal import printable
from lorafleet_adapters.workers.pool import WorkerLost, WorkerPool
from lorafleet_adapters.workers.process import serve_jobs

Messages = Sequence[Mapping[str, Any]]

RENDER_SECONDS = 2.0  # of CPU time
REMEMBERED_TEMPLATES = 256  # whose habits are kept, once sample chats have shown them
_MEMORY_BYTES = 512 << 20
_LONGEST_OUTPUT = 1 << 24  # characters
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
_CITY = {"city": {"type": "string", "description": "Its name."}}
_PARAMETERS = {"type": "object", "properties": _CITY, "required": ["city"]}
_FUNCTION = {"name": "offered_tool", "description": "A tool.", "parameters": _PARAMETERS}
SAMPLE_TOOLS = [{"type": "function", "function": _FUNCTION}]
_MARK = "73051946"  # digits survive a template that changes case or escapes text
_QUESTION = {"role": "user", "content": _MARK}

_workers = WorkerPool(__name__)


class TemplateFailure(Exception):
    """A template raised an error, or passed a limit."""


class JoinedParts(str):
    """A message's parts as one text, which keeps them for a template that reads parts."""

    texts: Sequence[str]

    @classmethod
    def of(cls, texts: Sequence[str]) -> str:
        """Joins the texts. Fewer than two give a plain `str`."""
        if len(texts) < 2:
            return "".join(texts)
        joined = cls("\n".join(texts))
        joined.texts = texts
        return joined


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template, with the named tokens that it may print."""

    source: str
    special_tokens: Mapping[str, str]

    def __hash__(self) -> int:
        return hash(self.source)

    def render(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
        """The prompt for a chat. Raises `TemplateFailure`."""
        return self._render(messages, self._takes_parts, variables or {})

    def render_sample(self, variables: Mapping[str, Any]) -> str:
        """The prompt for a simple chat. Raises `TemplateFailure` if the question is not in it."""
        try:
            prompt = self.render([_QUESTION], variables)
        except TemplateFailure:
            prompt = self.render([{"role": "system", "content": "Be brief."}, _QUESTION], variables)
        if _MARK not in prompt:
            raise TemplateFailure("it leaves the user's message out")
        return prompt

    @property
    def _takes_parts(self) -> bool:
        return _needs_parts(self)

    def _shaped(self, message: Mapping[str, Any], as_parts: bool) -> dict[str, Any]:
        content = message.get("content")
        if isinstance(content, JoinedParts):
            keeps_parts = as_parts or message["role"] in _roles_with_parts(self)
            return {**message, "content": _parts(content.texts) if keeps_parts else str(content)}
        return {**message, "content": _parts([content or ""])} if as_parts else dict(message)

    def _render(self, messages: Messages, as_parts: bool, variables: Mapping[str, Any]) -> str:
        options = {**self.special_tokens, "add_generation_prompt": True, **variables}
        chat = [self._shaped(message, as_parts) for message in messages]
        try:
            prompt, problem = _workers.run(RENDER_SECONDS, self.source, chat, options)
        except RecursionError:
            prompt, problem = None, "they are nested too deeply"
        except WorkerLost:
            prompt, problem = None, f"it ran for more than {RENDER_SECONDS:g} seconds, or crashed"
        if prompt is None:
            raise TemplateFailure(problem)
        return str(prompt)


@functools.lru_cache(REMEMBERED_TEMPLATES)
def _needs_parts(template: ChatTemplate) -> bool:
    """Whether it reads content only as a list of parts, as a multimodal model's may."""

    def shows(as_parts: bool, variables: Mapping[str, Any]) -> bool:
        try:
            return _MARK in template._render([_QUESTION], as_parts, variables)
        except TemplateFailure:
            return False

    for variables in ({}, {"tools": SAMPLE_TOOLS}):  # a template for tools may fail without any
        for as_parts in (False, True):
            if shows(as_parts, variables):
                return as_parts
    return False


@functools.lru_cache(REMEMBERED_TEMPLATES)
def _roles_with_parts(template: ChatTemplate) -> frozenset[str]:
    """The roles whose parts it joins in its own way. For others it would print the list."""

    def reads_parts(role: str) -> bool:
        message: dict[str, Any] = {"role": role, "content": _parts(["6142", "8359"])}
        before, after = [_QUESTION] * (role == "assistant"), [_QUESTION] * (role != "user")
        try:
            prompt = template._render([*before, message, *after], False, {})
        except TemplateFailure:
            return False
        return "6142" in prompt and "8359" in prompt and not re.search("8359['\"]", prompt)

    return frozenset(filter(reads_parts, ("system", "user", "assistant")))


def _parts(texts: Sequence[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _run(
    render: Callable[..., Any], source: str, chat: Messages, options: Mapping[str, Any]
) -> tuple[str | None, str]:
    """In the worker: the prompt, or why there is none."""
    try:
        (prompt,), _ = render([chat], chat_template=source, **options)
    except MemoryError:
        return None, f"it took more than {_MEMORY_BYTES >> 20} MiB of memory"
    except Exception as error:  # a template is a program, and may raise anything
        return None, printable(str(error) or type(error).__name__)
    if len(prompt) > _LONGEST_OUTPUT:
        return None, f"it wrote more than {_LONGEST_OUTPUT:,} characters"
    return prompt, ""


if __name__ == "__main__":
    # With these, the import would take seconds and most of the memory.
    sys.modules.update(dict.fromkeys(("torch", "PIL")))  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    from transformers.utils.chat_template_utils import render_jinja_template

    serve_jobs(functools.partial(_run, render_jinja_template), _MEMORY_BYTES)
