"""A tool, and what its JSON schema says about a parameter, for formats that do not write JSON.

A schema is a client's input, so nothing here assumes that it is well formed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

STRING, NULL, BOOLEAN = {"type": "string"}, {"type": "null"}, {"type": "boolean"}

_MOST_PARTS = 256  # that are followed for one value, since references may form a loop
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPES |= {list: "array", dict: "object", type(None): "null"}
# Clients also write Python's names, and Gemini's are in capitals.
_OTHER_NAMES = {kind.__name__: name for kind, name in _TYPES.items()}
# The keywords that restrict a value. All others only describe it.
_RESTRICTING = {
    *("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"),
    *("uniqueItems", "contains", "minContains", "maxContains"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("unevaluatedProperties", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}


@dataclass(frozen=True)
class Tool:
    """A function that a reply may call. A `strict` one's arguments must follow its schema."""

    name: str
    parameters: Schema | None = None
    strict: bool = False

    def schema_of(self, parameter: str) -> Any:
        """The schema of one parameter, or an empty one."""
        parts = _parts(self.parameters, self.parameters)
        for part in parts:
            if isinstance(known := part.get("properties"), dict) and parameter in known:
                return known[parameter]
        return next((p["additionalProperties"] for p in parts if "additionalProperties" in p), {})


def has_type(value: object, types: set[str]) -> bool:
    """Whether a JSON value is of one of these types."""
    is_whole = isinstance(value, float) and value.is_integer()
    kind = "integer" if is_whole else _TYPES[type(value)]
    return kind in types or (kind == "integer" and "number" in types)


def types_of(schema: Any, root: Any) -> set[str]:
    """The types that a schema names or implies, in any of its branches."""
    found: set[str] = set()
    for part in _parts(schema, root):
        named = (kind.lower() for kind in _listed(part.get("type")) if isinstance(kind, str))
        found.update(_OTHER_NAMES.get(kind, kind) for kind in named)
        if "type" not in part:
            values = [part["const"]] if "const" in part else _listed(part.get("enum"))
            found.update(_TYPES[type(value)] for value in values)
            if part.keys() & {"pattern", "minLength", "maxLength"}:
                found.add("string")
        if part.get("nullable") is True:
            found.add("null")
    return found


def alternatives(schema: Any, root: Any) -> list[Schema]:
    """Schemas whose union is this one, each with only the keywords that restrict a value.

    References, `anyOf`, and lists of types and of values are taken apart. All else is left whole.
    """
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_PARTS):
        if not pending:
            return found
        if (part := pending.pop()) is False:
            continue
        if not isinstance(part := {} if part is True else part, dict):
            break
        rules = {name: value for name, value in part.items() if name in _RESTRICTING}
        names, types = rules.keys(), rules.get("type")
        target = referred(rules.get("$ref"), root)
        repeats_type = isinstance(target, dict) and target.get("type") == types
        if target is not None and names <= ({"$ref", "type"} if repeats_type else {"$ref"}):
            pending.append(target)
        elif names == {"anyOf"} or (names == {"allOf"} and len(_listed(rules["allOf"])) == 1):
            pending += reversed(_listed(*rules.values()))
        elif names - {"type"} in ({"enum"}, {"const"}):
            allowed = {kind for kind in _listed(types) if isinstance(kind, str)}
            values = [rules["const"]] if "const" in rules else _listed(rules["enum"])
            values = [value for value in values if not allowed or has_type(value, allowed)]
            found += [NULL if value is None else {"const": value} for value in values]
        elif isinstance(types, list):
            pending += [rules | {"type": kind} for kind in reversed(types)]
        else:
            found.append(rules)
    return [{"allOf": [schema]}]


def is_bare_text(options: list[Schema]) -> bool:
    """Whether a grammar lets a value between tags be written as it is, with no quotes.

    A string with a pattern, a format or a length is written as JSON, for which llguidance can
    enforce those. So is one that could be taken for a value of another type.
    """
    return {} in options or all(
        option in (STRING, NULL) or isinstance(constant(option), str) for option in options
    )


def constant(option: Schema) -> Any:
    """The one value that an item of `alternatives` allows, or None."""
    return option["const"] if option.keys() == {"const"} else None


def referred(reference: Any, root: Any) -> Any:
    """The part of `root` that a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list) and step.isdecimal() and len(step) < 10:
            root = root[int(step)] if int(step) < len(root) else None
        else:
            name = step.replace("~1", "/").replace("~0", "~")
            root = root.get(name) if isinstance(root, dict) else None
    return root


def standalone(schema: Schema, root: Any) -> Schema:
    """A part of `root`, with copies of all that it refers to."""
    names: dict[str, str] = {}
    definitions: dict[str, Any] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return [copied(item) for item in value]
        if not isinstance(value, dict):
            return value
        copy = {name: copied(item) for name, item in value.items() if name != "$defs"}
        if (target := referred(reference := value.get("$ref", ""), root)) is not None:
            if reference not in names:
                name = names[reference] = f"part{len(names)}"
                definitions[name] = copied(target)
            copy["$ref"] = f"#/$defs/{names[reference]}"
        return copy

    whole: Schema = copied(schema)
    return {**whole, "$defs": definitions} if definitions else whole


def _parts(schema: Any, root: Any) -> list[Schema]:
    """A schema and its branches, with references followed."""
    parts: list[Schema] = [schema] if isinstance(schema, dict) else []
    for part in parts:  # which grows
        branches = [referred(part.get("$ref"), root)]
        for name in ("anyOf", "oneOf", "allOf"):
            branches += _listed(part.get(name))[:_MOST_PARTS]
        parts += [one for one in branches if isinstance(one, dict)][: _MOST_PARTS - len(parts)]
    return parts


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
