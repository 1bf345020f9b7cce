"""The routes that change what a pod holds: the operator's, and vLLM's load and unload."""

import dataclasses
import hashlib
import json
import uuid

from fastapi import APIRouter, Depends
from fastapi.responses import PlainTextResponse

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_fleet.admin.messages import Base, Inventory, Pin, PinRequest
from lorafleet_fleet.admin.routes import Digest, admin_router, offer_artifacts, offer_report
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.web import ApiError
from lorafleet_server.api.holdings import Holdings
from lorafleet_server.api.protocol import LoadRequest, UnloadRequest
from lorafleet_server.engine.client import EngineClient
from lorafleet_server.engine.request import Stats


def admin_routes(holdings: Holdings, engine: EngineClient, token: AdminToken) -> APIRouter:
    admin, boot_id = admin_router(token), uuid.uuid4().hex
    # The served name plays no part in validation, so a new one fetches nothing again.
    described = json.dumps(dataclasses.asdict(holdings.base) | {"served_name": ""}, sort_keys=True)
    base = Base(
        name=holdings.base.name,
        served_name=holdings.base_name,
        fingerprint=holdings.base.fingerprint,
        description_hash=hashlib.sha256(described.encode()).hexdigest()[:16],
    )

    def inventory() -> Inventory:
        return Inventory(
            boot_id=boot_id,
            version=holdings.changes.count,
            base=base,
            pins={digest: Pin(names=names) for digest, names in holdings.pins.items()},
            free_bytes=holdings.free_bytes,
        )

    offer_report(admin, "/inventory", inventory, holdings.changes)
    offer_artifacts(admin, holdings.store)

    @admin.get("/base")
    async def description() -> BaseDescription:
        return holdings.base

    @admin.get("/engine")
    async def stats() -> Stats:
        return engine.stats

    @admin.put("/adapters/{digest}")
    async def pin(digest: Digest, body: PinRequest) -> Inventory:
        await holdings.pin(digest, body)
        return inventory()

    @admin.delete("/adapters/{digest}")
    async def unpin(digest: Digest) -> Inventory:
        holdings.unpin(digest)
        return inventory()

    return admin


def load_routes(holdings: Holdings, token: AdminToken) -> APIRouter:
    routes = APIRouter(prefix="/v1", dependencies=[Depends(token.require)])

    @routes.post("/load_lora_adapter")
    async def load(body: LoadRequest) -> PlainTextResponse:
        await holdings.load(body.lora_name, body.lora_path)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @routes.post("/unload_lora_adapter")
    async def unload(body: UnloadRequest) -> PlainTextResponse:
        name = body.lora_name
        if name not in holdings.names():
            raise ApiError(404, "model_not_found", f"No adapter is named `{name}`.", "lora_name")
        if name not in holdings.loaded:
            message = f"a LoraAdapter object owns {name!r}. Delete that instead."
            raise Refusal(Reason.NAME_CONFLICT, message)
        holdings.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return routes
