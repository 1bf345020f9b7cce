"""The routes by which the operator and the routers see and change what a pod holds."""

import uuid

from fastapi import APIRouter

from lorafleet_adapters.base import BaseDescription
from lorafleet_fleet.admin.messages import Activity, Inventory, Pin, PinRequest
from lorafleet_fleet.admin.routes import (
    Digest,
    add_artifacts_route,
    add_report_route,
    admin_router,
    changed_keys,
)
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.cluster.changes import Tracked
from lorafleet_server.api.adapters.holdings import Holdings


class Reports:
    """Each is whole, or what has changed after the stamp that the caller has."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._boot_id = uuid.uuid4().hex
        self._moved: Tracked[object] = Tracked(holdings.activity)  # into or out of either set
        self._cached: set[str] = set()
        self._in_memory: set[str] = set()

    def inventory(self, after: str) -> Inventory:
        holdings, pins = self._holdings, self._holdings.pins
        only = changed_keys(after, self._boot_id, pins)
        return Inventory(
            boot_id=self._boot_id,
            version=holdings.changes.count,
            only=only,
            pod=holdings.pod,
            base=holdings.summary,
            pins={d: Pin(names=pins[d]) for d in (pins if only is None else only) if d in pins},
            free_bytes=holdings.free_bytes,
        )

    def activity(self, after: str) -> Activity:
        holdings = self._holdings
        cached, usage = set(holdings.cached), holdings.loader.usage()
        for digest in (cached ^ self._cached) | (usage.in_memory ^ self._in_memory):
            place = digest in cached, digest in usage.in_memory
            self._moved.put(digest, place if any(place) else None)
        self._cached, self._in_memory = cached, usage.in_memory
        if (only := changed_keys(after, self._boot_id, self._moved)) is not None:
            cached, usage.in_memory = cached.intersection(only), usage.in_memory.intersection(only)
        return Activity(
            boot_id=self._boot_id,
            version=holdings.activity.count,
            only=only,
            requests=holdings.requests,
            cached=cached,
            usage=usage,
        )


def admin_routes(holdings: Holdings, token: AdminToken) -> APIRouter:
    admin, reports = admin_router(token), Reports(holdings)
    add_report_route(admin, "/inventory", reports.inventory, holdings.copies)
    add_report_route(admin, "/activity", reports.activity, holdings.activity)
    add_artifacts_route(admin, holdings.store)

    @admin.get("/base")
    async def description() -> BaseDescription:
        return holdings.base

    @admin.put("/adapters/{digest}")
    async def pin(digest: Digest, body: PinRequest, after: str = "") -> Inventory:
        await holdings.pin(digest, body)
        return reports.inventory(after)

    @admin.delete("/adapters/{digest}")
    async def unpin(digest: Digest, after: str = "") -> Inventory:
        holdings.unpin(digest)
        return reports.inventory(after)

    @admin.put("/cache/{digest}")
    async def cache(digest: Digest, body: PinRequest, after: str = "") -> Activity:
        await holdings.cache(digest, body.sources)
        return reports.activity(after)

    return admin
