"""Decides which addresses a source may lead to, against server-side request forgery."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from urllib.parse import urlsplit

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
Host = tuple[str, int | None]  # a name or `*.domain`, and its port if only one is meant

# The machine itself, and where clouds hand out its credentials.
_LOCAL = [
    *map(ip_network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "::/127", "fe80::/10")),
    *map(ip_network, ("fd00:ec2::/32", "fd20:ce::254", "100.100.100.200", "168.63.129.16")),
]
# `ipaddress` calls these public. The last is where GKE puts Services.
_INTERNAL = [*map(ip_network, ("192.0.0.0/24", "224.0.0.0/4", "34.118.224.0/20"))]
_UNICAST, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
_HOST = re.compile(r"((?:\*\.)?[\w-]+(?:\.[\w-]+)*\.?|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?", re.ASCII)


@dataclass(frozen=True)
class Guard:
    """A policy that permits public addresses, and the private hosts and networks that it lists."""

    hosts: frozenset[Host] = frozenset()
    networks: tuple[Network, ...] = ()
    cluster: tuple[Network, ...] = ()  # internal, though they look public
    only: frozenset[Host] | None = None  # for a client whose credentials would follow a redirect

    @classmethod
    def parse(cls, allowed: Iterable[str], cluster: Iterable[str] = ()) -> "Guard":
        """Reads the values of `--allow-host` and `--cluster-network`, or raises `ValueError`."""
        hosts, networks = set(), []
        for entry in allowed:
            with contextlib.suppress(ValueError):
                networks.append(ip_network(entry))
                continue
            if not (parts := _HOST.fullmatch(entry.lower())):
                forms = "host, host:port, *.domain, an address, or a network like 10.1.0.0/16"
                raise ValueError(f"{entry!r} is not one of {forms}")
            hosts.add((parts[1].strip("[]"), int(parts[2]) if parts[2] else None))
        return cls(frozenset(hosts), tuple(networks), tuple(map(ip_network, cluster)))

    def allowing(self, urls: Iterable[str | None]) -> "Guard":
        """A copy that also permits these URLs' hosts."""
        return replace(self, hosts=self.hosts | _hosts_of(urls))

    def confined_to(self, urls: Iterable[str | None]) -> "Guard":
        """A copy that permits no hosts but these URLs'."""
        return replace(self, only=_hosts_of(urls))

    def is_outside_confinement(self, host: str, port: int) -> bool:
        """Whether `confined_to` has ruled this host out."""
        return self.only is not None and not _among(self.only, host, port)

    def lists(self, host: str, port: int) -> bool:
        """Whether the host is permitted by name."""
        return _among(self.hosts, host, port)

    def permits(self, host: str, port: int, address: str) -> bool:
        """Whether to connect to this address, which the host's name has resolved to."""
        found = _unwrapped(ipaddress.ip_address(address))
        if not host.startswith("*") and self.hosts & {(host, port), (host, None)}:
            return True
        # These need an entry of their own: a wide network holds them by accident, and a name
        # in a listed domain can be pointed at them.
        if _within(found, _LOCAL):
            return _within(found, filter(_is_local, self.networks))
        if _within(found, self.networks):
            return True
        public = found.is_global and (found.version == 4 or found in _UNICAST)
        internal = not public or _within(found, (*_INTERNAL, *self.cluster))
        return not internal or self.lists(host, port)


def is_name(host: str) -> bool:
    """Whether it is a DNS name: no pattern, and nothing that a resolver may read as an address."""
    labels = re.fullmatch(r"(?:[\w-]+\.)*([\w-]+)\.?", host, re.ASCII)
    return labels is not None and not re.fullmatch(r"(?i)[0-9]+|0x[0-9a-f]*", labels[1])


def _among(hosts: frozenset[Host], host: str, port: int) -> bool:
    return any(
        is_name(host) and host.endswith(name[1:]) if name[0] == "*" else host == name
        for name, only in hosts
        if only in (None, port)
    )


def _is_local(network: Network) -> bool:
    return any(network[0] in own and network[-1] in own for own in _LOCAL)


def _hosts_of(urls: Iterable[str | None]) -> frozenset[Host]:
    hosts: set[Host] = set()
    for url in filter(None, urls):
        with contextlib.suppress(ValueError):  # its client will say what is wrong with it
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.hostname:
                hosts.add((parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)))
    return frozenset(hosts)


def _within(address: Address, networks: Iterable[Network]) -> bool:
    return any(address in network for network in networks)


def _unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
