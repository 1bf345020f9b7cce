"""The base of every body: a field that is unknown, or that cannot be honoured, is refused."""

import functools
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from lorafleet_fleet.serving.request_limits import excess
from lorafleet_fleet.serving.web import ApiError

K = TypeVar("K")
T = TypeVar("T")

# These stop at the first bad item, since an error for each of millions would take gigabytes.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
FailFastDict = Annotated[dict[K, T], Field(fail_fast=True)]


def check_items(count: int, what: str) -> None:
    """Raises if a chat has more items of one kind than the limit `chatItems`."""
    if problem := excess("chat_items", count, what):
        raise ValueError(problem)


def few_enough(items: Any) -> Any:
    """Limits a list of messages, calls or tools before pydantic validates each item."""
    if isinstance(items, list) and items and isinstance(items[0], dict):
        check_items(len(items), "there may be at most {}")
    return items


def few_enough_with_calls(messages: Any) -> Any:
    """Limits a chat's messages, and the tool calls in all of them together."""
    if isinstance(few_enough(messages), list):
        each = (message.get("tool_calls") for message in messages if isinstance(message, dict))
        lists = (calls for calls in each if isinstance(calls, list))
        check_items(sum(map(len, lists)), "their tool_calls may be at most {} in all")
    return messages


LimitedList = Annotated[FailFastList[T], BeforeValidator(few_enough)]


class Strict(BaseModel):
    """A body with exact types and no unknown fields. A null counts as a field left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Parameters that are not implemented, and the values with which they ask for nothing.
    neutral_values: ClassVar[dict[str, list[object]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_neutral_values(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        # Keep only the first unknown field: pydantic would build an error for each.
        known, present = _names(cls), (name for name, value in body.items() if value is not None)
        unknown = next((name for name in present if name not in known), None)
        given = {
            name: value
            for name, value in body.items()
            if value is not None and (name in known or name == unknown)
        }
        for name, neutral in cls.neutral_values.items():
            if name in given and given.pop(name) not in neutral:
                message = f"{name} is not supported. Leave it out."
                raise ApiError(400, "unsupported_parameter", message, name)
        return given


@functools.cache
def _names(model: type[Strict]) -> frozenset[str]:
    fields = (field.alias or name for name, field in model.model_fields.items())
    return frozenset([*fields, *model.neutral_values])
