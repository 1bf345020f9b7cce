"""Replies that a pod and the router both give, and that notice when the client has left."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Mapping
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from lorafleet_fleet import logs
from lorafleet_fleet.admin.messages import Base
from lorafleet_fleet.serving.web import EVENT_STREAM, ApiError

T = TypeVar("T")
Json = dict[str, Any]

DIGEST_HEADER = "X-Lorafleet-Digest"
POD_HEADER = "X-Lorafleet-Pod"
BASE_DIGEST = "base"  # stands for no adapter in DIGEST_HEADER
DONE = b"data: [DONE]\n\n"
_TURN_SECONDS = 0.005  # how long a stream with a backlog may hold the event loop


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels `work` if the client leaves. The request's body must have been read."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        if task.cancel():
            await asyncio.gather(task, return_exceptions=True)
    if task.cancelled():
        raise ApiError.cancelled()
    return task.result()


def event(data: object) -> bytes:
    """One server-sent event with this JSON."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


class EventStream(Response):
    """A response of server-sent events: `first`, and then `events`, which it always closes."""

    media_type = EVENT_STREAM

    def __init__(
        self, first: bytes, events: AsyncGenerator[bytes], headers: Mapping[str, str]
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({**headers, "Cache-Control": "no-cache"})
        self._first = first
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def relay() -> None:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self._first, "more_body": True})
            turn_ends = time.monotonic() + _TURN_SECONDS
            try:
                async for data in self._events:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    # Neither await above is sure to yield, and after a hang-up `send` never does.
                    if time.monotonic() > turn_ends:
                        await asyncio.sleep(0)
                        turn_ends = time.monotonic() + _TURN_SECONDS
                last = b""
            except ApiError as error:
                logs.note(error=error.body["error"]["code"])
                last = event(error.body)
            await send({"type": "http.response.body", "body": last})

        try:
            await while_connected(receive, relay())
        except ApiError:
            logs.note(error="cancelled")  # the client has left
        finally:
            await self._events.aclose()


def model_list(bases: Mapping[str, Base], created: int) -> dict[str, Any]:
    """The body of /v1/models, from each name's base. A card's last three fields are vLLM's."""
    cards = [
        {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "lorafleet",
            "root": base.name if name in base.names else name,
            "parent": None if name in base.names else base.served_name,
            "max_model_len": base.max_model_len,
        }
        for name, base in bases.items()
    ]
    return {"object": "list", "data": cards}
