"""Sends an engine a workload over HTTP."""

import asyncio
import time

import aiohttp


def send(engine, calls, concurrency, logprobs=False):
    """Returns output tokens a second, prefill included, and the replies."""

    async def one(session, seats, call):
        body = engine.body(call, logprobs)
        async with seats, session.post(engine.url + engine.path, json=body) as response:
            reply = await response.json()
        if engine.count(reply) != call.output_tokens:
            raise RuntimeError(f"a reply has the wrong length: {reply}")
        return reply

    async def everything():
        seats, patient = asyncio.Semaphore(concurrency), aiohttp.ClientTimeout(total=1800)
        fresh = aiohttp.TCPConnector(force_close=True)  # the engines close idle ones at will
        async with aiohttp.ClientSession(
            connector=fresh, timeout=patient, raise_for_status=True
        ) as session:
            return await asyncio.gather(*(one(session, seats, call) for call in calls))

    start = time.perf_counter()
    replies = asyncio.run(everything())
    return sum(call.output_tokens for call in calls) / (time.perf_counter() - start), replies
