"""Starts a pod, and sends it a workload over HTTP on loopback."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import time

import aiohttp
import httpx
import workload

START_SECONDS = 300


@contextlib.contextmanager
def pod(folder, dtype):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "lorafleet", "serve", workload.MODEL, "--device", "cpu"]
    command += ["--port", str(port), "--dtype", dtype, "--served-model-name", "base"]
    command += ["--lora-modules", *(f"{name}={folder / name}" for name in workload.NAMES)]
    url, log = f"http://127.0.0.1:{port}", folder / "pod.log"
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The pod did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _answers(url):
    try:
        return httpx.get(f"{url}/ready").is_success
    except httpx.TransportError:
        return False


def send(url, calls, concurrency, **options):
    """Returns output tokens a second, prefill included, and the replies."""

    async def one(session, seats, call):
        body = {"model": call.model, "prompt": call.prompt, "max_tokens": call.output_tokens}
        body |= {"temperature": 0, "ignore_eos": True, **options}
        async with seats, session.post(f"{url}/v1/completions", json=body) as response:
            reply = await response.json()
        if reply["usage"]["completion_tokens"] != call.output_tokens:
            raise RuntimeError(f"a reply has the wrong length: {reply}")
        return reply

    async def everything():
        seats = asyncio.Semaphore(concurrency)
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            return await asyncio.gather(*(one(session, seats, call) for call in calls))

    start = time.perf_counter()
    replies = asyncio.run(everything())
    return sum(call.output_tokens for call in calls) / (time.perf_counter() - start), replies
