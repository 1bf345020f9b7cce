"""vLLM's routes that load and unload an adapter by name."""

from fastapi import APIRouter, Depends
from fastapi.responses import PlainTextResponse

from lorafleet_adapters.pipeline import Pipeline
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.serving.web import ApiError
from lorafleet_server.api.adapters.manager import AdapterManager
from lorafleet_server.api.protocol.completions import LoadRequest, UnloadRequest


def load_routes(adapters: AdapterManager, pipeline: Pipeline, token: AdminToken) -> APIRouter:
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
