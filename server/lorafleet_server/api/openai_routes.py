"""The routes that clients use."""

import contextlib
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.replies import (
    BASE_DIGEST,
    DIGEST_HEADER,
    POD_HEADER,
    EventStream,
    event,
    model_list,
    while_connected,
)
from lorafleet_server.api.formats import ChatFormat, CompletionFormat
from lorafleet_server.api.generation import Generator, Piece
from lorafleet_server.api.protocol import ChatRequest, CompletionRequest


def openai_routes(generator: Generator, pod_name: str, refused: Mapping[str, Refusal]) -> APIRouter:
    """`refused` has the names from the command line that could not be loaded."""
    routes, holdings, started = APIRouter(prefix="/v1"), generator.holdings, int(time.time())

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        base = holdings.base.served_name
        return model_list({base: None, **dict.fromkeys(holdings.names(), base)}, started)

    @routes.post("/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        return await while_connected(request.receive, answer(body, request, CompletionFormat))

    @routes.post("/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await while_connected(request.receive, answer(body, request, ChatFormat))

    async def answer(
        body: CompletionRequest | ChatRequest, request: Request, kind: type[CompletionFormat]
    ) -> Response:
        why_not = f"It was refused: {refused[body.model]}" if body.model in refused else ""
        digest = await holdings.resolve(body.model, request, why_not)
        headers = {DIGEST_HEADER: digest or BASE_DIGEST, POD_HEADER: pod_name}
        pieces = generator.pieces(body, digest)
        reply = kind(body.model)
        if not body.stream:
            return JSONResponse(reply.whole([piece async for piece in pieces]), headers=headers)
        events = _events(pieces, reply, body.stream_options.include_usage)
        # Waiting for the first lets an early fault have its own status.
        return EventStream(await anext(events), events, headers)

    return routes


async def _events(
    pieces: AsyncGenerator[Piece], reply: CompletionFormat, with_usage: bool
) -> AsyncGenerator[bytes]:
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            yield event(reply.chunk(piece))
    if with_usage:
        yield event(reply.usage_chunk(piece))
    yield b"data: [DONE]\n\n"
