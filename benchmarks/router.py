"""What the router adds to a request, and how many streams it carries on one core.

The pod is a stand-in with no model, so that only the router's work is measured.
"""

import asyncio
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web as aioweb

from lorafleet_fleet import logs
from lorafleet_fleet.admin.messages import Activity, Base, Inventory, Usage
from lorafleet_fleet.cluster.folder import FolderCluster
from lorafleet_fleet.cluster.state import PodInfo
from lorafleet_fleet.serving import lifecycle
from lorafleet_fleet.serving.authentication import AuthSettings
from lorafleet_fleet.serving.replies import event
from lorafleet_router.app import route

REQUESTS, STREAMS, TOKENS = 2000, 1000, 100
RATES = (5, 10, 20)  # tokens a second in each stream
CHUNK = event({"id": "x" * 40, "model": "base", "choices": [{"index": 0, "text": " word" * 8}]})
BASE = Base(name="base", served_name="base", fingerprint="", description_hash="")
REPORTS = {
    "/admin/inventory": Inventory(boot_id="", version=0, base=BASE, pins={}, free_bytes=0),
    "/admin/activity": Activity(
        boot_id="", version=0, requests=0, cached=(), usage=Usage(in_memory=())
    ),
}


async def stand_in(listener):
    async def handle(request):
        if report := REPORTS.get(request.path):
            await asyncio.sleep(2 * ("after" in request.query))
            return aioweb.Response(text=report.model_dump_json())
        if not (rate := (await request.json()).get("rate")):
            return aioweb.Response(body=CHUNK[6:], content_type="application/json")
        reply = aioweb.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        for _ in range(TOKENS):
            await reply.write(CHUNK)
            await asyncio.sleep(1 / rate)
        await reply.write(b"data: [DONE]\n\n")
        return reply

    runner = aioweb.ServerRunner(aioweb.Server(handle, access_log=None))
    await runner.setup()
    await aioweb.SockSite(runner, listener, backlog=2 * STREAMS).start()
    await asyncio.Event().wait()


async def router(listener, pod_url, folder):
    os.dup2(os.open(folder / "router.log", os.O_WRONLY | os.O_CREAT), 2)
    logs.configure("json")
    cluster = FolderCluster(folder)
    cluster.scan()
    cluster.pods["pod"] = PodInfo("pod", pod_url, "default", "")
    await route(cluster, listener, None, AuthSettings())


async def measure(pod_url, router_url, process):
    body = {"model": "base", "prompt": "word " * 200}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
    ) as session:

        async def ask(url, **more):
            start = time.perf_counter()
            async with session.post(f"{url}/v1/completions", json=body | more) as reply:
                data = await reply.read()
            assert data.count(CHUNK) == TOKENS if more else json.loads(data)
            return time.perf_counter() - start

        pairs = [(await ask(pod_url), await ask(router_url)) for _ in range(REQUESTS)]
        direct, routed = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
        print(f"Median: {direct:.2f} ms direct, and {routed - direct:.2f} ms more when routed.")
        print(f"\n{STREAMS:,} streams:\n")
        print("| Tokens a second in each | Router's share of a core | Time over direct |")
        print("| --- | --- | --- |")
        for rate in RATES:
            seconds = []
            for url in (pod_url, router_url):
                used, start = sum(process.cpu_times()[:2]), time.perf_counter()
                await asyncio.gather(*(ask(url, rate=rate) for _ in range(STREAMS)))
                seconds.append(time.perf_counter() - start)
            share = (sum(process.cpu_times()[:2]) - used) / seconds[1]
            print(f"| {rate} | {share:.0%} | {seconds[1] / seconds[0]:.2f} |")


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (8 * STREAMS,) * 2)
    listeners = [lifecycle.bind("127.0.0.1", 0) for _ in range(2)]
    pod_url, router_url = (lifecycle.url_of(*listener.getsockname()) for listener in listeners)
    for listener in listeners:
        listener.listen()
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        children = [
            fork.Process(target=lambda start=start: uvloop.run(start()), daemon=True)
            for start in (
                lambda: stand_in(listeners[0]),
                lambda: router(listeners[1], pod_url, Path(folder)),
            )
        ]
        for child in children:
            child.start()
        uvloop.run(measure(pod_url, router_url, psutil.Process(children[1].pid)))


if __name__ == "__main__":
    main()
