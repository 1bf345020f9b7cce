"""The body of a request for a Response, as the chat that it stands for. Nothing is stored."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    field_validator,
    model_validator,
)

from lorafleet_fleet.serving.replies import Json
from lorafleet_fleet.serving.web import ApiError, describe_problem
from lorafleet_server.api.protocol.chat import ChatRequest, Effort, text_of
from lorafleet_server.api.protocol.completions import StreamOptions
from lorafleet_server.api.protocol.constraints import JsonSchema
from lorafleet_server.api.protocol.strict import (
    FailFastDict,
    FailFastList,
    LimitedList,
    Strict,
    few_enough,
)
from lorafleet_server.api.protocol.tools import AsSent, Function, Mode, ToolName

_NEED_STATE = ("previous_response_id", "conversation", "prompt", "background", "store")
# The chat's parameters that go by another name here.
_RENAMED = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text",
    "reasoning_effort": "reasoning",
}
# These go to `ChatRequest` as they are, and it validates them.
_PASSED_ON = {
    *("temperature", "top_p", "parallel_tool_calls", "service_tier"),
    *("user", "safety_identifier", "prompt_cache_key"),
    *("top_k", "min_p", "seed", "stop", "logit_bias", "ignore_eos", "cache_salt"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("structured_outputs", "chat_template_kwargs"),
}
_NOT_FIELDS = _PASSED_ON.union(_NEED_STATE)


class _Item(Strict):
    id: str | None = None
    status: str | None = None

    _text_parts = field_validator("content", "output", "summary", mode="wrap", check_fields=False)(
        text_of
    )


class MessageItem(_Item):
    """An input item that is a message."""

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    phase: str | None = None


class CallItem(_Item):
    """An input item that is an earlier tool call."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None  # the `openai` client's own copy


class OutputItem(_Item):
    """An input item that is a tool's result."""

    type: Literal["function_call_output"]
    call_id: str
    output: str


class ReasoningItem(_Item):
    """An input item that is the model's earlier reasoning."""

    neutral_values: ClassVar[dict[str, list[object]]] = {"encrypted_content": [""]}

    type: Literal["reasoning"]
    content: str = ""
    summary: str = ""


Item = Annotated[MessageItem | CallItem | OutputItem | ReasoningItem, Field(discriminator="type")]


class Tool(Function, AsSent):
    """A function that the model may call."""

    type: Literal["function"]


class Named(Strict):
    """A `tool_choice` that names one function."""

    type: Literal["function"]
    name: ToolName

    def for_chat(self) -> Json:
        """The same choice, as a chat has it."""
        return {"type": "function", "function": {"name": self.name}}


