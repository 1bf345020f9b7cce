"""The admin routes that more than one kind of process serves."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Response
from fastapi.responses import FileResponse

from lorafleet_adapters.store import DIGEST_PATTERN, Store
from lorafleet_fleet.admin.messages import Report
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.changes import Changes
from lorafleet_fleet.web import ApiError

POLL_SECONDS = 2.0

Digest = Annotated[str, Path(pattern=DIGEST_PATTERN)]


def admin_router(token: AdminToken) -> APIRouter:
    return APIRouter(prefix="/admin", dependencies=[Depends(token.require)])


def offer_artifacts(admin: APIRouter, store: Store) -> None:
    @admin.get("/artifacts/{digest}")
    async def artifact(digest: Digest) -> FileResponse:
        if not store.path(digest).exists():
            raise ApiError(404, "artifact_not_found", f"{digest} is not here.")
        return FileResponse(store.path(digest), media_type="application/octet-stream")


def offer_report(
    admin: APIRouter, path: str, report: Callable[[], Report], changes: Changes
) -> None:
    """A long poll: given the stamp that the caller has, it answers as soon as there is another."""

    @admin.get(path)
    async def latest(after: str = "") -> Response:
        if report().stamp == after:
            await changes.wait(changes.count, POLL_SECONDS)
        if (current := report()).stamp == after:
            return Response(status_code=304)
        return Response(current.model_dump_json(), media_type="application/json")
