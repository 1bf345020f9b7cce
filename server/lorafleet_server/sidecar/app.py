"""Starts once vLLM has, and serves a pod's routes in front of it."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

from lorafleet_adapters.storage.store import Store
from lorafleet_adapters.storage.temporary import temporary_folder
from lorafleet_fleet import pool_record as records
from lorafleet_fleet.admin.client import admin_client
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.serving import lifecycle, web
from lorafleet_fleet.serving.authentication import AuthMiddleware, AuthSettings
from lorafleet_server.api.adapters.holdings import Holdings
from lorafleet_server.api.routes.admin import admin_routes
from lorafleet_server.api.serving import pod_name, serve_while
from lorafleet_server.sidecar.client import Gone, Rejected, VllmClient
from lorafleet_server.sidecar.forward import Forwarder, engine_gone
from lorafleet_server.sidecar.loader import VllmLoader
from lorafleet_server.sidecar.watch import meet, watch


@dataclass(frozen=True, kw_only=True)
class SidecarSettings:
    vllm_url: str
    adapter_dir: Path
    revision: str | None
    host: str
    port: int
    admin_token_file: Path | None
    handover_seconds: float
    adapter_disk_bytes: int | None
    auth: AuthSettings


async def run(settings: SidecarSettings) -> None:
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(lifecycle.bind(settings.host, settings.port))
        token = AdminToken(settings.admin_token_file, listener.getsockname()[0])
        vllm = VllmClient(settings.vllm_url)
        stack.push_async_callback(vllm.hang_up)
        folder = settings.adapter_dir / "lorafleet"  # all in it is ours to delete
        try:
            base = await meet(vllm, folder, settings.revision)
            loader = VllmLoader(vllm, folder, base)
            await loader.begin()
        except (Gone, Rejected, OSError) as error:
            raise lifecycle.StartupError(
                f"cannot give vLLM an adapter in {folder}: {error}"
            ) from error

        store = stack.enter_context(temporary_folder("lorafleet-pod-"))
        peers = await stack.enter_async_context(admin_client(token))
        holdings = Holdings(
            loader, Store(store), peers, base, settings.adapter_disk_bytes, (), loader.max_model_len
        )
        holdings.summary.commits = records.pin(base.name, settings.revision, base.commit)
        watching = asyncio.create_task(watch(vllm, loader, holdings, folder, settings.revision))
        stack.callback(watching.cancel)

        app = web.create_app("lorafleet sidecar")
        app.add_middleware(AuthMiddleware, settings.auth, token)
        app.include_router(Forwarder(vllm, loader, holdings).routes(pod_name()))
        app.include_router(admin_routes(holdings, token))

        @app.get("/ready")
        async def ready() -> dict[str, str]:
            if not loader.is_up:
                raise engine_gone("it is not ready")
            return {"status": "ok"}

        await serve_while(watching, app, listener, holdings, settings.handover_seconds)
