"""The bodies of OpenAI's requests. A parameter is honoured or refused by name, never dropped."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from lorafleet_fleet.web import ApiError

# Parameters that are not implemented, and the values with which they ask for nothing.
_IDLE_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "chat_template_kwargs": [{}],
    "echo": [False],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "metadata": [{}],
    "min_p": [0],
    "min_tokens": [0],
    "n": [1],
    "parallel_tool_calls": [False, True],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "stop_token_ids": [[]],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


class StreamOptions(_Strict):
    include_usage: bool = False


class _Generation(_Strict):
    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(default=None, ge=-1)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=64)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_implemented(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, idle in _IDLE_VALUES.items():
            if body.get(name) is not None and body[name] not in idle:
                message = f"{name} is not supported. Leave it out."
                raise ApiError(400, "unsupported_parameter", message, name)
        return {name: value for name, value in body.items() if name not in _IDLE_VALUES}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionRequest(_Generation):
    prompt: str | list[int]
    logprobs: int | None = Field(default=None, ge=0, le=20)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str) or (
            isinstance(prompt, list) and all(type(token) is int for token in prompt)
        ):
            return prompt
        raise ValueError("must be one text or one list of token ids")


class Message(_Strict):
    role: Literal["system", "user", "assistant"]
    content: str
    name: str | None = None
    # Clients send a reply of ours back as they parsed it.
    tool_calls: list[object] = Field([], max_length=0, exclude=True)
    annotations: list[object] = Field([], max_length=0, exclude=True)

    @field_validator("content", mode="before")
    @classmethod
    def _text_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            return "\n".join(part["text"] for part in content)
        raise ValueError("only text is supported")


class ChatRequest(_Generation):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)


class LoadRequest(_Strict):
    lora_name: str = Field(min_length=1, max_length=253)
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False

    @field_validator("lora_name")
    @classmethod
    def _printable(cls, name: str) -> str:
        if not name.isprintable():
            raise ValueError("must be printable text")
        return name


class UnloadRequest(_Strict):
    lora_name: str
    lora_int_id: int | None = None  # vLLM's own number for it, which it ignores too
