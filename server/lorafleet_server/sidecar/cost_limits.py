"""Bounds what a request may cost vLLM, and its reply the sidecar, before vLLM sees it.

vLLM builds an error for each wrong item of a list, so lists are checked here, up to their first
wrong item. What passes goes on as it came.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator

from lorafleet_fleet.serving.web import ApiError, describe_problem
from lorafleet_server.api.protocol.completions import COMPLETION_TOKENS, are_ids
from lorafleet_server.api.protocol.strict import (
    FailFastDict,
    FailFastList,
    LimitedList,
    check_items,
    few_enough_with_calls,
)
from lorafleet_server.engine.request import InvalidRequest
from lorafleet_server.text import size_limits

_Object = dict[str, Any]
_Texts = Annotated[
    FailFastList[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)
]


def enforce(
    fields: Mapping[str, Any], is_chat: bool, n: int, context: int | None, vocab_size: int
) -> dict[str, int]:
    """Refuses a request past the limits. Gives `max_tokens` to one that has none and needs it."""
    try:
        return _Costs.model_validate(fields).enforce(is_chat, n, context, vocab_size)
    except ValidationError as error:
        problems = error.errors()
        name = str(problems[0]["loc"][0])
        raise ApiError(400, "invalid_request", describe_problem(problems), name) from error
    except InvalidRequest as error:
        raise ApiError(400, "invalid_request", str(error), error.parameter) from error


class _Call(BaseModel):
    function: _Object | None = None


class _Message(BaseModel):
    content: Any = None
    tool_calls: FailFastList[_Call] | None = None


class _Structured(BaseModel):
    choice: FailFastList[str] | None = None


class _Costs(BaseModel):
    """The fields whose cost can outgrow their bytes."""

    prompt: Any = None
    messages: Annotated[FailFastList[_Message] | None, BeforeValidator(few_enough_with_calls)] = (
        None
    )
    tools: LimitedList[_Object] | None = None
    documents: LimitedList[FailFastDict[str, str]] | None = None
    logit_bias: FailFastDict[int, float] | None = None
    stop: _Texts | None = None
    bad_words: FailFastList[str] | None = None
    stop_token_ids: FailFastList[int] | None = None
    allowed_token_ids: FailFastList[int] | None = None
    logprob_token_ids: FailFastList[int] | None = None
    guided_choice: FailFastList[str] | None = None
    structured_outputs: _Structured | None = None
    request_id: str | None = Field(default=None, max_length=1024)  # each chunk repeats it
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    return_token_ids: bool | None = None

    @field_validator("prompt")
    @classmethod
    def _as_batch(cls, prompt: Any) -> list[Any]:
        if not isinstance(prompt, list) or are_ids(prompt):
            return [prompt]
        if all(isinstance(one, str | dict) or are_ids(one) for one in prompt):
            return prompt
        raise ValueError("must be a text, a list of token ids, or a list of either")

    @field_validator("messages")
    @classmethod
    def _few_enough_parts(cls, messages: list[_Message] | None) -> list[_Message] | None:
        lists = (m.content for m in messages or () if isinstance(m.content, list))
        check_items(sum(map(len, lists)), "their content may have at most {} parts in all")
        return messages

    def enforce(
        self, is_chat: bool, n: int, context: int | None, vocab_size: int
    ) -> dict[str, int]:
        prompts = [None] if is_chat else self.prompt or [None]
        size_limits.check_arguments(list(self._arguments()))
        size_limits.check_prompt_tokens(n * sum(map(self._tokens, prompts)))
        choices, logprobs = n * len(prompts), self._alternatives(vocab_size)
        for name in ("max_tokens", "max_completion_tokens"):
            size_limits.check_reply(choices * (getattr(self, name) or 0), logprobs, 0, name)
        if self.max_tokens is not None or (is_chat and self.max_completion_tokens):
            return {}
        # Only an explicit null lets a completion fill the context.
        usual = context if is_chat or "max_tokens" in self.model_fields_set else COMPLETION_TOKENS
        share = max(1, size_limits.room_in_reply(logprobs, 0) // choices)
        if usual and usual <= share:
            return {}
        size_limits.check_reply(choices * share, logprobs, 0, "max_tokens")
        return {"max_tokens": share}

    def _arguments(self) -> Iterator[str]:
        for message in self.messages or ():
            for call in message.tool_calls or ():
                if isinstance(text := (call.function or {}).get("arguments"), str):
                    yield text

    def _tokens(self, prompt: Any) -> int:
        """There is no tokenizer here. A text whose ids the reply repeats counts by characters."""
        is_counted = isinstance(prompt, list) or (self.return_token_ids and isinstance(prompt, str))
        return len(prompt) if is_counted else 0

    def _alternatives(self, vocab_size: int) -> int | None:
        """For each token. To vLLM, -1 is all."""
        counts = [self.logprobs, self.top_logprobs, len(self.logprob_token_ids or ()) or None]
        given = [0 if n is True else n for n in counts if n is not None and n is not False]
        return max((vocab_size if n < 0 else n for n in given), default=None)
