"""The settings that say how replies are read. The command can import this without delay."""

from dataclasses import dataclass
from typing import Literal

ToolParser = Literal[
    "gemma4",
    "glm45",
    "glm47",
    "hermes",
    "llama3_json",
    "mistral",
    "openai",
    "qwen3_coder",
    "qwen3_xml",
    "none",
]
# `deepseek_r1`, `glm45` and `qwen3` all read `<think>`.
ReasoningParser = Literal["deepseek_r1", "gemma4", "glm45", "openai_gptoss", "qwen3", "none"]


@dataclass(frozen=True, kw_only=True)
class Parsers:
    """The reply parsers, by vLLM's names. None picks by the template, and "none" turns one off."""

    tool_call_parser: ToolParser | None = None
    reasoning_parser: ReasoningParser | None = None

    @property
    def forced_format(self) -> ToolParser | None:
        """The format of calls that the flags name. Harmony is one format for calls and thoughts."""
        return "openai" if self.reasoning_parser == "openai_gptoss" else self.tool_call_parser
