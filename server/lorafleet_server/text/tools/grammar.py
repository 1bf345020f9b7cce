"""Writes one Lark grammar for a whole reply: its reasoning, then its calls or constrained text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.text.parsing.reasoning import CLOSE, OPEN
from lorafleet_server.text.parsing.reply import ReplySpec
from lorafleet_server.text.request import Constraint
from lorafleet_server.text.structured.validation import as_lark, check

_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


@dataclass(frozen=True)
class Tool:
    """A function that a reply may call. A `strict` one's arguments must follow its schema."""

    name: str
    parameters: Mapping[str, Any] | None
    strict: bool


def reply_grammar(
    spec: ReplySpec,
    tools: Sequence[Tool],
    parallel: bool,
    constraint: Constraint | None,
    tokens: Mapping[str, int],
) -> str:
    """The grammar of a reply. `tokens` has the ids of the spec's marks that are special tokens."""
    writer = _Writer(spec, tokens)
    text = constraint and _inline(constraint)
    if not tools:
        answer = text
    else:
        first, rest = writer.calls(tools, parallel)
        if spec.must_call:
            answer = f"{first} {rest}"
        elif text:
            answer = f"{first} {rest} | {writer.rule(text)}"
        elif spec.tool_format.parser == "llama3_json":
            mark = writer.literal(spec.tool_format.marks[0])
            answer = rf"({mark})? {first} {rest} | /\s*[^{{\s](?s:.*)/?"
        else:
            answer = f"{writer.until(spec.tool_format.marks[0])} {rest} | ANY?"
    start = writer.rule(str(answer))
    if spec.thinking != "no":
        # As many line ends as a model puts there, and no more: a weak one would never stop.
        reasoning = rf'{writer.until(CLOSE)} "\n"{{0,2}}'
        if spec.thinking == "maybe":
            # Lazy, so that free text cannot run on past the tag and take the reasoning as text.
            opening = writer.rule(writer.literal(OPEN), "" if OPEN in tokens else "[lazy]")
            reasoning = f"({opening} {reasoning})?"
        start = f"{reasoning} {start}"
    return "\n".join([f"start: {start}", "ANY: /(?s:.*)/", *writer.rules])


class _Writer:
    def __init__(self, spec: ReplySpec, tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._spec = spec
        self._tokens = tokens

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        return " ".join(self._lexemes(text))

    def until(self, mark: str) -> str:
        """Any text, and the mark: as its token, or spelt out, which reads the same."""
        spelt = self.rule(f"ANY {json.dumps(mark)}", "[lazy]")
        return f"({spelt} | ANY? <[{self._tokens[mark]}]>)" if mark in self._tokens else spelt

    def calls(self, tools: Sequence[Tool], parallel: bool) -> tuple[str, str]:
        """The first lexeme of a turn's calls, and all that follows it."""
        form = self._spec.tool_format
        # A quote that opens a name belongs to the name's lexeme.
        head, quote = form.head.removesuffix('"'), '"' * form.head.endswith('"')
        each = (
            f"{self.literal(quote + tool.name + form.middle)} {self._arguments(tool)}"
            for tool in tools
        )
        call = f"{self.rule(' | '.join(each))} {self.literal(form.tail)}"
        more = f"({self.literal(form.separator + head)} {call})*"
        first, *opening = self._lexemes(form.opening + head)
        calls = [call, more] if parallel and not form.one_per_turn else [call]
        return first, " ".join([*opening, *calls, self.literal(form.closing)])

    def _arguments(self, tool: Tool) -> str:
        if not (tool.strict or self._spec.must_call):
            return self.rule(_json({"type": "object"}))
        schema = {"properties": {}, **(tool.parameters or {}), "type": "object"}
        declared = tool.parameters is None or "properties" in tool.parameters
        if declared and not _COMBINING & schema.keys() and _requires_only_declared(schema):
            schema.setdefault("additionalProperties", False)  # no function takes made-up names
        return self.rule(_json(schema, lenient=not tool.strict))

    def _lexemes(self, text: str) -> list[str]:
        """Splits a literal as JSON is split, since the lexer cannot back out of a JSON answer."""
        marks = "|".join(map(re.escape, self._spec.marks))
        pieces = re.findall(f'{marks}|"[^"]*"|[:,] |.', text, re.DOTALL)
        # Only some of Mistral's models put a space after their mark.
        special = {mark: f"<[{token}]>" for mark, token in self._tokens.items()} | {" ": '" "?'}
        return [special.get(piece) or json.dumps(piece) for piece in pieces]


def _requires_only_declared(schema: Mapping[str, Any]) -> bool:
    required, known = schema.get("required", []), schema["properties"]
    if not (isinstance(required, list) and isinstance(known, dict)):
        return False
    return all(isinstance(name, str) and name in known for name in required)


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
            return _json(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(name, f"{name} cannot be enforced: {error}") from error
    if not value:
        raise InvalidRequest(name, f"{name} has nothing to choose from.")
    return " | ".join(json.dumps(text, ensure_ascii=False) for text in value)


def _json(schema: Mapping[str, Any], lenient: bool = False) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING | {'lenient': lenient}})}"
