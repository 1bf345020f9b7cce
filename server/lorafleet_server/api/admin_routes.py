"""The routes by which the operator and the routers see and change what a pod holds."""

import uuid

from fastapi import APIRouter

from lorafleet_adapters.base import BaseDescription
from lorafleet_fleet.admin.messages import Activity, Inventory, Pin, PinRequest
from lorafleet_fleet.admin.routes import Digest, admin_router, offer_artifacts, offer_report
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_server.api.holdings import Holdings


def admin_routes(holdings: Holdings, token: AdminToken) -> APIRouter:
    admin, boot_id = admin_router(token), uuid.uuid4().hex

    def inventory() -> Inventory:
        return Inventory(
            boot_id=boot_id,
            version=holdings.changes.count,
            base=holdings.summary,
            pins={digest: Pin(names=names) for digest, names in holdings.pins.items()},
            free_bytes=holdings.free_bytes,
        )

    def activity() -> Activity:
        return Activity(
            boot_id=boot_id,
            version=holdings.activity.count,
            requests=holdings.requests,
            cached=frozenset(holdings.cached),
            usage=holdings.loader.usage(),
        )

    offer_report(admin, "/inventory", inventory, holdings.changes)
    offer_report(admin, "/activity", activity, holdings.activity)
    offer_artifacts(admin, holdings.store)

    @admin.get("/base")
    async def description() -> BaseDescription:
        return holdings.base

    @admin.put("/adapters/{digest}")
    async def pin(digest: Digest, body: PinRequest) -> Inventory:
        await holdings.pin(digest, body)
        return inventory()

    @admin.delete("/adapters/{digest}")
    async def unpin(digest: Digest) -> Inventory:
        holdings.unpin(digest)
        return inventory()

    @admin.put("/cache/{digest}")
    async def cache(digest: Digest, body: PinRequest) -> Activity:
        await holdings.cache(digest, body.sources)
        return activity()

    return admin
