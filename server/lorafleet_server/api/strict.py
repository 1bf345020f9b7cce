"""The base of every body: a field that is unknown, or that cannot be honoured, is refused."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lorafleet_fleet.web import ApiError

T = TypeVar("T")

# Refused at its first bad item, since a complaint for each of millions would take gigabytes.
Many = Annotated[list[T], Field(fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Parameters that are not implemented, and the values with which they ask for nothing.
    idle_values: ClassVar[dict[str, list[object]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None}
        for name, idle in cls.idle_values.items():
            if name in given and given.pop(name) not in idle:
                message = f"{name} is not supported. Leave it out."
                raise ApiError(400, "unsupported_parameter", message, name)
        return given
