"""The routes that clients use."""

import contextlib
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from lorafleet_adapters.refusal import Refusal
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.replies import (
    BASE_DIGEST,
    DIGEST_HEADER,
    POD_HEADER,
    EventStream,
    event,
    model_list,
    while_connected,
)
from lorafleet_fleet.web import ApiError
from lorafleet_server.api.formats import ChatFormat, CompletionFormat
from lorafleet_server.api.generation import Generator, Piece
from lorafleet_server.api.protocol import ChatRequest, CompletionRequest


def openai_routes(
    generator: Generator, token: AdminToken, pod_name: str, refused: Mapping[str, Refusal]
) -> APIRouter:
    """`refused` has the names from the command line that could not be loaded."""
    routes, holdings, started = APIRouter(prefix="/v1"), generator.holdings, int(time.time())

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        base = holdings.base_name
        return model_list({base: None, **dict.fromkeys(holdings.names(), base)}, started)

    @routes.post("/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        return await while_connected(request.receive, answer(body, request, CompletionFormat))

    @routes.post("/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await while_connected(request.receive, answer(body, request, ChatFormat))

    async def resolve(name: str, request: Request) -> str | None:
        # The router has resolved the name already; this pod's own names may lag.
        if digest := request.headers.get(DIGEST_HEADER):
            await token.require(request)
            if digest != BASE_DIGEST and not holdings.offers(digest):
                raise ApiError(421, "digest_not_held", f"{digest} is not on this pod.")
            return None if digest == BASE_DIGEST else digest
        if name == holdings.base_name:
            return None
        if digest := holdings.names().get(name):
            return digest
        raise ApiError.no_model(name, f"It was refused: {refused[name]}" if name in refused else "")

    async def answer(
        body: CompletionRequest | ChatRequest, request: Request, kind: type[CompletionFormat]
    ) -> Response:
        digest = await resolve(body.model, request)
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
