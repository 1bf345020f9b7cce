"""What every server does with a drain, an unexpected fault and a reader that stalls."""

import asyncio
import contextlib
import errno
import itertools
import json

import httpx
import pytest
from fastapi import Response

from lorafleet_fleet.serving import lifecycle, request_limits, web
from lorafleet_fleet.serving.replies import EventStream, event
from lorafleet_fleet.serving.slow_readers import read_ahead
from support.scripted import run


def serving(**routes):
    app = web.create_app("test")
    for name, route in routes.items():
        app.get(f"/{name}")(route)
    return lifecycle.serving(app, lifecycle.bind("127.0.0.1", 0))


def last_error(reply):
    return json.loads(reply.text.strip().split("\n\n")[-1].removeprefix("data: "))["error"]


@run
async def test_a_drain_lets_requests_finish_and_ends_the_rest_in_openais_shape(monkeypatch):
    begun = asyncio.Semaphore(0)

    async def work(seconds: float):
        begun.release()
        await asyncio.sleep(seconds)

    async def stream():
        async def events():
            yield event(await work(60))

        return EventStream(event(1), events(), {})

    monkeypatch.setenv(lifecycle.DRAIN_VARIABLE, "1")
    async with httpx.AsyncClient() as client:
        async with serving(work=work, stream=stream) as url:
            paths = ["work?seconds=0.3", "work?seconds=60", "stream"]
            calls = asyncio.gather(*(client.get(f"{url}/{path}") for path in paths))
            for _ in paths:
                await begun.acquire()
        short, long, streamed = await calls
    assert (short.status_code, long.status_code, streamed.status_code) == (200, 503, 200)
    assert long.json()["error"] == last_error(streamed) == web.ApiError.draining().body["error"]


@pytest.mark.parametrize("given", ["-1", "25s", "nan"])
def test_a_wrong_drain_time_stops_the_start(monkeypatch, given):
    monkeypatch.setenv(lifecycle.DRAIN_VARIABLE, given)
    with pytest.raises(lifecycle.StartupError, match=f"{lifecycle.DRAIN_VARIABLE}.*{given}"):
        lifecycle.drain_seconds()


@pytest.mark.parametrize(
    ("fault", "status", "code"),
    [
        (OSError(errno.ENOSPC, "No space left on device", "/private"), 503, "disk_error"),
        (KeyError("private"), 500, "internal_error"),
    ],
)
@run
async def test_an_unexpected_fault_is_an_error_in_openais_shape(fault, status, code):
    async def whole():
        raise fault

    async def stream():
        async def events():
            yield await whole()

        return EventStream(event(1), events(), {})

    async with serving(whole=whole, stream=stream) as url, httpx.AsyncClient() as client:
        reply, streamed = await client.get(f"{url}/whole"), await client.get(f"{url}/stream")
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert last_error(streamed) == reply.json()["error"] and "private" not in reply.text


@contextlib.asynccontextmanager
async def asking(url, path):
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
    writer.write(f"GET /{path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".encode())
    with contextlib.closing(writer):
        yield reader


@run
async def test_a_reader_that_stalls_is_dropped_and_its_stream_is_closed(monkeypatch):
    closed, sent = asyncio.Event(), itertools.count()

    async def stream():
        async def events():
            try:
                while next(sent) < 10_000:
                    yield event("x" * (1 << 16))
            finally:
                closed.set()

        return EventStream(event(1), events(), {})

    monkeypatch.setenv(request_limits.VARIABLE, "readerSeconds=0.2")
    async with serving(stream=stream) as url, asking(url, "stream"):
        await closed.wait()
    assert next(sent) < 1000


@run
async def test_a_reader_that_is_only_slow_gets_its_whole_reply(monkeypatch):
    async def whole():
        return Response(bytes(16 << 20))

    monkeypatch.setenv(request_limits.VARIABLE, "readerSeconds=10")
    async with serving(whole=whole) as url, asking(url, "whole") as reader:
        await reader.readuntil(b"\r\n\r\n")
        for _ in range(16):
            await reader.readexactly(1 << 20)
            await asyncio.sleep(0.05)


@run
async def test_a_stream_waits_longer_for_its_reader_than_a_large_reply_in_memory(monkeypatch):
    async def whole():
        return Response(bytes(16 << 20))

    async def stream():
        async def events():
            for _ in range(256):
                yield event("x" * (1 << 16))

        return EventStream(event(1), events(), {})

    monkeypatch.setenv(request_limits.VARIABLE, "readerSeconds=4")
    async with (
        serving(whole=whole, stream=stream) as url,
        asking(url, "whole") as large,
        asking(url, "stream") as paused,
    ):
        for reader in (large, paused):
            await reader.readuntil(b"\r\n\r\n")
        for _ in range(8):  # in steps, so that the server's timers keep pace on a busy machine
            await asyncio.sleep(0.1)
        assert len(await paused.read()) > 16 << 20 > len(await large.read())


@run
async def test_a_source_pauses_at_its_backlog_and_goes_on_once_that_is_read():
    made, pauses = [], []

    async def source():
        for number in range(25):
            made.append(number)
            yield number

    @contextlib.contextmanager
    def paused():
        pauses.append("paused")
        yield
        pauses.append("resumed")

    items = read_ahead(source(), 10, paused)
    first = await anext(items)
    for _ in range(50):
        await asyncio.sleep(0)
    assert (len(made), pauses) == (11, ["paused"])
    assert [first, *[item async for item in items]] == list(range(25))
    assert pauses[-1] == "resumed"
