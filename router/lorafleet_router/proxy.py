"""Sends a request to a pod and its answer back. Until the first byte, another pod may be tried."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import aiohttp
from fastapi import Response

from lorafleet_fleet.admin.client import CONNECT_SECONDS, AdminClient
from lorafleet_fleet.cluster import Member
from lorafleet_fleet.replies import DIGEST_HEADER, POD_HEADER, EventStream
from lorafleet_fleet.web import ApiError
from lorafleet_router.directory import Directory

WAIT_SECONDS = 30.0  # for the operator to put a lost adapter on another pod
_TRY_ANOTHER = (421, 503)  # the pod no longer holds the digest, or its engine has stopped
_LOST = (aiohttp.ClientError, TimeoutError)
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)


class Proxy:
    def __init__(self, directory: Directory, admin: AdminClient) -> None:
        self._directory = directory
        self._admin = admin

    async def forward(self, path: str, name: str, body: bytes) -> Response:
        loop = asyncio.get_running_loop()
        deadline, failure = None, ""
        tried: set[Member] = set()
        while deadline is None or loop.time() < deadline:
            found = await self._directory.find(name, tried, deadline or loop.time() + WAIT_SECONDS)
            if found is None:  # the table has yet to catch up with what those pods said
                tried.clear()
                await self._directory.changes.wait(self._directory.changes.count, 0.5)
                continue
            digest, pod = found
            try:
                async with self._directory.unless_frozen(pod):
                    return await self._ask(pod, path, digest, body)
            except _LOST as error:
                failure = f"{pod.name}: {str(error) or 'it has stopped answering'}"
                tried.add(pod)
                deadline = deadline or loop.time() + WAIT_SECONDS
        raise ApiError(503, "no_pods", f"No pod answered for `{name}`. The last was {failure}")

    async def _ask(self, pod: Member, path: str, digest: str, body: bytes) -> Response:
        sent = {"Content-Type": "application/json", DIGEST_HEADER: digest}
        sent |= self._admin.token.headers()
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._directory.using(pod))
            # Leaving this before the reply ends closes the connection, and the pod cancels.
            reply = await stack.enter_async_context(
                self._admin.session.post(pod.url + path, data=body, headers=sent, timeout=_TIMEOUT)
            )
            if reply.status in _TRY_ANOTHER:
                raise aiohttp.ClientError(await reply.text())
            headers = {
                h: reply.headers[h] for h in (DIGEST_HEADER, POD_HEADER) if h in reply.headers
            }
            if reply.content_type != EventStream.media_type:
                return Response(await reply.read(), reply.status, headers, reply.content_type)
            events = _relay(reply, pod, self._directory, stack.pop_all())
            return EventStream(await anext(events), events, headers)


async def _relay(
    reply: aiohttp.ClientResponse,
    pod: Member,
    directory: Directory,
    cleanup: contextlib.AsyncExitStack,
) -> AsyncGenerator[bytes]:
    """Whole events only, so that the error event of a broken stream can still be parsed."""
    begun, partial = False, b""
    async with cleanup:
        try:
            while not reply.content.at_eof():
                async with directory.unless_frozen(pod):
                    data = await reply.content.readany()
                events, end, partial = (partial + data).rpartition(b"\n\n")
                if end:
                    begun = True
                    yield events + end
            if not begun:
                raise aiohttp.ClientError("its stream was empty")
        except _LOST as error:
            if not begun:
                raise
            raise ApiError(502, "pod_lost", f"{pod.name} was lost in mid-answer.") from error
