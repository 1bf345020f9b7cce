"""What loading an adapter costs a pod: in time, to running requests, and in memory."""

import argparse
import asyncio
import contextlib
import hashlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import engines
import workload
from aiohttp import web as aioweb
from features import to_artifact
from pydantic import TypeAdapter
from transformers import AutoConfig

from lorafleet_adapters.base import BaseDescription
from lorafleet_server.models.loading.locate import locate

TRIALS, STREAMS, BUDGET = 15, 4, 32 << 20


class Operator:
    """Pins artifacts as the operator does. Each differs from the last in two of its values."""

    def __init__(self, session, pod_url, own_url, offered):
        self._session, self._pod_url, self._url, self._offered = session, pod_url, own_url, offered
        self._numbers = itertools.count()

    async def seconds_to_load(self, artifact):
        high, low = divmod(next(self._numbers), 128)
        self._offered[:] = [data := artifact[:-4] + bytes([low, 0x3C, high % 128, 0x3C])]
        url = f"{self._pod_url}/admin/adapters/sha256:{hashlib.sha256(data).hexdigest()}"
        start = time.perf_counter()
        await (await self._session.put(url, json={"sources": [self._url]})).read()
        seconds = time.perf_counter() - start
        await (await self._session.delete(url)).read()
        return seconds


async def gaps_during(session, url, work):
    """The p99 gap between the tokens of a few streams, and what `work` gives."""
    gaps = []

    async def stream():
        body = {"model": "base", "prompt": [9], "max_tokens": 200, "ignore_eos": True}
        while True:
            async with session.post(f"{url}/v1/completions", json=body | {"stream": True}) as reply:
                times = []
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        times.append(time.perf_counter())
                        gaps.extend(b - a for a, b in itertools.pairwise(times[-2:]))

    tasks = [asyncio.create_task(stream()) for _ in range(STREAMS)]
    result = await work
    for task in tasks:
        task.cancel()
    return statistics.quantiles(gaps, n=100)[-1], result


async def measure(engine, folder, loads):
    offered = []

    async def serve(_):
        return aioweb.Response(body=offered[0])

    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
        runner = aioweb.ServerRunner(aioweb.Server(serve))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await aioweb.TCPSite(runner, "127.0.0.1", 0).start()
        operator = Operator(
            session, engine.url, "http://{}:{}".format(*runner.addresses[0]), offered
        )
        described = await (await session.get(f"{engine.url}/admin/base")).read()
        base = TypeAdapter(BaseDescription).validate_json(described)
        large, small = (
            to_artifact(folder / name, base).read_bytes() for name in ("large", "small")
        )

        async def trials(pause):
            times = [
                await asyncio.sleep(pause) or await operator.seconds_to_load(large)
                for _ in range(TRIALS)
            ]
            return statistics.median(times) * 1000

        idle = await trials(0.1)
        calm, _ = await gaps_during(session, engine.url, asyncio.sleep(TRIALS * 0.6))
        disturbed, busy = await gaps_during(session, engine.url, trials(0.5))
        print(
            f"{len(large) / 1e6:.1f} MB, to its probe token: {idle:.0f} ms, "
            f"and {busy:.0f} ms beside {STREAMS} streams."
        )
        print(f"Their p99 gap: {calm * 1000:.0f} ms, and {disturbed / calm:.2f} of it with loads.")

        weights = sum(
            path.stat().st_size for path in locate(workload.MODEL).folder.glob("*.safetensors")
        )
        for quarter in range(5):
            for _ in range(loads // 4 if quarter else 0):
                await operator.seconds_to_load(small)
            # Resident sets, which count a shared library once for each process.
            rest = sum(process.memory_info().rss for process in engine.processes()) - weights
            print(f"Beyond the weights, after {quarter * loads // 4:,} loads: {rest / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=10_000)
    loads, config = parser.parse_args().loads, AutoConfig.from_pretrained(workload.MODEL)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workload.write_adapter(folder / "large", config, workload.RANK, workload.ALL_SEVEN, 0)
        workload.write_adapter(folder / "small", config, 1, ("v",), 1)
        # Both are small, and are counted in with the rest.
        options = ["--kv-cache-memory-bytes", BUDGET, "--adapter-memory-bytes", BUDGET]
        with engines.lorafleet(folder, *options, names=()) as engine:
            print(f"Ready after {engine.start_seconds:.1f} s.")
            asyncio.run(measure(engine, folder, loads))


if __name__ == "__main__":
    main()
