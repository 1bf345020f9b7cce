"""The formats in which models write tool calls, and which of them a chat template uses."""

import hashlib
import json
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lorafleet_server.text.parsing.settings import ToolParser

GEMMA_QUOTE = '<|"|>'
START, END = "<|start|>", "<|end|>"  # of one of Harmony's messages
CHANNEL, CONSTRAIN, MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"


@dataclass(frozen=True, kw_only=True)
class ParameterTags:
    """The tags around each parameter. A string lies between them as it is, with no quotes."""

    key_open: str
    key_close: str
    value_open: str = ""
    value_close: str
    padding: str = ""  # on each side of a value, and no part of it
    ends: tuple[str, ...]  # any of these follows a call's last parameter

    def written(self, key: str, value: Any) -> str:
        """One parameter."""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        inside = self.value_open + self.padding + text + self.padding + self.value_close
        return f"{self.key_open}{key}{self.key_close}{inside}\n"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a model writes tool calls.

    A call is `head NAME middle ARGUMENTS tail`, and a message's calls lie in `opening ... closing`.
    """

    parser: ToolParser
    marks: tuple[str, ...]  # each may be a token of its own; the first announces a call
    opening: str = ""
    head: str
    middle: str
    tail: str
    separator: str
    closing: str = ""
    one_per_turn: bool = False  # its templates refuse a turn with more
    tags: ParameterTags | None = None
    stops: tuple[str, ...] = ()  # tokens that end a turn, which a generation config may leave out

    @property
    def has_json(self) -> bool:
        """Whether arguments are written as JSON."""
        return not self.tags and self.parser != "gemma4"

    def written(self, calls: Sequence[tuple[str, str]]) -> str:
        """Writes calls in this format, from each one's name and its arguments as JSON."""
        each = (self.head + n + self.middle + self._spelt(given) + self.tail for n, given in calls)
        return self.opening + self.separator.join(each) + self.closing

    def new_id(self) -> str:
        """A fresh id for a call, which the format's templates accept."""
        return self.template_id(f"call_{uuid.uuid4().hex[:24]}")

    def template_id(self, given: str) -> str:
        """A client's id in a form that the templates accept. Mistral's need nine alphanumerics."""
        if self.parser != "mistral" or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(json.dumps(given).encode()).hexdigest()[:9]

    def _spelt(self, arguments: str) -> str:
        if self.has_json or not isinstance(value := json.loads(arguments), dict):
            return arguments
        if not self.tags:
            return _in_gemma_notation(value)
        return "".join(self.tags.written(*parameter) for parameter in value.items())


HERMES = ToolFormat(
    parser="hermes",
    marks=("<tool_call>", "</tool_call>"),
    head='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n",
)
LLAMA = ToolFormat(
    parser="llama3_json",
    marks=("<|python_tag|>",),
    head='{"name": "',
    middle='", "parameters": ',
    tail="}",
    separator="; ",
    one_per_turn=True,
)
_MISTRAL_MARKS = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
MISTRAL = ToolFormat(
    parser="mistral",
    marks=_MISTRAL_MARKS,
    opening="[TOOL_CALLS] [",
    head='{"name": "',
    middle='", "arguments": ',
    tail="}",
    separator=", ",
    closing="]",
)
LATER_MISTRAL = ToolFormat(
    parser="mistral",
    marks=_MISTRAL_MARKS,
    head="[TOOL_CALLS]",
    middle="[ARGS]",
    tail="",
    separator="",
)
QWEN_XML = ToolFormat(
    parser="qwen3_coder",
    marks=("<tool_call>", "</tool_call>"),
    head="<tool_call>\n<function=",
    middle=">\n",
    tail="</function>\n</tool_call>",
    separator="\n",
    tags=ParameterTags(
        key_open="<parameter=",
        key_close=">",
        value_close="</parameter>",
        padding="\n",
        ends=("</function>", "</tool_call>"),
    ),
)
GLM = ToolFormat(
    parser="glm45",
    marks=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    head="<tool_call>",
    middle="\n",
    tail="</tool_call>",
    separator="\n",
    tags=ParameterTags(
        key_open="<arg_key>",
        key_close="</arg_key>",
        value_open="<arg_value>",
        value_close="</arg_value>",
        ends=("</tool_call>",),
    ),
    stops=("<|observation|>", "<|user|>"),
)
GEMMA = ToolFormat(
    parser="gemma4",
    marks=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    head="<|tool_call>call:",
    middle="",
    tail="<tool_call|>",
    separator="",
    stops=("<|tool_response>", "<turn|>"),
)
HARMONY = ToolFormat(
    parser="openai",
    marks=(CHANNEL, CONSTRAIN, MESSAGE, START, END, "<|call|>", "<|return|>"),
    head=f"{CHANNEL}commentary to=functions.",
    middle=f" {CONSTRAIN}json{MESSAGE}",
    tail="",
    separator=f"{END}{START}assistant",
    one_per_turn=True,
    stops=("<|call|>", "<|return|>"),
)
_BY_PARSER: dict[str | None, ToolFormat] = {
    **{form.parser: form for form in (HERMES, LLAMA, QWEN_XML, GLM, GEMMA, HARMONY)},
    "qwen3_xml": QWEN_XML,
    "glm47": GLM,
}


def format_of(template: str, forced: ToolParser | None) -> ToolFormat | None:
    """The forced format, or else the template's. None if it has none that we parse."""
    parser = _recognised(template) if forced in (None, "none") else forced
    if parser == "mistral":
        return LATER_MISTRAL if "[ARGS]" in template else MISTRAL
    return _BY_PARSER.get(parser)


def _recognised(template: str) -> ToolParser | None:
    if "[TOOL_CALLS]" in template:
        return "mistral"
    if CHANNEL in template and MESSAGE in template:
        return "openai"
    if GEMMA.marks[0] in template:
        return "gemma4"
    if "<tool_call>" in template:
        if "<function=" in template:
            return "qwen3_coder"
        return "glm45" if "<arg_key>" in template else "hermes"
    if "ipython" in template and '"parameters"' in template:
        return "llama3_json"
    return None


def _in_gemma_notation(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_in_gemma_notation(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_gemma_notation, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else json.dumps(value)
