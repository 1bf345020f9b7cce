"""Finds the tool calls in an answer. Whatever is not a whole call of a known tool stays text."""

import functools
import json
import string
from collections.abc import Mapping

from lorafleet_server.text.parsing.cursor import Cursor, Waiting
from lorafleet_server.text.tools.arguments import Write, read_gemma, read_tagged, with_types
from lorafleet_server.text.tools.formats import ToolFormat
from lorafleet_server.text.tools.schema import Tool

Call = tuple[str, str]  # a name, and arguments as JSON

NAME_CHARACTERS = string.ascii_letters + string.digits + "_.:/-"
_FIELDS = {"name", "arguments", "parameters", "id", "type"}


def read_calls(cursor: Cursor, form: ToolFormat, tools: Mapping[str, Tool]) -> Waiting[None]:
    """Emits calls and the text around them. A call waits until it is whole and valid."""
    called, has_text = False, False
    while (yield from cursor.peek()):
        start = cursor.at
        # White space before a call, and after the last, only sets them apart.
        yield from cursor.skip_any()
        if called and not has_text and form.parser == "llama3_json":
            yield from cursor.skip_any("; \n")
        if called and not (yield from cursor.peek()):
            return
        attempt = cursor.at
        if form.has_json:
            calls = yield from _attempt(cursor, form, may_be_bare=not has_text)
        else:
            calls = yield from _attempt_in_notation(cursor, form, tools)
        if calls and all(name in tools for name, _ in calls):
            called = True
            for name, arguments in calls:
                cursor.emit("call", name)
                cursor.emit("arguments", arguments)
            continue
        if cursor.at == attempt and (yield from cursor.peek()):
            cursor.at += 1
        has_text = True
        cursor.emit("text", cursor.since(start))


def read_forced_calls(cursor: Cursor, form: ToolFormat, tools: Mapping[str, Tool]) -> Waiting[None]:
    """Emits calls that a grammar enforces, so that their arguments can stream as they come."""
    if not form.has_json:
        yield from _read_forced_in_notation(cursor, form, tools)
        return
    start, ending = cursor.at, ""
    while (yield from cursor.peek()):
        if not (yield from cursor.skip(form.middle)):
            cursor.at += 1
            continue
        cursor.emit("call", cursor.since(start).removesuffix(form.middle).rpartition(form.head)[2])
        yield from cursor.json("arguments")
        start, ending = cursor.at, form.tail + form.closing
    if not ending.startswith(rest := cursor.since(start)):  # cut short before a name was whole
        cursor.emit("text", rest.removeprefix(form.tail + form.separator))


def checked_arguments(text: str) -> str | None:
    """Arguments as JSON that can be sent, or None if the text is not one object."""
    try:
        return _written(json.loads(text))
    except (ValueError, RecursionError):
        return None


def _read_forced_in_notation(
    cursor: Cursor, form: ToolFormat, tools: Mapping[str, Tool]
) -> Waiting[None]:
    write = functools.partial(cursor.emit, "arguments")
    while (yield from cursor.peek()):
        start = cursor.at
        if not (tool := tools.get((yield from _name(cursor, form)))):  # it was cut short
            cursor.emit("text", cursor.since(start))
            yield from cursor.emit_rest()
            return
        cursor.emit("call", tool.name)
        is_whole = yield from _arguments(cursor, form, tool, True, write)
        if not (is_whole and (yield from _skip_spaced(cursor, form.tail))):
            return
        yield from cursor.skip_any()


def _attempt_in_notation(
    cursor: Cursor, form: ToolFormat, tools: Mapping[str, Tool]
) -> Waiting[list[Call] | None]:
    """Moves past all that looks like a call whose arguments are not JSON."""
    if not (name := (yield from _name(cursor, form))):
        return None
    tool, pieces = tools.get(name, Tool(name)), list[str]()
    if not (yield from _arguments(cursor, form, tool, tool.strict, pieces.append)):
        return None
    for tag in form.tail.split():  # models often end their turn without the last
        end = cursor.at
        yield from cursor.skip_any()
        if not (yield from cursor.skip(tag)):
            cursor.at = end
    try:
        return [(name, _written(with_types(json.loads("".join(pieces)), tool)))]
    except (ValueError, RecursionError):
        return None


def _name(cursor: Cursor, form: ToolFormat) -> Waiting[str]:
    """Moves up to a call's arguments, and returns its name if that is whole."""
    if not (yield from _skip_spaced(cursor, form.head)):
        return ""
    start = cursor.at
    yield from cursor.skip_any(NAME_CHARACTERS)
    name = cursor.since(start)
    is_whole = (yield from cursor.peek()) and (yield from cursor.skip(form.middle.strip()))
    return name if is_whole else ""


def _arguments(
    cursor: Cursor, form: ToolFormat, tool: Tool, is_enforced: bool, write: Write
) -> Waiting[bool]:
    if form.tags:
        return read_tagged(cursor, form.tags, tool, is_enforced, write)
    return read_gemma(cursor, write)


def _skip_spaced(cursor: Cursor, tags: str) -> Waiting[bool]:
    """Moves past tags with any white space between them, or as far as they match."""
    for number, tag in enumerate(tags.split()):
        if number:
            yield from cursor.skip_any()
        if not (yield from cursor.skip(tag)):
            return False
    return True


def _attempt(cursor: Cursor, form: ToolFormat, may_be_bare: bool) -> Waiting[list[Call] | None]:
    """Moves past all that looks like a call here."""
    if not (yield from cursor.skip(form.marks[0])):
        # Llama marks no call, so only an object that opens the answer is taken for one.
        if form.parser == "llama3_json" and may_be_bare and (yield from cursor.peek()) == "{":
            return _calls((yield from cursor.json()), marked=False)
        return None
    yield from cursor.skip_any()
    if form.parser == "mistral" and (yield from cursor.peek()) not in ("[", "{"):
        return (yield from _named_first(cursor))
    calls = _calls((yield from cursor.json()), marked=True)
    if form.parser == "hermes":
        end = cursor.at
        yield from cursor.skip_any()
        if not (yield from cursor.skip(form.marks[1])):  # models often end their turn without it
            cursor.at = end
    return calls


def _named_first(cursor: Cursor) -> Waiting[list[Call] | None]:
    """`name[CALL_ID]id[ARGS]{...}`, where the id and the marks may be left out."""
    start = cursor.at
    yield from cursor.skip_any(NAME_CHARACTERS)
    name = cursor.since(start)
    if (yield from cursor.skip("[CALL_ID]")):
        yield from cursor.skip_any(NAME_CHARACTERS)
    yield from cursor.skip("[ARGS]")
    if (yield from cursor.peek()) != "{":
        return None
    arguments = yield from cursor.json()
    return _calls(f'{{"name": "{name}", "arguments": {arguments}}}', marked=True)


def _calls(text: str, marked: bool) -> list[Call] | None:
    try:
        value = json.loads(text)
        return [_call(one, marked) for one in (value if isinstance(value, list) else [value])]
    except (ValueError, RecursionError):
        return None


def _call(value: object, marked: bool) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("it names no tool")
    arguments = value.get("arguments", value.get("parameters", {} if marked else None))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if value.keys() - _FIELDS:
        raise ValueError("it has arguments outside their object")
    return value["name"], _written(arguments)


def _written(arguments: object) -> str:
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not one object")
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    written.encode()  # half a surrogate pair could not be sent
    return written
