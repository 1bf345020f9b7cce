"""What every server of ours shares: errors in OpenAI's shape, sockets, and a clean stop."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorafleet_adapters.refusal import Reason, Refusal, printable
from lorafleet_fleet import logs, request_limits

log = logging.getLogger(__name__)

_RETRY_AFTER = {"Retry-After": "1"}
_DRAIN_SECONDS = 25
_REFUSAL_STATUS = {
    Reason.SOURCE_NOT_FOUND: 404,
    Reason.SOURCE_FORBIDDEN: 403,
    Reason.TOO_LARGE: 413,
}


class StartupError(Exception):
    """A process cannot start. The message is for the person who ran the command."""


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {
            "error": {
                "message": printable(message),
                "type": kind,
                "param": param and printable(param),
                "code": code,
            }
        }

    @classmethod
    def of(cls, refusal: Refusal) -> "ApiError":
        status = 503 if refusal.retry else _REFUSAL_STATUS.get(refusal.reason, 400)
        return cls(status, refusal.reason, refusal.message)

    @classmethod
    def no_model(cls, name: str, why: str = "") -> "ApiError":
        message = (
            f"The model `{name}` does not exist. {why or 'GET /v1/models lists those that do.'}"
        )
        return cls(404, "model_not_found", message, "model")

    @classmethod
    def cancelled(cls) -> "ApiError":
        return cls(499, "cancelled", "The client closed the connection.")

    def response(self) -> JSONResponse:
        logs.note(error=self.body["error"]["code"])
        return JSONResponse(self.body, self.status, _RETRY_AFTER if self.status == 429 else None)


def describe_problem(errors: Sequence[Mapping[str, Any]]) -> str:
    """One of pydantic's complaints. A misspelt field explains a missing one, so it goes first."""
    error = min(errors, key=lambda e: e["type"] != "extra_forbidden")
    where = ".".join(map(str, error["loc"])).removeprefix("body.")
    if error["type"] == "extra_forbidden":
        return f"{where}: no such field"
    return f"{where}: {error['msg'].removeprefix('Value error, ')}"


class _BodyRefused(HTTPException):
    """FastAPI lets no other kind of exception out of its reading of a body."""


def _with_bounded_bodies(app: ASGIApp) -> ASGIApp:
    async def bounded(scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()

        def check_size(size: int) -> None:
            if problem := request_limits.excess("body_bytes", size, "The body has over {} bytes"):
                raise _BodyRefused(413, problem)

        async def checked() -> Message:
            if not body:
                check_size(int(Headers(scope=scope).get("Content-Length", 0)))
            message = await receive()
            if message["type"] == "http.request":
                body.extend(message.get("body", b""))
                check_size(len(body))
                if not message.get("more_body"):
                    problem = request_limits.json_excess(bytes(body))
                    body.clear()
                    if problem:
                        raise _BodyRefused(400, problem)
            return message

        await app(scope, checked, send)

    return bounded


def create_app(title: str, check_health: Callable[[], None] = lambda: None) -> FastAPI:
    app = FastAPI(title=title, docs_url=None, redoc_url=None)
    app.add_middleware(_with_bounded_bodies)

    @app.exception_handler(ApiError)
    async def api_error(_: Request, error: ApiError) -> JSONResponse:
        return error.response()

    @app.exception_handler(Refusal)
    async def refused(_: Request, refusal: Refusal) -> JSONResponse:
        return ApiError.of(refusal).response()

    @app.exception_handler(_BodyRefused)
    async def too_large(_: Request, error: _BodyRefused) -> JSONResponse:
        return ApiError(error.status_code, "invalid_request", error.detail).response()

    @app.exception_handler(ClientDisconnect)
    async def left(*_: object) -> JSONResponse:
        return ApiError.cancelled().response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> JSONResponse:
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        return ApiError(error.status_code, "invalid_request", message).response()

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        if first["type"] == "json_invalid" or first["loc"] == ("body",):
            return not_json().response()
        message = describe_problem(error.errors())
        parameter = message.partition(":")[0].partition(".")[0]
        return ApiError(400, "invalid_request", message, parameter).response()

    @app.get("/health")
    async def health() -> dict[str, str]:
        check_health()
        return {"status": "ok"}

    return app


def not_json() -> ApiError:
    message = "The body must be a JSON object, sent with Content-Type: application/json."
    return ApiError(400, "invalid_request", message)


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def bind(host: str, port: int) -> socket.socket:
    """Takes the port now, to fail early. Connections are refused until `serving` begins."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)  # or asyncio leaves Nagle on
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        message = f"cannot listen on {host}:{port} ({error.strerror}). Use --host or --port."
        raise StartupError(message) from error
    return listener


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `until_signalled` does, since a process may hold several servers


@contextlib.asynccontextmanager
async def serving(app: FastAPI, listener: socket.socket) -> AsyncIterator[str]:
    """Serves within the block, and gives its URL. On the way out, requests get time to finish."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,  # longer than our own clients keep a connection idle
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    try:
        listener.listen(config.backlog)
    except OSError as error:
        raise StartupError(f"cannot listen on {listener.getsockname()}: {error}") from error
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield url_of(*listener.getsockname()[:2])
    finally:
        server.should_exit = True
        await task


async def until_signalled(main: Awaitable[None]) -> None:
    """Runs `main`, and cancels it on a signal so that its clean-up runs."""
    task = asyncio.ensure_future(main)

    def stop(number: int) -> None:
        # Only another Ctrl-C cuts the clean-up short; a supervisor's SIGTERM may follow the first.
        if number == signal.SIGINT or not task.cancelling():
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def first_to_end(*work: Awaitable[None]) -> None:
    """Runs all until one ends, then stops the rest. Unlike a task group, it raises plain errors."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    done.pop().result()