class Allowed(Strict):
    """A `tool_choice` that allows a subset of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: LimitedList[Named] = Field(min_length=1)

    def for_chat(self) -> Json:
        """The same choice, as a chat has it."""
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


class PlainFormat(Strict):
    """A `text.format` with no schema."""

    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    """A `text.format` with a schema."""

    type: Literal["json_schema"]
    name: str


class Text(Strict):
    """The `text` field, which says what form the answer has."""

    format: PlainFormat | SchemaFormat = Field(PlainFormat(type="text"), discriminator="type")
    verbosity: Literal["medium"] = "medium"


class Reasoning(Strict):
    """The `reasoning` field."""

    effort: Effort | None = None
    summary: Literal["auto"] | None = None  # "auto" lets us give none


class ResponsesRequest(Strict):
    """The body of `/v1/responses`."""

    neutral_values: ClassVar[dict[str, list[object]]] = {
        "context_management": [[]],
        # Reasoning is given in the clear, which serves to send it back just as well.
        "include": [[], ["reasoning.encrypted_content"]],
        "max_tool_calls": [],
        "prompt_cache_retention": ["in_memory"],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    model: str
    input: FailFastList[Item] = Field(min_length=1)
    instructions: str | None = None
    tools: LimitedList[Tool] = Field([])
    tool_choice: Mode | Named | Allowed = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: int | None = Field(default=None, ge=1)
    metadata: FailFastDict[str, str] = Field({})
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    _passed_on: Json

    @model_validator(mode="wrap")
    @classmethod
    def _stateless(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(body, dict):
            return validate(body)
        for name in _NEED_STATE:
            if body.get(name):
                message = f"{name} needs state, and none is kept. Send the whole conversation."
                raise ApiError(400, "unsupported_parameter", message, name)
        request = validate({name: value for name, value in body.items() if name not in _NOT_FIELDS})
        request._passed_on = {name: body[name] for name in body.keys() & _PASSED_ON}
        return request

    @field_validator("input", mode="before")
    @classmethod
    def _items(cls, given: Any) -> Any:
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not isinstance(few_enough(items), list):
            return items
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]

    @field_validator("tools", mode="before")
    @classmethod
    def _only_functions(cls, tools: Any) -> Any:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
                message = f"tools: only functions are supported, and one has the type {kind!r}."
                raise ApiError(400, "unsupported_parameter", message, "tools")
        return tools

    def as_chat(self) -> ChatRequest:
        """The chat request that gives the same answer."""
        choice, form = self.tool_choice, self.text.format.model_dump(by_alias=True)
        kind = form.pop("type")
        functions = [{k: v for k, v in tool.sent.items() if k != "type"} for tool in self.tools]
        body = self._passed_on | {
            "model": self.model,
            "messages": _messages(self.instructions, self.input),
            "tools": [{"function": function} for function in functions],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
            "response_format": {"type": kind, "json_schema": form or None},
            "reasoning_effort": self.reasoning.effort,
            "max_completion_tokens": self.max_output_tokens,
        }
        try:
            return ChatRequest.model_validate(body)
        except ValidationError as error:
            message = describe_problem(error.errors())
            parameter = str(error.errors()[0]["loc"][0])
            raise with_responses_parameter(
                ApiError(400, "invalid_request", message, parameter)
            ) from error

    def echoed(self, chat: ChatRequest) -> Json:
        """The settings that a Response repeats."""
        names = {"model", "instructions", "tool_choice", "text", "reasoning", "max_output_tokens"}
        settings = {
            **self.model_dump(include={*names, "metadata"}, by_alias=True),
            **chat.model_dump(include={"temperature", "top_p", "parallel_tool_calls", "user"}),
            "tools": [tool.model_dump() | {"strict": tool.strict} for tool in self.tools],
            "truncation": "disabled",
            "store": False,
        }
        for name, value in settings.items():
            try:
                json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            except ValueError as error:  # Python parses NaN and lone surrogates, which JSON lacks
                raise ApiError(400, "invalid_request", f"{name}: {error}", name) from error
        return settings


def with_responses_parameter(error: ApiError) -> ApiError:
    """Makes a chat's error name the parameter that the Responses client sent."""
    fault = error.body["error"]
    if (theirs := fault["param"]) in _RENAMED:
        fault["param"] = _RENAMED[theirs]
        fault["message"] = str(fault["message"]).replace(theirs, _RENAMED[theirs])
    return error


def _messages(instructions: str | None, items: Sequence[Item]) -> list[Json]:
    """The items as a chat. An assistant's reasoning, text and calls in a row are one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    later: list[str] = []  # joined to the first system message, since many templates take only one

    def assistant_message(*unless_it_has: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(field in last for field in unless_it_has):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if isinstance(item, OutputItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif isinstance(item, CallItem):
            function = {"name": item.name, "arguments": item.arguments}
            assistant_message().setdefault("tool_calls", []).append(
                {"id": item.call_id, "function": function}
            )
        elif isinstance(item, ReasoningItem):
            assistant_message("reasoning", "content", "tool_calls")["reasoning"] = (
                item.content or item.summary
            )
        elif item.role == "assistant":
            assistant_message("content")["content"] = item.content
        elif item.role != "user" and [m["role"] for m in messages[:2]] == ["system"]:
            later.append(item.content)
        else:
            messages.append({"role": item.role, "content": item.content})
    if later:
        messages[0]["content"] = "\n\n".join([messages[0]["content"], *later])
    return messages
