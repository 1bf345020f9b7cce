"""The settings that say how replies are read. The command can import this without delay."""

from dataclasses import dataclass
from typing import Literal

ToolParser = Literal["hermes", "llama3_json", "mistral", "none"]
ReasoningParser = Literal["deepseek_r1", "qwen3", "none"]  # the first two both read `<think>`


@dataclass(frozen=True, kw_only=True)
class Parsers:
    """By vLLM's names. None leaves it to the chat template in use, and "none" turns it off."""

    tool_call_parser: ToolParser | None = None
    reasoning_parser: ReasoningParser | None = None
