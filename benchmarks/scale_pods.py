"""Many pods in one process: the real admin API and holdings, with no model behind them."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

import uvloop
from fastapi import Request

from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.storage.store import Store
from lorafleet_fleet.admin.client import admin_client
from lorafleet_fleet.admin.messages import Usage
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.serving import lifecycle, web
from lorafleet_server.api.adapters.manager import AdapterManager
from lorafleet_server.api.routes.admin import admin_routes

WIDTH = 16
BASE = BaseDescription(
    name="base",
    served_name="base",
    fingerprint="base",
    linears={"layers.0.self_attn.q_proj": [WIDTH, WIDTH], "lm_head": [WIDTH, WIDTH]},
    other_weights={"embed_tokens": [WIDTH, WIDTH]},
    biases=[],
    tied_head=False,
    tokenizer_size=WIDTH,
    adds_prefix=False,
    added_tokens={},
    special_tokens={},
    stop_tokens={},
    chat_templates=[],
)


class NoEngine:
    async def add(self, digest, artifact):
        pass

    def remove(self, digest):
        pass

    def usage(self):
        return Usage(in_memory=set())


def pod(folder, admin):
    folder.mkdir(parents=True)
    adapters = AdapterManager(NoEngine(), Store(folder), admin, BASE, None)
    app = web.create_app("pod")
    app.include_router(admin_routes(adapters, admin.token))

    @app.post("/v1/completions")
    async def answer(body: dict, request: Request):
        return {"digest": await adapters.resolve(body["model"], request)}

    return app


async def main(folder, count):
    """Writes their URLs to the folder's `urls` once they all listen."""
    async with contextlib.AsyncExitStack() as stack:
        admin = await stack.enter_async_context(admin_client(AdminToken(None, "127.0.0.1")))
        apps = [pod(folder / str(number), admin) for number in range(count)]
        servers = [lifecycle.serving(app, lifecycle.bind("127.0.0.1", 0)) for app in apps]
        urls = [await stack.enter_async_context(server) for server in servers]
        (folder / "new").write_text(json.dumps(urls))
        (folder / "new").replace(folder / "urls")
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(Path(sys.argv[1]), int(sys.argv[2])))
