"""Writes one Lark grammar for a whole reply: its reasoning, then its calls or constrained text."""

import json
from collections.abc import Mapping

from llguidance import LLMatcher, regex_to_lark

from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.text.parsing.reply import ReplySpec
from lorafleet_server.text.request import Constraint
from lorafleet_server.text.structured.validation import as_lark, check
from lorafleet_server.text.tools.argument_grammar import arguments_rule, gap
from lorafleet_server.text.tools.formats import CHANNEL, CONSTRAIN, END, HARMONY, MESSAGE, START
from lorafleet_server.text.tools.lark import Rules, json_expression
from lorafleet_server.text.tools.schema import Tool


def reply_grammar(
    spec: ReplySpec, parallel: bool, constraint: Constraint | None, tokens: Mapping[str, int]
) -> Constraint:
    """The grammar of a reply. `tokens` has the ids of the spec's marks that are special tokens."""
    rules = Rules(spec.marks, tokens)
    at_fault = constraint.parameter if constraint and not spec.must_call else "tools"
    inlined = _inline(constraint) if constraint else None
    try:
        text = inlined and rules.rule(inlined)
        if spec.tool_format is HARMONY:
            start = _harmony(rules, spec, text)
        else:
            start = f"{_reasoning(rules, spec)} {rules.rule(_answer(rules, spec, parallel, text))}"
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(at_fault, f"{at_fault} cannot be enforced: {error}") from error
    return Constraint("lark", rules.grammar(start), at_fault)


def _reasoning(rules: Rules, spec: ReplySpec) -> str:
    if spec.thinking == "no":
        return ""
    tags = spec.reasoning_tags
    # As many line ends as a model puts there, and no more: a weak one would never stop.
    reasoning = rf'{rules.until(tags.close)} "\n"{{0,2}}'
    if spec.thinking == "begun":
        return reasoning
    # Lazy, so that free text cannot run on past the tag and take the reasoning as text.
    options = "" if tags.marks[0] in rules.tokens else "[lazy]"
    opening = rules.rule(rf'"\n"? {rules.literal(tags.open)}', options)  # GLM-4.5 begins a line
    return f"({opening} {reasoning})?"


def _answer(rules: Rules, spec: ReplySpec, parallel: bool, text: str | None) -> str:
    if not spec.tools:
        return str(text)
    form = spec.tool_format
    is_parallel = parallel and not form.one_per_turn
    first, rest = (_json_calls if form.has_json else _calls_in_notation)(rules, spec, is_parallel)
    if spec.must_call:
        return f"{first} {rest}"
    if text:
        return f"{first} {rest} | {text}"
    if form.parser == "llama3_json":
        return rf"({rules.literal(form.marks[0])})? {first} {rest} | /\s*[^{{\s](?s:.*)/?"
    return f"{rules.until(form.marks[0])} {rest} | ANY?"


def _json_calls(rules: Rules, spec: ReplySpec, parallel: bool) -> tuple[str, str]:
    """The first lexeme of a turn's calls, and all that follows it."""

    def literal(text: str) -> str:
        return " ".join(rules.json_lexemes(text))

    form = spec.tool_format
    # A quote that opens a name belongs to the name's lexeme.
    head, quote = form.head.removesuffix('"'), '"' * form.head.endswith('"')
    each = (
        f"{literal(quote + tool.name + form.middle)} {_arguments(rules, spec, tool)}"
        for tool in spec.tools.values()
    )
    call = f"{rules.rule(' | '.join(each))} {literal(form.tail)}"
    more = [f"({literal(form.separator + head)} {call})*"] if parallel else []
    first, *opening = rules.json_lexemes(form.opening + head)
    return first, " ".join([*opening, call, *more, literal(form.closing)])


def _calls_in_notation(rules: Rules, spec: ReplySpec, parallel: bool) -> tuple[str, str]:
    """As `_json_calls`, for arguments between tags or in Gemma's notation."""
    form = spec.tool_format
    between = gap(form.tags) if form.tags else ""
    middle = f"{rules.literal(form.middle.strip())} {between}"
    each = (
        f"{json.dumps(tool.name)} {middle} {_arguments(rules, spec, tool)}"
        for tool in spec.tools.values()
    )
    first, head = rules.literal(form.marks[0]), rules.literal(form.head.removeprefix(form.marks[0]))
    call = f"{head} {rules.rule(' | '.join(each))} {rules.literal(form.tail)}"
    if not parallel:
        return first, call
    # Nemotron ends the last call's line too, and must not be held to another call by that.
    return first, f"{call} ({between} {first} {call})*" + r' "\n"?' * bool(form.tags)


def _harmony(rules: Rules, spec: ReplySpec, text: str | None) -> str:
    """Any analysis, and then one call or the final message. A free reply may announce its call."""
    literal, answers = rules.literal, []
    if spec.continues and not spec.must_call:
        return text or "ANY?"
    next_header = literal(f"{START}assistant")
    kind = f'(" "? {literal(f"{CONSTRAIN}json")} | " json")? {literal(MESSAGE)}'
    commentary = literal(f"{CHANNEL}commentary")
    for tool in spec.tools.values():
        # The model names the recipient after the channel, and its template before.
        recipient = f'" to=functions." {json.dumps(tool.name)}'
        header = f"({commentary} {recipient} | {recipient} {commentary})"
        answers.append(f"{header} {kind} {_arguments(rules, spec, tool)}")
    if not spec.must_call:
        answers.append(f"{literal(f'{CHANNEL}final')} {kind} {text or 'ANY?'}")
    channels = ["analysis"] if spec.must_call or text else ["analysis", "commentary"]
    before = [f"{literal(END)} {next_header}"] if spec.continues else []
    before += [
        f"({literal(CHANNEL + channel + MESSAGE)} {rules.until(END)} {next_header})?"
        for channel in channels
    ]
    return " ".join([*before, rules.rule(" | ".join(answers))])


def _arguments(rules: Rules, spec: ReplySpec, tool: Tool) -> str:
    return arguments_rule(rules, spec.tool_format, tool, tool.strict or spec.must_call)


def _inline(constraint: Constraint) -> str:
    """A constraint as a Lark expression.

    A pattern or grammar is validated alone, since a random walk of the whole reply may not reach
    it.
    """
    value, name = constraint.value, constraint.parameter
    try:
        if constraint.kind == "regex":
            check(LLMatcher.grammar_from_regex(value))
            return f"/{regex_to_lark(value)}/"
        if constraint.kind == "lark":
            check(LLMatcher.grammar_from_lark(lark := as_lark(value)))
            return f"%lark {{\n{lark}\n}}"
        if constraint.kind == "json_schema":
            return json_expression(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(name, f"{name} cannot be enforced: {error}") from error
    if not value:
        raise InvalidRequest(name, f"{name} has nothing to choose from.")
    return " | ".join(json.dumps(text, ensure_ascii=False) for text in value)
