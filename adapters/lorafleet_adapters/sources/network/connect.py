"""Opens a connection that a `Guard` permits, directly or through the environment's proxy.

A name is resolved once, and the address that was checked is the one that is connected to, or given
to the proxy. So DNS rebinding gains nothing.
"""

import contextlib
import http.client
import ipaddress
import socket
import ssl
import urllib.request
from dataclasses import dataclass
from urllib.parse import SplitResult, unquote, urlsplit

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.credentials import basic
from lorafleet_adapters.sources.network.guard import Guard, is_name

_CONNECT_SECONDS = 5.0
_PROXY_SECONDS = 30.0
_REMEDY = "add it to the chart's sources.allowedHosts (the operator's --allow-host)"


@dataclass(frozen=True)
class Upstream:
    """An open connection to a server, or to the proxy that leads to it."""

    socket: socket.socket
    # What a plain request needs if the socket leads to a proxy: a prefix for its path, and headers.
    origin: str = ""
    headers: str = ""


def connect(guard: Guard, host: str, port: int, tunnel: bool) -> Upstream:
    """Connects to a host if the guard permits it. `tunnel` is for TLS.

    Raises an `OSError`, or a `Refusal` whose message is to follow the source's name.
    """
    if guard.is_outside_confinement(host, port):
        message = f"redirects to {_joined(host, port)}, which must not get its session token."
        raise Refusal(Reason.SOURCE_FORBIDDEN, f"{message} Set that as the endpoint.")
    proxy = _proxy_for(host, port, tunnel)
    by_name = proxy and guard.lists(host, port)
    *others, last = [host] if by_name else _permitted(guard, host, port, bool(proxy))
    for address in others:
        with contextlib.suppress(OSError):
            return _connect_to(address, port, proxy, tunnel)
    return _connect_to(last, port, proxy, tunnel)


def _permitted(guard: Guard, host: str, port: int, proxied: bool) -> list[str]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        note = f". If only the proxy knows it, {_REMEDY}" if proxied else ""
        message = f"could not be reached: the host name {host} is not known{note}."
        raise Refusal(Reason.SOURCE_UNAVAILABLE, message) from None
    # IPv4 first: where IPv6 is broken it is silent, and the client would give up meanwhile.
    addresses = sorted((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)
    if permitted := [address for address in addresses if guard.permits(host, port, address)]:
        return permitted[:4]
    message = f"leads to {_joined(host, port)}, which is not a public address."
    raise Refusal(Reason.SOURCE_FORBIDDEN, f"{message} To allow that, {_REMEDY}.")


def _connect_to(address: str, port: int, proxy: SplitResult | None, tunnel: bool) -> Upstream:
    if proxy is None:
        return Upstream(socket.create_connection((address, port), _CONNECT_SECONDS))
    login = basic(unquote(proxy.username or ""), unquote(proxy.password or ""))
    headers = f"Proxy-Authorization: {login}\r\n" if proxy.username else ""
    target, secure = _joined(address, port), proxy.scheme == "https"
    with contextlib.ExitStack() as on_failure:
        place = proxy.hostname, proxy.port or (443 if secure else 80)
        sock = on_failure.enter_context(socket.create_connection(place, _PROXY_SECONDS))
        if secure:
            sock = ssl.create_default_context().wrap_socket(sock, server_hostname=proxy.hostname)
            on_failure.enter_context(sock)
        if tunnel:
            sock.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{headers}\r\n".encode())
            with http.client.HTTPResponse(sock, method="CONNECT") as answer:
                answer.begin()
            if answer.status != 200:
                message = f"could not be reached: the proxy gave HTTP {answer.status} for {target}."
                raise Refusal(
                    Reason.SOURCE_UNAVAILABLE, f"{message} If it needs a name, {_REMEDY}."
                )
        on_failure.pop_all()
    return Upstream(sock, f"http://{target}", headers)


def _proxy_for(host: str, port: int, tunnel: bool) -> SplitResult | None:
    proxies = urllib.request.getproxies_environment()
    url = proxies.get("https" if tunnel else "http") or proxies.get("all")
    if not url or any(_exempts(entry, host, port) for entry in proxies.get("no", "").split(",")):
        return None
    with contextlib.suppress(ValueError):
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        if proxy.scheme in ("http", "https") and proxy.hostname and proxy.port != 0:
            return proxy
    message = "could not be reached: the proxy is not a URL like http://host:3128."
    raise Refusal(Reason.SOURCE_UNAVAILABLE, message)


def _exempts(entry: str, host: str, port: int) -> bool:
    entry = entry.strip().lower()
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    domain = f".{entry.lstrip('*.')}"
    names = (f".{host}", f".{host}:{port}")
    matches = any(name.endswith(domain) if is_name(host) else name == domain for name in names)
    return entry == "*" or (bool(entry) and matches)


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
