"""Reads arguments that a model writes between tags or in Gemma's notation, and gives them as JSON.

Each reader hands on its JSON piece by piece, so that a forced call can be streamed.
"""

import json
from collections.abc import Callable
from typing import Any, NoReturn

from lorafleet_server.text.parsing.cursor import Cursor, Waiting
from lorafleet_server.text.tools.formats import GEMMA_QUOTE, ParameterTags
from lorafleet_server.text.tools.schema import Tool, alternatives, has_type, is_bare_text, types_of

Write = Callable[[str], None]

NOT_IN_TAGGED_KEY = "<>\n"
NOT_IN_GEMMA_WORD = ':,{}[]<"\n'
# Qwen3.5's and Gemma's templates print these as Python does.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_tagged(
    cursor: Cursor, tags: ParameterTags, tool: Tool, is_enforced: bool, write: Write
) -> Waiting[bool]:
    """Moves up to the tag that ends a call, and says whether its parameters were well formed."""
    write("{")
    comma = ""
    while True:
        yield from cursor.skip_any()
        if not (yield from cursor.skip(tags.key_open)):
            break
        key = yield from cursor.until_any(NOT_IN_TAGGED_KEY)
        if not (yield from cursor.skip(tags.key_close)):
            return False
        if tags.value_open:
            yield from cursor.skip_any()
        if not (yield from cursor.skip(tags.value_open)):
            return False
        write(f"{comma}{_json(key)}: ")
        comma = ", "
        if not (yield from _tagged_value(cursor, tags, tool, key, is_enforced, write)):
            return False
    if is_whole := (yield from cursor.sees(*tags.ends)):
        write("}")
    return is_whole


def read_gemma(cursor: Cursor, write: Write) -> Waiting[bool]:
    """Moves past an object with bare keys and Gemma's quotes, and says whether it was closed.

    JSON's own strings are taken too. What is written may be malformed, if the model's text was.
    """
    if (yield from cursor.peek()) != "{":
        return False
    depth = 0
    while character := (yield from cursor.peek()):
        if character in "{}[]:,":
            cursor.at += 1
            write(character + " " * (character in ":,"))
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return True
        elif character == '"':
            yield from _json_string(cursor, write)
        elif (yield from cursor.skip(GEMMA_QUOTE)):
            if not (yield from _string(cursor, lambda: cursor.skip(GEMMA_QUOTE), write)):
                return False
        elif character == "<":
            return False
        elif character.isspace():
            cursor.at += 1
        else:
            write(_gemma_words((yield from cursor.until_any(NOT_IN_GEMMA_WORD.replace(":", "")))))
    return False


def with_types(arguments: dict[str, Any], tool: Tool) -> dict[str, Any]:
    """Converts each string that the model gave for a parameter which takes none."""
    converted = dict(arguments)
    for key, value in arguments.items():
        types = types_of(tool.schema_of(key), tool.parameters)
        if isinstance(value, str) and types and "string" not in types:
            converted[key] = json.loads(_typed(value, types, is_json=False))
    return converted


def _gemma_words(text: str) -> str:
    """A bare value, a bare key with its colon, or both, as JSON.

    The templates leave a key such as `xml:lang` bare too. That is unambiguous only before a
    string, an array or an object.
    """
    text = text.rstrip()
    key, colon, value = text.rpartition(":") if text.endswith(":") else text.partition(":")
    if not colon:
        return PYTHON_WORDS.get(text, text)
    return f"{_json(key.rstrip())}: {PYTHON_WORDS.get(value.lstrip(), value.lstrip())}"


def _tagged_value(
    cursor: Cursor, tags: ParameterTags, tool: Tool, key: str, is_enforced: bool, write: Write
) -> Waiting[bool]:
    def closes() -> Waiting[bool]:
        """Nothing is escaped, so a closing tag counts only if more of the call follows it."""
        start = cursor.at
        yield from cursor.skip(tags.padding)
        if (yield from cursor.skip(tags.value_close)):
            yield from cursor.skip_any()
            if not (yield from cursor.peek()):
                return True
            if (yield from cursor.sees(tags.key_open, *tags.ends)):
                return True
        cursor.at = start
        return False

    yield from cursor.skip(tags.padding)
    schema = tool.schema_of(key)
    types = types_of(schema, tool.parameters)
    is_json = is_enforced and not is_bare_text(alternatives(schema, tool.parameters))
    if types == {"string"} and not is_json:
        return (yield from _string(cursor, closes, write))
    characters: list[str] = []
    if is_whole := (yield from cursor.copy_until(closes, characters.append)):
        write(_typed("".join(characters), types, is_json))
    return is_whole


def _typed(text: str, types: set[str], is_json: bool) -> str:
    """A value's text as JSON: a string, unless it reads as a value that the schema may mean."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(written, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return _json(text)
    if is_json or (types and "string" not in types):
        return written
    fits = not isinstance(value, str) and (not types or has_type(value, types))
    return written if fits else _json(text)


def _string(cursor: Cursor, closes: Callable[[], Waiting[bool]], write: Write) -> Waiting[bool]:
    write('"')
    if is_whole := (yield from cursor.copy_until(closes, lambda text: write(_json(text)[1:-1]))):
        write('"')
    return is_whole


def _json_string(cursor: Cursor, write: Write) -> Waiting[None]:
    quotes, escaped = 0, False
    while quotes < 2 and (character := (yield from cursor.peek())):
        quotes += character == '"' and not escaped
        escaped = character == "\\" and not escaped
        cursor.at += 1
        write(character)


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"JSON has no {word}")


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
