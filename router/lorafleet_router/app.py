"""The router's routes. It forwards completions, and never a route that loads or unloads."""

import asyncio
import socket
import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response

from lorafleet_fleet import web
from lorafleet_fleet.admin.client import AdminClient, admin_client
from lorafleet_fleet.admin.routes import admin_router, offer_report
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.cluster import Cluster
from lorafleet_fleet.replies import model_list, while_connected
from lorafleet_router import ask
from lorafleet_router.directory import Directory
from lorafleet_router.overview import offer_overview
from lorafleet_router.proxy import Proxy


def create_app(cluster: Cluster, directory: Directory, admin: AdminClient) -> FastAPI:
    app, proxy, started = web.create_app("lorafleet router"), Proxy(directory, admin), time.time()

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        if not directory.ready:
            raise web.ApiError(503, "not_ready", "The router has yet to list the cluster.")
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        parents = {
            name: to.base
            for name, to in directory.table.items()
            if to.pods or directory.balancer.holders(to)
        }
        return model_list(parents, int(started))

    @app.post("/v1/completions")
    @app.post("/v1/chat/completions")
    async def generate(request: Request) -> Response:
        answer = proxy.forward(ask.read(request.scope["path"], await request.body()))
        return await while_connected(request.receive, answer)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(directory.ledger.exposition(), media_type="text/plain; version=0.0.4")

    routes = admin_router(admin.token)
    offer_overview(routes, cluster, directory, admin)
    offer_report(routes, "/names", directory.names, directory.changes)
    app.include_router(routes)
    return app


async def route(cluster: Cluster, listener: socket.socket, token_file: Path | None) -> None:
    """Runs until it is cancelled."""
    async with admin_client(AdminToken(token_file, listener.getsockname()[0])) as admin:
        directory = Directory(cluster, admin)
        following = asyncio.create_task(web.first_to_end(directory.run(), directory.balancer.run()))
        try:
            async with web.serving(create_app(cluster, directory, admin), listener):
                try:
                    await asyncio.shield(following)  # requests that are draining still need it
                finally:
                    directory.close()
        finally:
            following.cancel()
