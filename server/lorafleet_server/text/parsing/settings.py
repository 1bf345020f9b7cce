"""The settings that say how replies are read. The command can import this without delay."""

from dataclasses import dataclass
from typing import Literal

ToolParser = Literal["hermes", "llama3_json", "mistral", "none"]
ReasoningParser = Literal["deepseek_r1", "qwen3", "none"]  # the first two both read `<think>`


@dataclass(frozen=True, kw_only=True)
class Parsers:
    """The reply parsers, by vLLM's names. None picks by the template, and "none" turns one off."""

    tool_call_parser: ToolParser | None = None
    reasoning_parser: ReasoningParser | None = None
