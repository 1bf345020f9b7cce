"""What a client's request passes on its way in: it gets an id, shows its key, and is logged."""

import hmac
import logging
import os
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorafleet_fleet import logs
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.web import ApiError

log = logging.getLogger(__name__)

REQUEST_ID_HEADER = "X-Request-Id"
_CLIENTS_PATHS = ("/v1/", "/tokenize", "/detokenize")
_USABLE_ID = re.compile(r"[!-~]{1,128}")


@dataclass(frozen=True, kw_only=True)
class DoorSettings:
    api_keys: Sequence[str] = ()  # for the routes under /v1, as in vLLM; none leaves them open
    access_log: bool = True


class Door:
    def __init__(self, app: ASGIApp, settings: DoorSettings, token: AdminToken) -> None:
        self._app = app
        self._settings = settings
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(_CLIENTS_PATHS):
            await self._app(scope, receive, send)
            return
        headers, begun = Headers(scope=scope), time.monotonic()
        given = headers.get(REQUEST_ID_HEADER, "")
        request_id = given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        fields = {"request_id": request_id, "method": scope["method"], "path": scope["path"][:300]}
        fields["status"] = 500

        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        context = logs.request.set(fields)
        try:
            if self._admits(scope["path"], headers):
                await self._app(scope, receive, stamped)
            else:
                message = "This server needs an API key, as `Authorization: Bearer KEY`."
                await ApiError(401, "invalid_api_key", message).response()(scope, receive, stamped)
        finally:
            if self._settings.access_log:
                fields["seconds"] = round(time.monotonic() - begun, 4)
                log.info("request", extra={"fields": fields})
            logs.request.reset(context)

    def _admits(self, path: str, headers: Headers) -> bool:
        if not self._settings.api_keys or not path.startswith("/v1/"):
            return True
        scheme, _, key = headers.get("Authorization", "").encode("latin-1").partition(b" ")
        known = any(hmac.compare_digest(key, os.fsencode(ours)) for ours in self._settings.api_keys)
        return (known and scheme.lower() == b"bearer") or self._token.accepts(headers)
