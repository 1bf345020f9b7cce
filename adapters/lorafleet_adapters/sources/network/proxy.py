"""A proxy on loopback, through which a guarded source's client makes every connection.

obstore resolves names and follows redirects in Rust, where a proxy is the only hook. httpx uses
one too, so that one place connects. TLS passes through unopened. Each client has a port of its
own, since obstore drops a proxy's password when it follows a redirect.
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
from lorafleet_adapters.sources.network.connect import Line, dial
from lorafleet_adapters.sources.network.guard import Guard

_SILENCE_SECONDS = 120.0  # longer than any client waits, or keeps an idle connection
_CHUNK_BYTES = 1 << 18
_FOR_THIS_HOP = ("connection", "proxy-connection")


class Gate:
    """It listens until it is closed, or no longer kept."""

    def __init__(
        self, guard: Guard, cancelled: threading.Event | None = None, metered: bool = False
    ) -> None:
        """obstore keeps a listing or an error whole, whatever its size. So a `metered` gate hangs
        up once too many of the bytes that it passed are not `accounted` for. It has one user."""
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self.proxy_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.close = weakref.finalize(self, listener.shutdown, socket.SHUT_RDWR)
        self._guard = guard
        self._cancelled = cancelled or threading.Event()
        self._metered = metered
        self._unaccounted = 0
        self._counting = threading.Lock()
        self._fault: tuple[float, Reason, str] | None = None
        serve = weakref.WeakMethod(self._serve)
        threading.Thread(target=_accept, args=(listener, serve), daemon=True).start()

    def fault_since(self, begun: float, where: str) -> Refusal | None:
        """Why the gate hung up. A client does not pass on what a proxy says."""
        fault = self._fault
        return Refusal(fault[1], f"{where} {fault[2]}") if fault and fault[0] >= begun else None

    def accounted(self, size: float) -> None:
        """These have left the client's memory. Their framing went with them."""
        with self._counting:
            self._unaccounted = int(max(0, self._unaccounted - 2 * size))

    def _may_pass(self, size: int) -> bool:
        if self._metered:
            with self._counting:
                self._unaccounted += size
            try:
                what = "sends a listing or an error of more than {} bytes"
                limits.check("header_bytes", self._unaccounted, what)
            except Refusal as refusal:
                self._fault = time.monotonic(), refusal.reason, refusal.message
                return False
        return not self._cancelled.is_set()

    def _serve(self, near: socket.socket) -> None:
        faults = contextlib.suppress(OSError, ValueError, http.client.HTTPException)
        with faults, near, _prepared(near).makefile("rb") as request:
            method, target, _ = request.readline(1 << 17).decode("latin-1").split(" ")
            headers = http.client.parse_headers(request)
            if tunnel := method == "CONNECT":
                name, _, number = target.rpartition(":")  # httpx puts no brackets around IPv6
                host, port = name.strip("[]").lower(), int(number)
            else:
                place = urlsplit(f"//{headers['Host']}")
                host, port = place.hostname or "", place.port or 80
            if not (0 < port < 1 << 16 and (line := self._dial(host, port, tunnel))):
                return
            with line.far as far:
                _prepared(far)
                if tunnel:
                    near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    body = request.read(int(headers.get("Content-Length", 0)))
                    far.sendall(_head(method, target, headers, line) + body)
                _relay(near, far, tunnel, self._may_pass)

    def _dial(self, host: str, port: int, tunnel: bool) -> Line | None:
        try:
            return dial(self._guard, host, port, tunnel)
        except Refusal as refusal:
            self._fault = time.monotonic(), refusal.reason, refusal.message
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            message = f"could not be reached: the connection to {host} failed ({cause})."
            self._fault = time.monotonic(), Reason.SOURCE_UNAVAILABLE, message
        return None


def _accept(listener: socket.socket, serve: "weakref.WeakMethod[Any]") -> None:
    with listener:
        while True:
            try:
                near, _ = listener.accept()
                threading.Thread(target=serve(), args=(near,), daemon=True).start()
            except (OSError, RuntimeError) as error:
                if getattr(error, "errno", None) == errno.EINVAL:  # it has been shut down
                    return
                time.sleep(0.1)  # out of files or threads, for now


def _prepared(end: socket.socket) -> socket.socket:
    end.settimeout(_SILENCE_SECONDS)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return end


def _head(method: str, target: str, headers: http.client.HTTPMessage, line: Line) -> bytes:
    path = target.partition("://")[2].partition("/")[2]
    kept = "".join(f"{k}: {v}\r\n" for k, v in headers.items() if k.lower() not in _FOR_THIS_HOP)
    head = f"{method} {line.origin}/{path} HTTP/1.1\r\n{kept}{line.headers}"
    return f"{head}Connection: close\r\n\r\n".encode("latin-1")


def _relay(
    near: socket.socket, far: socket.socket, tunnel: bool, may_pass: Callable[[int], bool]
) -> None:
    """Outside a tunnel there is one answer, since a second request would need its own check."""
    closing = tunnel
    with selectors.PollSelector() as ends:
        ends.register(near, selectors.EVENT_READ, (near, far))
        ends.register(far, selectors.EVENT_READ, (far, near))
        while ready := ends.select(_SILENCE_SECONDS):
            for key, _ in ready:
                sender, receiver = key.data
                data = sender.recv(_CHUNK_BYTES)
                if not data or (sender is near and not tunnel) or not may_pass(len(data)):
                    return
                if not closing and b"\n" in data:  # the status line's end
                    closing, data = True, data.replace(b"\n", b"\nConnection: close\r\n", 1)
                receiver.sendall(data)
