"""Gives a template a chat's tools, calls and results. What it would drop is put into words."""

import functools
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorafleet_adapters.chat import ChatTemplate, Messages, TemplateFailure
from lorafleet_server.text.job import Chat
from lorafleet_server.text.parsers import ToolParser
from lorafleet_server.text.tool_formats import HERMES, ToolFormat, format_of

Message = Mapping[str, Any]

_DESCRIPTION = """\
These tools are at your disposal. Each line gives a tool's name, purpose and parameters.

{tools}

To use a tool, write a call in exactly this form, with your own name and values:

{example}

You will then be given its result. If no tool is needed, answer in words."""
# Without this, a small model repeats its call.
_GO_ON = "\nIf that is enough, answer my question in plain words."


@dataclass(frozen=True)
class _Shows:
    tools: bool = False
    calls: bool = False  # and their results
    system: bool = True


def with_tools(chat: Chat, template: ChatTemplate | None, forced: ToolParser | None) -> Chat:
    has_calls = any(m["role"] == "tool" or m.get("tool_calls") for m in chat.messages)
    if not (chat.tools or has_calls):
        return chat
    shows, form = _Shows(), format_of(template.source if template else "", forced)
    if template:
        shows = _tried(template.source, tuple(template.special_tokens.items()))
    if form is None:  # the template would teach the model a format that is not read here
        shows, form = _Shows(system=shows.system), HERMES
    messages = list((_as_fields if shows.calls else _as_words)(chat.messages, form))
    if shows.tools or not chat.tools:
        return replace(chat, messages=messages)
    description = _DESCRIPTION.format(
        tools="\n".join(_json(tool.get("function", tool)) for tool in chat.tools),
        example=form.written([("tool_name", '{"parameter": "value"}')]),
    )
    return replace(chat, messages=_led_by(description, messages, shows.system), tools=())


@functools.lru_cache(256)
def _tried(source: str, special_tokens: tuple[tuple[str, str], ...]) -> _Shows:
    template = ChatTemplate(source, dict(special_tokens))
    parameters = {"type": "object", "properties": {}}
    offered = {"name": "offered_tool", "description": "A tool.", "parameters": parameters}
    tools = [{"type": "function", "function": offered}]
    question, identity = {"role": "user", "content": "Hello"}, "a12345678"
    called = {"name": "called_tool", "arguments": {}}
    call = {"id": identity, "type": "function", "function": called}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "its_result", "tool_call_id": identity}

    def shows(messages: Messages, *texts: str) -> bool:
        try:
            prompt = template.render(messages, {"tools": tools})
        except TemplateFailure:
            return False
        return all(text in prompt for text in texts)

    system = [{"role": "system", "content": "an_instruction"}]
    has_system = shows([*system, question], "an_instruction")
    start = [*system, question] if has_system else [question]
    return _Shows(
        # Some show tools only after a system message, and some only in place of one.
        tools=shows([question], "offered_tool") and shows(start, "offered_tool"),
        calls=shows([*start, turn, result], "called_tool", "its_result"),
        system=has_system,
    )


def _as_fields(messages: Messages, form: ToolFormat) -> Iterator[Message]:
    # Calls that get a turn of their own, each before its result. Clients may repeat an id.
    waiting: dict[str, deque[Message]] = defaultdict(deque)

    def unanswered() -> Iterator[Message]:
        yield from (_turn(call) for calls in waiting.values() for call in calls)
        waiting.clear()

    for message in messages:
        if message["role"] == "tool":
            identity = form.template_id(message["tool_call_id"])
            if waiting.get(identity):
                yield _turn(waiting[identity].popleft())
            yield {**message, "tool_call_id": identity}
            continue
        yield from unanswered()
        calls = [c | {"id": form.template_id(c["id"])} for c in message.get("tool_calls", ())]
        if form.one_per_turn and len(calls) > 1:
            for call in calls:
                waiting[call["id"]].append(call)
        else:
            yield {**message, "tool_calls": calls} if calls else message
    yield from unanswered()


def _turn(call: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _as_words(messages: Messages, form: ToolFormat) -> Iterator[Message]:
    """Results join one user's message, since many templates need the roles to alternate."""
    results: list[str] = []
    names: dict[str, str] = {}  # by call's id
    for message in messages:
        if message["role"] == "tool":
            # A model that was never taught tools would repeat any tags around a result.
            tool = names.get(message["tool_call_id"], "A tool")
            results.append(f"{tool} returned this: {message['content']}")
            continue
        if results and message["role"] == "user":
            message = {**message, "content": "\n".join([*results, message["content"]])}
        elif results:
            yield {"role": "user", "content": "\n".join([*results, _GO_ON])}
        results = []
        plain = {name: value for name, value in message.items() if name != "tool_calls"}
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if functions := [call["function"] for call in message.get("tool_calls", ())]:
            calls = form.written([(f["name"], _json(f["arguments"])) for f in functions])
            plain["content"] = "\n".join(filter(None, [message["content"], calls]))
        yield plain
    if results:
        yield {"role": "user", "content": "\n".join([*results, _GO_ON])}


def _led_by(description: str, messages: Sequence[Message], has_system: bool) -> list[Message]:
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [{**first, "content": f"{first['content']}\n\n{description}"}, *rest]
    if has_system:
        return [{"role": "system", "content": description}, *messages]
    return [{**first, "content": f"{description}\n\n{first['content']}"}, *rest]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
