"""Decides what a chat's reply may hold (reasoning, calls, text), and the grammar to enforce it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorafleet_server.text.parsing.reasoning import CLOSE, OPEN, Thinking, thinking_after
from lorafleet_server.text.parsing.reply import ReplySpec
from lorafleet_server.text.request import Chat, Constraint, GenerationRequest
from lorafleet_server.text.size_limits import check_constraint
from lorafleet_server.text.tokenization.tokenizer import Tokenizer
from lorafleet_server.text.tools.formats import HERMES, format_of
from lorafleet_server.text.tools.grammar import Tool, reply_grammar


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
    template = tokenizer.source_for(chat)
    if tokenizer.parsers.tool_call_parser == "none" and not use.required:
        use = ToolUse()  # a forced call needs no parser, since its grammar says where it is
    parses_reasoning = tokenizer.parsers.reasoning_parser != "none"
    spec = ReplySpec(
        thinking=thinking(chat, tokenizer) if parses_reasoning else "no",
        tool_format=format_of(template, tokenizer.parsers.tool_call_parser) or HERMES,
        tool_names=frozenset(tool.name for tool in use.tools),
        must_call=use.required,
    )
    added, hidden = tokenizer.vocabulary.added_tokens, tokenizer.vocabulary.hidden
    tokens = {mark: added[mark] for mark in spec.marks if added.get(mark) in hidden}
    constraint = request.constraint
    check_constraint(constraint)
    # With nothing to enforce, the model writes freely, exactly as it would under PEFT.
    is_limited = use.required or not use.parallel or len(use.tools) < len(chat.tools)
    binds_calls = use.tools and (is_limited or constraint or any(t.strict for t in use.tools))
    if binds_calls or (constraint and spec.thinking != "no"):
        grammar = reply_grammar(spec, use.tools, use.parallel, constraint, tokens)
        at_fault = constraint.parameter if constraint and not use.required else "tools"
        constraint, spec = Constraint("lark", grammar, at_fault), replace(spec, has_grammar=True)
    return replace(request, constraint=constraint, shown_tokens=frozenset(tokens.values())), spec


def thinking(chat: Chat, tokenizer: Tokenizer) -> Thinking:
    """Whether the reply to a rendered chat begins with reasoning."""
    template = tokenizer.source_for(chat)
    has_parser = tokenizer.parsers.reasoning_parser not in (None, "none")
    if not (has_parser or OPEN in template or CLOSE in template):
        return "no"
    if chat.continue_final_message:
        written = chat.messages[-1]["content"]
        return "begun" if written.lstrip().startswith(OPEN) and CLOSE not in written else "no"
    return "maybe" if chat.rendered is None else thinking_after(chat.rendered)
