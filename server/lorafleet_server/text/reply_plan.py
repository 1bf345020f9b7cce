"""Decides what a chat's reply may hold (reasoning, calls, text), and the grammar to enforce it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorafleet_server.text.parsing.reasoning import (
    THINK,
    ReasoningTags,
    Thinking,
    reasoning_tags_of,
    thinking_after,
)
from lorafleet_server.text.parsing.reply import ReplySpec
from lorafleet_server.text.request import Chat, GenerationRequest
from lorafleet_server.text.size_limits import check_constraint
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from lorafleet_server.text.tools.formats import HARMONY, HERMES, ToolFormat, format_of
from lorafleet_server.text.tools.grammar import reply_grammar
from lorafleet_server.text.tools.schema import Tool


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """What `tool_choice` and `parallel_tool_calls` allow."""

    tools: Sequence[Tool] = ()  # those that may be called; the prompt may show more
    required: bool = False
    parallel: bool = True


def plan_reply(
    request: GenerationRequest, chat: Chat, use: ToolUse, tokenizer: Tokenizer
) -> tuple[GenerationRequest, ReplySpec]:
    """Adds any grammar to the request, and says how to parse its reply.

    `chat` is the request's one prompt, after `Tokenizer.with_rendering`.
    """
    if tokenizer.parsers.tool_call_parser == "none" and not use.required:
        use = ToolUse()  # a forced call needs no parser, since its grammar says where it is
    parses_reasoning = tokenizer.parsers.reasoning_parser != "none"
    form = _tool_format(chat, tokenizer)
    spec = ReplySpec(
        thinking=_thinking(chat, tokenizer) if parses_reasoning else "no",
        reasoning_tags=_reasoning_tags(chat, tokenizer) or THINK,
        tool_format=form,
        tools={tool.name: tool for tool in use.tools},
        must_call=use.required,
        continues=chat.continue_final_message,
    )
    added, hidden = tokenizer.vocabulary.added_tokens, tokenizer.vocabulary.hidden
    tokens = {mark: added[mark] for mark in spec.marks if added.get(mark) in hidden}
    constraint = request.constraint
    check_constraint(constraint)
    # With nothing to enforce, the model writes freely, exactly as it would under PEFT.
    is_limited = use.required or not use.parallel or len(use.tools) < len(chat.tools)
    binds_calls = use.tools and (is_limited or constraint or any(t.strict for t in use.tools))
    if binds_calls or (constraint and (spec.thinking != "no" or form is HARMONY)):
        constraint = reply_grammar(spec, use.parallel, constraint, tokens)
        spec = replace(spec, has_grammar=True)
    ends = frozenset(added[stop] for stop in form.stops if stop in added)
    shown = frozenset(tokens.values())
    return replace(request, constraint=constraint, shown_tokens=shown, end_tokens=ends), spec


def follows_effort(effort: str, chat: Chat, tokenizer: Tokenizer) -> bool:
    """Whether a rendered chat has reasoning on or off, as `reasoning_effort` asks."""
    if _tool_format(chat, tokenizer) is HARMONY:
        return effort != "none"
    if "reasoning_effort" in tokenizer.source_for(chat):
        return True
    tags = _reasoning_tags(chat, tokenizer) or THINK
    is_on = _thinking(chat, tokenizer) != "no" and tags.switch in (chat.rendered or "")
    return is_on != (effort == "none")


def _thinking(chat: Chat, tokenizer: Tokenizer) -> Thinking:
    """Whether the reply to a rendered chat begins with reasoning."""
    if _tool_format(chat, tokenizer) is HARMONY:
        return "maybe"
    if not (tags := _reasoning_tags(chat, tokenizer)):
        return "no"
    if chat.continue_final_message:
        written = chat.messages[-1]["content"]
        is_open = written.lstrip().startswith(tags.open) and tags.close not in written
        return "begun" if is_open else "no"
    return "maybe" if chat.rendered is None else thinking_after(chat.rendered, tags)


def _tool_format(chat: Chat, tokenizer: Tokenizer) -> ToolFormat:
    return format_of(tokenizer.source_for(chat), tokenizer.parsers.forced_format) or HERMES


def _reasoning_tags(chat: Chat, tokenizer: Tokenizer) -> ReasoningTags | None:
    return reasoning_tags_of(tokenizer.source_for(chat), tokenizer.parsers.reasoning_parser)
