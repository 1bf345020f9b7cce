"""Starts once vLLM has, and serves a pod's routes in front of it."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

from lorafleet_adapters.storage.store import Store
from lorafleet_adapters.storage.temporary import temporary_folder
from lorafleet_fleet import pool_record
from lorafleet_fleet.admin.client import admin_client
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.serving import lifecycle, web
from lorafleet_fleet.serving.authentication import AuthMiddleware, AuthSettings
from lorafleet_server.api.adapters.manager import AdapterManager
from lorafleet_server.api.routes.admin import admin_routes
from lorafleet_server.api.serving import pod_name, serve_while
from lorafleet_server.sidecar.client import VllmClient, VllmError, VllmUnavailable
from lorafleet_server.sidecar.loader import VllmLoader
from lorafleet_server.sidecar.monitor import monitor, wait_for_vllm
from lorafleet_server.sidecar.proxy import Proxy, engine_unavailable


@dataclass(frozen=True, kw_only=True)
class SidecarSettings:
    """The options of `lorafleet sidecar`."""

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
    """Waits for vLLM, and then serves until cancelled or until vLLM's base or limits change."""
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(lifecycle.bind(settings.host, settings.port))
        token = AdminToken(settings.admin_token_file, listener.getsockname()[0])
        vllm = VllmClient(settings.vllm_url)
        stack.push_async_callback(vllm.disconnect)
        folder = settings.adapter_dir / "lorafleet"  # all in it is ours to delete
        try:
            base = await wait_for_vllm(vllm, folder, settings.revision)
            loader = VllmLoader(vllm, folder, base)
            await loader.begin()
        except (VllmUnavailable, VllmError, OSError) as error:
            raise lifecycle.StartupError(
                f"cannot give vLLM an adapter in {folder}: {error}"
            ) from error

        store = stack.enter_context(temporary_folder("lorafleet-pod-"))
        peers = await stack.enter_async_context(admin_client(token))
        adapters = AdapterManager(
            loader, Store(store), peers, base, settings.adapter_disk_bytes, (), loader.max_model_len
        )
        adapters.summary.commits = pool_record.pin(base.name, settings.revision, base.commit)
        monitoring = asyncio.create_task(monitor(vllm, loader, adapters, folder, settings.revision))
        stack.callback(monitoring.cancel)

        app = web.create_app("lorafleet sidecar")
        app.add_middleware(AuthMiddleware, settings.auth, token)
        app.include_router(Proxy(vllm, loader, adapters).routes(pod_name()))
        app.include_router(admin_routes(adapters, token))

        @app.get("/ready")
        async def ready() -> dict[str, str]:
            if not loader.is_up:
                raise engine_unavailable("it is not ready")
            return {"status": "ok"}

        await serve_while(monitoring, app, listener, adapters, settings.handover_seconds)
