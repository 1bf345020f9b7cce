"""The formats in which models write tool calls, and which of them a chat template uses."""

import hashlib
import json
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from lorafleet_server.text.parsing.settings import ToolParser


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

    def written(self, calls: Sequence[tuple[str, str]]) -> str:
        """Writes calls in this format, from each one's name and its arguments as JSON."""
        each = (self.head + name + self.middle + given + self.tail for name, given in calls)
        return self.opening + self.separator.join(each) + self.closing

    def new_id(self) -> str:
        """A fresh id for a call, which the format's templates accept."""
        return self.template_id(f"call_{uuid.uuid4().hex[:24]}")

    def template_id(self, given: str) -> str:
        """A client's id in a form that the templates accept. Mistral's need nine alphanumerics."""
        if self.parser != "mistral" or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(json.dumps(given).encode()).hexdigest()[:9]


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


def format_of(template: str, forced: ToolParser | None) -> ToolFormat | None:
    """The forced format, or else the template's. None if it has none that we parse."""
    parser = _recognised(template) if forced in (None, "none") else forced
    if parser == "mistral":
        return LATER_MISTRAL if "[ARGS]" in template else MISTRAL
    return {"hermes": HERMES, "llama3_json": LLAMA, None: None}[parser]


def _recognised(template: str) -> ToolParser | None:
    if "[TOOL_CALLS]" in template:
        return "mistral"
    if "<tool_call>" in template:
        # Qwen3-Coder and GLM put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else "hermes"
    if "ipython" in template and '"parameters"' in template:
        return "llama3_json"
    return None
