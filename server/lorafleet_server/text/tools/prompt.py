"""Puts a chat's tools, calls and results into its prompt.

A template that reads them is given them. For one that does not, they are described in the messages.
"""

import functools
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorafleet_adapters.text.chat import (
    REMEMBERED_TEMPLATES,
    SAMPLE_TOOLS,
    ChatTemplate,
    Messages,
    TemplateFailure,
)
from lorafleet_server.text.request import Chat
from lorafleet_server.text.tools.formats import HARMONY, HERMES, ToolFormat

Message = Mapping[str, Any]
Render = Callable[[Chat], str]

_DESCRIPTION = """\
These tools are at your disposal. Each line gives a tool's name, purpose and parameters.

{tools}

To use a tool, write a call in exactly this form, with your own name and values:

{example}

You will then be given its result. If no tool is needed, answer in words."""
# Without this, a small model repeats its call.
_GO_ON = "\nIf that is enough, answer my question in plain words."


@dataclass(frozen=True)
class _Support:
    """What a template puts into the prompt, as sample chats show."""

    tools: bool = False
    tools_without_system: bool = False  # some show them only after a system message
    calls: bool = False  # and their results
    system: bool = True


def render_with_tools(
    chat: Chat, template: ChatTemplate, is_for_tools: bool, form: ToolFormat | None, render: Render
) -> str:
    """Renders a chat. A template that reads `tools` writes them in its own format."""
    if form is HARMONY:
        chat = _for_harmony(chat)
    if not _has_tools(chat):
        return render(chat)
    support = _support_of(template)
    form = form or HERMES
    if is_for_tools or re.search(r"\btools\b", template.source):
        try:
            prompt, given = _first_accepted(chat, form, render)
        except TemplateFailure:
            if is_for_tools or support.tools:  # otherwise it may refuse any tools at all
                raise
        else:
            if is_for_tools or not chat.tools or _shows_tools(prompt, given, support, render):
                return prompt
    return render(described(chat, form, support))


def described(chat: Chat, form: ToolFormat | None, support: _Support | None = None) -> Chat:
    """Rewrites a chat with its tools in plain messages, for a template that ignores them."""
    if not _has_tools(chat):
        return chat
    form, support = form or HERMES, support or _Support()
    messages = list((_as_fields if support.calls else _as_words)(chat.messages, form))
    if not chat.tools:
        return replace(chat, messages=messages)
    description = _DESCRIPTION.format(
        tools="\n".join(_json(tool.get("function", tool)) for tool in chat.tools),
        example=form.written([("tool_name", '{"parameter": "value"}')]),
    )
    return replace(chat, messages=_led_by(description, messages, support.system), tools=())


def _for_harmony(chat: Chat) -> Chat:
    """Rewrites what gpt-oss's template would drop or refuse.

    It reads reasoning as `thinking`, shows only a message's first call, takes no text beside a
    call's thinking, and needs each tool to have a description.
    """

    def with_thinking(message: Message) -> Message:
        texts = [message.get("reasoning")]
        if message.get("tool_calls"):  # it would put the text in the analysis channel anyway
            texts, message = [*texts, message["content"]], {**message, "content": ""}
        thinking = "\n".join(filter(None, texts))
        return {**message, "thinking": thinking} if thinking else message

    def with_description(tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if (function := tool.get("function")) and function.get("description") is None:
            return {**tool, "function": {**function, "description": ""}}
        return tool

    messages = list(_as_fields([*map(with_thinking, chat.messages)], HARMONY))
    return replace(chat, messages=messages, tools=[*map(with_description, chat.tools)])


def _has_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(
        m["role"] == "tool" or m.get("tool_calls") for m in chat.messages
    )


def _first_accepted(chat: Chat, form: ToolFormat, render: Render) -> tuple[str, Chat]:
    """Renders the first form of the calls that the template accepts.

    They are tried as they came, with ids in its format, with a message for each call, and as text.
    """
    failure, tried = None, []
    for rewritten in (
        chat.messages,
        _as_fields(chat.messages, replace(form, one_per_turn=False)),
        _as_fields(chat.messages, replace(form, one_per_turn=True)),
        _as_words(chat.messages, form),
    ):
        if (messages := list(rewritten)) not in tried:
            tried.append(messages)
            try:
                return render(given := replace(chat, messages=messages)), given
            except TemplateFailure as error:
                failure = failure or error
    assert failure
    raise failure


def _shows_tools(prompt: str, chat: Chat, support: _Support, render: Render) -> bool:
    """Whether the template has put this chat's tools into `prompt`."""
    has_system = chat.messages[0]["role"] in ("system", "developer")
    is_expected = support.tools if has_system else support.tools_without_system
    name = str(chat.tools[0].get("function", chat.tools[0]).get("name"))
    if is_expected and name in prompt:
        return True
    # It mentions `tools` and does not list them as usual. Only this very chat can then tell.
    try:
        return prompt != render(replace(chat, tools=()))
    except TemplateFailure:
        return True


@functools.lru_cache(REMEMBERED_TEMPLATES)
def _support_of(template: ChatTemplate) -> _Support:
    question, identity = {"role": "user", "content": "Hello"}, "a12345678"
    called = {"name": "called_tool", "arguments": {}}
    call = {"id": identity, "type": "function", "function": called}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "its_result", "tool_call_id": identity}

    def shows(messages: Messages, *texts: str, tools: object = None) -> bool:
        try:
            prompt = template.render(messages, {"tools": tools})
        except TemplateFailure:
            return False
        return all(text in prompt for text in texts)

    system = [{"role": "system", "content": "an_instruction"}]
    has_system = shows([*system, question], "an_instruction")
    start = [*system, question] if has_system else [question]
    return _Support(
        tools_without_system=shows([question], "offered_tool", tools=SAMPLE_TOOLS),
        tools=shows(start, "offered_tool", tools=SAMPLE_TOOLS),
        calls=shows([*start, turn, result], "called_tool", "its_result"),
        system=has_system,
    )


def _as_fields(messages: Messages, form: ToolFormat) -> Iterator[Message]:
    # Calls that get a turn of their own, each before its result. Clients may repeat an id.
    waiting: dict[str, deque[Message]] = defaultdict(deque)
    thinking: list[str] = []  # of the message that they came from, for the first such turn

    def turn(call: Message) -> Message:
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        return message | {"thinking": thinking.pop()} if thinking else message

    def unanswered() -> Iterator[Message]:
        yield from (turn(call) for calls in waiting.values() for call in calls)
        waiting.clear()

    for message in messages:
        if message["role"] == "tool":
            identity = form.template_id(message["tool_call_id"])
            if waiting.get(identity):
                yield turn(waiting[identity].popleft())
            yield {**message, "tool_call_id": identity}
            continue
        yield from unanswered()
        calls = [c | {"id": form.template_id(c["id"])} for c in message.get("tool_calls", ())]
        if form.one_per_turn and len(calls) > 1:
            thinking += [message["thinking"]] if "thinking" in message else []
            for call in calls:
                waiting[call["id"]].append(call)
        else:
            yield {**message, "tool_calls": calls} if calls else message
    yield from unanswered()


def _as_words(messages: Messages, form: ToolFormat) -> Iterator[Message]:
    """Writes calls and results as text. Results share one user message, so that roles alternate."""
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
