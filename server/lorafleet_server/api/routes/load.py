"""vLLM's routes that load and unload an adapter by name."""

from typing import ClassVar

from fastapi import APIRouter, Depends
from fastapi.responses import PlainTextResponse
from pydantic import Field, field_validator

from lorafleet_adapters.pipeline import Pipeline
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.serving.web import ApiError
from lorafleet_server.api.adapters.manager import AdapterManager
from lorafleet_server.api.protocol.strict import Strict


class LoadRequest(Strict):
    """The body of `/v1/load_lora_adapter`."""

    neutral_values: ClassVar[dict[str, list[object]]] = {"is_3d_lora_weight": [False]}

    lora_name: str = Field(min_length=1, max_length=253)
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False

    @field_validator("lora_name")
    @classmethod
    def _printable(cls, name: str) -> str:
        if not name.isprintable():
            raise ValueError("must be printable text")
        return name


class UnloadRequest(Strict):
    """The body of `/v1/unload_lora_adapter`."""

    lora_name: str
    lora_int_id: int | None = None  # vLLM's own number for it, which it ignores too


def load_routes(adapters: AdapterManager, pipeline: Pipeline, token: AdminToken) -> APIRouter:
    """The load and unload routes, which need the admin token."""
    routes = APIRouter(prefix="/v1", dependencies=[Depends(token.require)])

    @routes.post("/load_lora_adapter")
    async def load(body: LoadRequest) -> PlainTextResponse:
        await adapters.load(body.lora_name, body.lora_path, pipeline, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @routes.post("/unload_lora_adapter")
    async def unload(body: UnloadRequest) -> PlainTextResponse:
        name = body.lora_name
        if name not in adapters.names():
            raise ApiError(404, "model_not_found", f"No adapter is named `{name}`.", "lora_name")
        if name not in adapters.loaded:
            message = f"a LoraAdapter object owns {name!r}. Delete that instead."
            raise Refusal(Reason.NAME_CONFLICT, message)
        adapters.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return routes
