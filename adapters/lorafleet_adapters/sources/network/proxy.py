"""A proxy on loopback, through which a guarded source's client makes every connection.

obstore resolves names and follows redirects in Rust, where a proxy is the only hook. httpx uses the
proxy too, so that the guard is enforced in one place. TLS passes through unopened. Each client has
a port of its own, since obstore drops a proxy's password when it follows a redirect.
"""

import contextlib
import errno
import http.client
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from lorafleet_adapters import limits
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.network.connect import Upstream, connect
from lorafleet_adapters.sources.network.guard import Guard

_IDLE_SECONDS = 120.0  # longer than any client waits, or keeps an idle connection
_CHUNK_BYTES = 1 << 18
_FOR_THIS_HOP = ("connection", "proxy-connection")


class GuardProxy:
    """An HTTP proxy that enforces a `Guard`. It listens until it is closed or garbage collected.

    obstore reads a listing or an error into memory whole, whatever its size. So a `metered` proxy,
    which must have only one client, hangs up once too many of the bytes that it passed on have not
    been `consumed`.
    """

    def __init__(
        self, guard: Guard, cancelled: threading.Event | None = None, metered: bool = False
    ) -> None:
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self.proxy_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.close = weakref.finalize(self, listener.shutdown, socket.SHUT_RDWR)
        self._guard = guard
        self._cancelled = cancelled or threading.Event()
        self._metered = metered
        self._unconsumed = 0
        self._counting = threading.Lock()
        self._failure: tuple[float, Reason, str] | None = None
        serve = weakref.WeakMethod(self._serve)
        threading.Thread(target=_accept, args=(listener, serve), daemon=True).start()

    def failure_since(self, begun: float, where: str) -> Refusal | None:
        """Why the proxy hung up, if it has since `begun`. Clients do not report that."""
        if self._failure is None:
            return None
        failed_at, reason, message = self._failure
        return Refusal(reason, f"{where} {message}") if failed_at >= begun else None

    def consumed(self, size: float) -> None:
        """Records that the client has freed these bytes, and as many again for their framing."""
        with self._counting:
            self._unconsumed = int(max(0, self._unconsumed - 2 * size))

    def _may_pass(self, size: int) -> bool:
        if self._metered:
            with self._counting:
                self._unconsumed += size
            try:
                what = "sends a listing or an error of more than {} bytes"
                limits.check("header_bytes", self._unconsumed, what)
            except Refusal as refusal:
                self._failure = time.monotonic(), refusal.reason, refusal.message
                return False
        return not self._cancelled.is_set()

    def _serve(self, client: socket.socket) -> None:
        faults = contextlib.suppress(OSError, ValueError, http.client.HTTPException)
        with faults, client, _prepared(client).makefile("rb") as request:
            method, target, _ = request.readline(1 << 17).decode("latin-1").split(" ")
            headers = http.client.parse_headers(request)
            if tunnel := method == "CONNECT":
                name, _, number = target.rpartition(":")  # httpx puts no brackets around IPv6
                host, port = name.strip("[]").lower(), int(number)
            else:
                place = urlsplit(f"//{headers['Host']}")
                host, port = place.hostname or "", place.port or 80
            if not (0 < port < 1 << 16 and (route := self._connect(host, port, tunnel))):
                return
            with route.socket as upstream:
                _prepared(upstream)
                if tunnel:
                    client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    body = request.read(int(headers.get("Content-Length", 0)))
                    upstream.sendall(_request_head(method, target, headers, route) + body)
                _relay(client, upstream, tunnel, self._may_pass)

    def _connect(self, host: str, port: int, tunnel: bool) -> Upstream | None:
        try:
            return connect(self._guard, host, port, tunnel)
        except Refusal as refusal:
            self._failure = time.monotonic(), refusal.reason, refusal.message
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            message = f"could not be reached: the connection to {host} failed ({cause})."
            self._failure = time.monotonic(), Reason.SOURCE_UNAVAILABLE, message
        return None


def _accept(listener: socket.socket, serve: "weakref.WeakMethod[Any]") -> None:
    with listener:
        while True:
            try:
                client, _ = listener.accept()
                threading.Thread(target=serve(), args=(client,), daemon=True).start()
            except (OSError, RuntimeError) as error:
                if getattr(error, "errno", None) == errno.EINVAL:  # it has been shut down
                    return
                time.sleep(0.1)  # out of files or threads, for now


def _prepared(end: socket.socket) -> socket.socket:
    end.settimeout(_IDLE_SECONDS)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return end


def _request_head(
    method: str, target: str, headers: http.client.HTTPMessage, route: Upstream
) -> bytes:
    path = target.partition("://")[2].partition("/")[2]
    kept = "".join(f"{k}: {v}\r\n" for k, v in headers.items() if k.lower() not in _FOR_THIS_HOP)
    head = f"{method} {route.origin}/{path} HTTP/1.1\r\n{kept}{route.headers}"
    return f"{head}Connection: close\r\n\r\n".encode("latin-1")


def _relay(
    client: socket.socket, upstream: socket.socket, tunnel: bool, may_pass: Callable[[int], bool]
) -> None:
    """Copies bytes both ways. Outside a tunnel it allows one request, since each needs a check."""
    closing = tunnel
    with selectors.PollSelector() as ends:
        ends.register(client, selectors.EVENT_READ, (client, upstream))
        ends.register(upstream, selectors.EVENT_READ, (upstream, client))
        while ready := ends.select(_IDLE_SECONDS):
            for key, _ in ready:
                sender, receiver = key.data
                data = sender.recv(_CHUNK_BYTES)
                if not data or (sender is client and not tunnel) or not may_pass(len(data)):
                    return
                if not closing and b"\n" in data:  # the status line's end
                    closing, data = True, data.replace(b"\n", b"\nConnection: close\r\n", 1)
                receiver.sendall(data)
