"""Sends an engine a workload over HTTP."""

import asyncio
import time

import aiohttp

TIMEOUT = aiohttp.ClientTimeout(total=1800)


async def ask(engine, calls, concurrency, logprobs=False):
    """Returns the replies, each of which must have the length that was asked for."""

    async def one(call):
        body = engine.body(call, logprobs)
        async with seats, session.post(engine.url + engine.path, json=body) as response:
            reply = await response.json()
        if engine.count(reply) != call.output_tokens:
            raise RuntimeError(f"a reply has the wrong length: {reply}")
        return reply

    seats = asyncio.Semaphore(concurrency)
    fresh = aiohttp.TCPConnector(force_close=True)  # the engines close idle ones at will
    async with aiohttp.ClientSession(
        connector=fresh, timeout=TIMEOUT, raise_for_status=True
    ) as session:
        return await asyncio.gather(*map(one, calls))


def send(engine, calls, concurrency, logprobs=False):
    """Returns output tokens a second, prefill included, and the replies."""
    start = time.perf_counter()
    replies = asyncio.run(ask(engine, calls, concurrency, logprobs))
    return sum(call.output_tokens for call in calls) / (time.perf_counter() - start), replies
