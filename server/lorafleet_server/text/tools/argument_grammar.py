"""Writes the grammar of a call's arguments in each notation: JSON, tags, or Gemma's.

llguidance enforces JSON schemas only on JSON. So objects, arrays and plain strings are spelt out
here in the model's own notation. Any other value is left to it as JSON, which the readers take.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lorafleet_server.text.structured.complexity import MOST_OPTIONAL
from lorafleet_server.text.tools.arguments import NOT_IN_GEMMA_WORD, NOT_IN_TAGGED_KEY
from lorafleet_server.text.tools.formats import GEMMA_QUOTE, ParameterTags, ToolFormat
from lorafleet_server.text.tools.lark import Rules, json_expression
from lorafleet_server.text.tools.schema import (
    BOOLEAN,
    NULL,
    STRING,
    Schema,
    Tool,
    alternatives,
    constant,
    is_bare_text,
    standalone,
)

_OBJECT = {"type": "object"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_ANY_VALUE: list[Schema] = [
    {"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")
]


class _Members(NamedTuple):
    """What an object may hold."""

    known: dict[str, Any]  # each key's schema
    required: set[str]
    others: Any  # the schema of any other key's value


def arguments_rule(rules: Rules, form: ToolFormat, tool: Tool, is_enforced: bool) -> str:
    """A rule for a tool's arguments, which follow its schema if `is_enforced`."""
    schema = _closed(tool) if is_enforced else _OBJECT
    if form.has_json:
        return rules.rule(json_expression(schema, lenient=is_enforced and not tool.strict))
    # A schema may be only a reference to an object's, as pydantic's is for a recursive model.
    given = alternatives(tool.parameters or {}, tool.parameters) if "$ref" in schema else []
    if len(given) == 1 and given[0].get("type") == "object" and "$ref" not in given[0]:
        schema = given[0]
    if form.tags:
        return _Tagged(rules, tool, form.tags).parameters(schema)
    return _Gemma(rules, tool).value(schema)


def gap(tags: ParameterTags) -> str:
    """What lies between tags. GLM-4.5 puts a line end there, and later GLMs do not."""
    return r'"\n"' if tags.padding else r'"\n"?'


class _Notation:
    def __init__(self, rules: Rules, tool: Tool) -> None:
        self.rules, self.tool = rules, tool

    def as_json(self, options: Sequence[Schema]) -> str:
        schema = options[0] if len(options) == 1 else {"anyOf": list(options)}
        whole = standalone(schema, self.tool.parameters)
        return self.rules.rule(json_expression(whole, lenient=not self.tool.strict))

    def other_key(self, members: _Members, pattern: str) -> str:
        known = " | ".join(json.dumps(key) for key in members.known if key)
        return self.rules.terminal(f"/{pattern}/" + (f" & ~({known})" if known else ""))


class _Tagged(_Notation):
    """Parameters between tags, in the schema's order."""

    def __init__(self, rules: Rules, tool: Tool, tags: ParameterTags) -> None:
        super().__init__(rules, tool)
        self._tags = tags
        self._gap = gap(tags)

    def parameters(self, schema: Schema) -> str:
        objects = alternatives(schema, self.tool.parameters)
        if not (members := len(objects) == 1 and _members(objects[0])):
            if self.tool.strict:
                raise ValueError(
                    f"in this model's format, the parameters of the strict tool {self.tool.name!r} "
                    "must be one object, with no rules but properties, required and "
                    "additionalProperties."
                )
            members = _members({k: schema[k] for k in schema.keys() & _OF_OBJECTS})
            members = members or _Members({}, set(), True)
        each = []
        for key, value in members.known.items():
            if not key or set(key) & set(NOT_IN_TAGGED_KEY):
                raise ValueError(f"this model's format cannot name the parameter {key[:100]!r}.")
            if one := self._parameter(json.dumps(key), value):
                each.append(one if key in members.required else f"{one}?")
            elif key in members.required:
                raise ValueError(f"no value fits the parameter {key[:100]!r}.")
        if members.others is not False:
            key = self.other_key(members, f"[^{_escaped(NOT_IN_TAGGED_KEY)}]+")
            if one := self._parameter(key, members.others):
                each.append(f"{one}*")
        return " ".join(each)

    def _parameter(self, key: str, schema: Any) -> str | None:
        if not (options := alternatives(schema, self.tool.parameters)):
            return None
        tags, literal = self._tags, self.rules.literal
        before = [literal(tags.key_open), key, literal(tags.key_close)]
        before += [self._gap if tags.value_open else "", literal(tags.value_open + tags.padding)]
        return self.rules.rule(" ".join([*before, self._value(options), self._gap]))

    def _value(self, options: list[Schema]) -> str:
        """A value, with its closing tag."""
        if not is_bare_text(options):
            values = [self.as_json(options)] + ['"True" | "False"'] * (BOOLEAN in options)
        elif {} in options or STRING in options:
            return self.rules.until(self._tags.value_close)
        else:
            values = [json.dumps(constant(one)) if one != NULL else '"null"' for one in options]
        values += ['"None"'] * (NULL in options)
        closing = self.rules.literal(self._tags.padding + self._tags.value_close)
        return f"({' | '.join(values)}) {closing}"


