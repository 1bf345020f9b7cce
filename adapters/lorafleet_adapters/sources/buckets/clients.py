"""Makes obstore's clients for a bucket, with the right credentials and behind the address guard."""

import functools
import os
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from lorafleet_adapters.sources.buckets.providers import (
    PROVIDERS,
    Client,
    Config,
    with_connection_string,
)
from lorafleet_adapters.sources.credentials import (
    CA,
    Settings,
    endpoint_in,
)
from lorafleet_adapters.sources.location import redacted
from lorafleet_adapters.sources.network import transport
from lorafleet_adapters.sources.network.guard import Guard
from lorafleet_adapters.sources.network.proxy import GuardProxy

_ANONYMOUS = {"skip_signature": "true"}
_SIGNED = {"skip_signature": "false"}  # with no key beside it, this uses the workload's identity


@dataclass(frozen=True)
class BucketPath:
    """A bucket and a prefix within it."""

    scheme: str
    bucket: str
    prefix: str

    @classmethod
    def parse(cls, uri: str) -> "BucketPath":
        """Reads an `s3://`, `gs://` or `az://` URI, or raises `ValueError`."""
        parts = re.fullmatch(r"(s3|gs|az)://(\w[\w.-]*)(/[^?\0-\x1f\x7f]*)?", uri, re.ASCII)
        names = [name for name in (parts[3] or "").split("/") if name] if parts else []
        if parts is None or {".", ".."} & set(names):
            raise ValueError(
                f"{redacted(uri)} is not s3://, gs:// or az:// and then bucket/prefix. "
                "Credentials and options go in a Secret."
            )
        return cls(parts[1], parts[2], "/".join(names))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")


class Access:
    """How to authenticate to a bucket: `to_write` is one config, and `to_read` those to try."""

    def __init__(self, place: BucketPath, settings: Settings, guard: Guard | None = None) -> None:
        provider = PROVIDERS[place.scheme]
        key = next(filter(None, map(provider.read_key, settings.credentials)), None)
        if key is None:
            others = (*provider.account_keys, *provider.endpoint_keys, provider.anonymous_key, CA)
            settings.require_any(place.scheme, provider.expected_keys, *others)
        self.location = provider.locate(settings)
        operators = [with_connection_string(keys) for keys in settings.operators]
        self.guard = guard and guard.allowing([endpoint_in(operators, *provider.endpoint_keys)])
        own = [with_connection_string(settings.own)] if settings.own else []
        self._own_endpoint = endpoint_in(own, *provider.endpoint_keys) is not None
        self._place = place
        self._authorities = settings.authorities()
        skips = (keys.text(provider.anonymous_key) for keys in settings.credentials)
        skip = next(filter(None, skips), "")
        if skip.lower() in ("true", "1") or (key is None and not settings.ambient):
            self.to_write, self.to_read = _ANONYMOUS, [_ANONYMOUS]
            return
        self.to_write = signed = _SIGNED | (key or {})
        if not settings.ambient:
            self.to_read = [signed]
        elif key or any(map(os.environ.get, provider.identity_variables)):
            self.to_read = [signed, _ANONYMOUS]  # a public bucket may refuse an unknown key
        else:
            self.to_read = [_ANONYMOUS, signed]  # off a cloud, asking for an identity is slow

    def client(self, auth: Config) -> tuple[Client, GuardProxy | None]:
        """A client with that authentication, and its proxy, which must be kept while in use."""
        config = frozenset((self.location | auth).items())
        what = self._place.scheme, self._place.bucket, config, self._authorities
        if (guard := self._guard_for(auth)) and self._own_endpoint:  # which may be anyone's server
            proxy = GuardProxy(guard, metered=True)
            return _client(*what, proxy), proxy
        return _shared_client(*what, guard, frozenset(os.environ.items()))

    def _guard_for(self, auth: Config) -> Guard | None:
        if self.guard is None:
            return None
        scheme, as_workload = self._place.scheme, auth == _SIGNED  # not for an object's endpoint
        region = self.location.get("region")
        services = PROVIDERS[scheme].token_service_urls(region) if as_workload else []
        guard = self.guard.allowing(services)
        if scheme == "s3" and (as_workload or "token" in auth):  # obstore sends it on redirects
            endpoint = self.location.get("aws_endpoint_url_s3", "https://*.amazonaws.com")
            return guard.confined_to([endpoint, *services])
        return guard


@functools.lru_cache(maxsize=64)
def _shared_client(
    scheme: str,
    bucket: str,
    pairs: frozenset[tuple[str, str]],
    authorities: str | None,
    guard: Guard | None,
    _environment: object,
) -> tuple[Client, GuardProxy | None]:
    """Cached, so that polls share connections and an identity's token."""
    proxy = GuardProxy(guard) if guard else None
    return _client(scheme, bucket, pairs, authorities, proxy), proxy


def _client(
    scheme: str,
    bucket: str,
    pairs: frozenset[tuple[str, str]],
    authorities: str | None,
    proxy: GuardProxy | None,
) -> Client:
    config: Any = dict(pairs)
    options: Any = {
        "allow_http": True,  # only an endpoint that says http:// is one
        "read_timeout": timedelta(seconds=transport.IDLE_SECONDS),
        "timeout": timedelta(days=1),
    } | ({"root_certificate": authorities} if authorities else {})
    if proxy:
        options |= {"proxy_url": proxy.proxy_url, "proxy_excludes": ""}
    pause = timedelta(seconds=transport.FIRST_PAUSE_SECONDS)
    retries: Any = {
        "max_retries": transport.RETRIES,
        "retry_timeout": timedelta(seconds=transport.IDLE_SECONDS),
        "backoff": {"init_backoff": pause, "max_backoff": 8 * pause, "base": 2},
    }
    common = {"config": config, "client_options": options, "retry_config": retries}
    if scheme == "s3" and "access_key_id" in config:
        # As plain options, these would be joined by the environment's session token.
        key = {name: config.pop(name, None) for name in ("access_key_id", "secret_access_key")}
        key |= {"token": config.pop("token", None), "expires_at": None}
        common["credential_provider"] = lambda: key
    kind: Any = PROVIDERS[scheme].client
    client: Client = kind(bucket, **common)
    return client
