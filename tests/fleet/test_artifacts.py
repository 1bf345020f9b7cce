import asyncio

import httpx
from fastapi import APIRouter

from lorafleet_adapters.storage.store import Store
from lorafleet_fleet.admin.routes import add_artifacts_route


def test_an_artifact_that_is_removed_once_it_has_been_asked_for_still_arrives_whole(tmp_path):
    store, routes, data = Store(tmp_path), APIRouter(), bytes(range(256)) * 5000
    with store.incoming() as path:
        path.write_bytes(data)
        digest = store.keep(path)
    add_artifacts_route(routes, store)

    async def download():
        response = await routes.routes[0].endpoint(digest)
        store.remove(digest)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(response)) as client:
            return await client.get("http://127.0.0.1/")

    assert asyncio.run(download()).content == data