class _Gemma(_Notation):
    """Values in Gemma's notation, with keys in the alphabetical order of its templates."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        super().__init__(rules, tool)
        self._quote = rules.literal(GEMMA_QUOTE)
        self._names: dict[str, str] = {}  # by schema, so that one may hold itself

    def value(self, schema: Any) -> str:
        if name := self._names.get(key := json.dumps(schema)):
            return name
        name = self._names[key] = self.rules.new_name()
        options = alternatives(schema, self.tool.parameters)
        options = _ANY_VALUE if {} in options else options
        spelt = [self._spelt(option) for option in options]
        rest = [option for option, rule in zip(options, spelt, strict=True) if not rule]
        bodies = [*filter(None, spelt), *([self.as_json(rest)] if rest or not options else [])]
        return self.rules.define(name, " | ".join(bodies))

    def _spelt(self, option: Schema) -> str | None:
        if option == STRING:
            return f"{self._quote} {self.rules.until(GEMMA_QUOTE)}"
        if isinstance(text := constant(option), str) and GEMMA_QUOTE not in text:
            return f"{self._quote} {json.dumps(text)} {self._quote}"
        if option.get("type") == "object" and (members := _members(option)):
            return self._object(members)
        return self._array(option) if option.get("type") == "array" else None

    def _array(self, option: Schema) -> str | None:
        least, most = option.get("minItems", 0), option.get("maxItems")
        items = option.get("items", {})
        is_plain = option.keys() <= {"type", "items", "minItems", "maxItems"}
        has_counts = type(least) is int and (most is None or (type(most) is int and most >= least))
        if not (is_plain and has_counts and isinstance(items, dict) and least >= 0 and most != 0):
            return None
        item, times = self.value(items), f"{max(least - 1, 0)},{most - 1 if most else ''}"
        more = "" if most == 1 else f'("," {item}){{{times}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, members: _Members) -> str:
        each = [
            (f'{self._key(key)} ":" {self.value(members.known[key])}', key in members.required)
            for key in sorted(members.known, key=str.lower)
            if members.known[key] is not False or key in members.required
        ]
        if members.others is not False:
            edge = f"[^\\s{_escaped(NOT_IN_GEMMA_WORD)}]"  # the reader trims a bare key
            key = self.other_key(members, f"{edge}([^{_escaped(NOT_IN_GEMMA_WORD)}]*{edge})?")
            other = self.rules.rule(f'{key} ":" {self.value(members.others)}')
            each.append((f'{other} ("," {other})*', False))
        body, may_be_empty = "", True  # `body` has one member at least
        for member, is_required in each:
            after = f'{body} ("," {member}){"" if is_required else "?"}'
            if may_be_empty:
                body = self.rules.rule(f"{after} | {member}" if body else member)
            else:
                body = after
            may_be_empty = may_be_empty and not is_required
        return f'"{{" {body}{"?" if body and may_be_empty else ""} "}}"'

    def _key(self, key: str) -> str:
        is_bare = key and key == key.strip() and not set(key) & set(NOT_IN_GEMMA_WORD)
        return json.dumps(key if is_bare else json.dumps(key, ensure_ascii=False))


def _closed(tool: Tool) -> Schema:
    """A tool's schema, without parameters that it does not declare: no function takes those."""
    schema = {"properties": {}, **(tool.parameters or {}), "type": "object"}
    is_declared = tool.parameters is None or "properties" in tool.parameters
    if is_declared and not _COMBINING & schema.keys() and _requires_only_declared(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _requires_only_declared(schema: Schema) -> bool:
    required, known = schema.get("required", []), schema["properties"]
    if not (isinstance(required, list) and isinstance(known, dict)):
        return False
    return all(isinstance(name, str) and name in known for name in required)


def _members(schema: Schema) -> _Members | None:
    """None if the object has other rules, or is malformed."""
    known, required = schema.get("properties", {}), schema.get("required", [])
    if schema.keys() - _OF_OBJECTS or not (isinstance(known, dict) and isinstance(required, list)):
        return None
    if not all(isinstance(name, str) for name in required):
        return None
    if (optional := len(known) - len(required)) > MOST_OPTIONAL:
        raise ValueError(
            f"an object has {optional:,} optional properties, and may have {MOST_OPTIONAL:,}."
        )
    others = schema.get("additionalProperties", True)
    return _Members(known | {k: others for k in required if k not in known}, set(required), others)


def _escaped(characters: str) -> str:
    return re.sub(r"\W", lambda found: f"\\x{ord(found[0]):02x}", characters)
