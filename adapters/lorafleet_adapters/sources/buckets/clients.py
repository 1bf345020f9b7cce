"""Clients for S3, Google Cloud Storage and Azure Blob Storage, from a URI and its settings.

obstore adds whatever it finds in the environment to what it is given. So each way of signing
here is stated in the form that takes precedence over the environment's.
"""

import functools
import json
import os
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.buckets import identity
from lorafleet_adapters.sources.credentials import (
    CA,
    Keys,
    Settings,
    endpoint_in,
    forbidden,
    word_in,
)
from lorafleet_adapters.sources.location import redacted
from lorafleet_adapters.sources.network import transport
from lorafleet_adapters.sources.network.guard import Guard
from lorafleet_adapters.sources.network.proxy import Gate

Client = S3Store | GCSStore | AzureStore
Config = dict[str, str]

CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "GOOGLE_SERVICE_ACCOUNT_KEY",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
}
_ANONYMOUS = {"skip_signature": "true"}
_SIGNED = {"skip_signature": "false"}  # with no more than this, by the workload's identity
_SKIP = {"s3": "AWS_SKIP_SIGNATURE", "gs": "GOOGLE_SKIP_SIGNATURE", "az": "AZURE_SKIP_SIGNATURE"}
_SIGNS_OF_IDENTITY = {
    "s3": ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS",),
    "az": ("AZURE_FEDERATED_TOKEN_FILE",),
}
_S3_ENDPOINT = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AWS_ENDPOINT_URL")
_S3_REGION = ("AWS_REGION", "AWS_DEFAULT_REGION")
_S3_VIRTUAL_HOSTS = "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"
_GCS_ENDPOINT = "GOOGLE_BASE_URL"
_GOOGLE_TYPE = re.compile(
    r'"type"\s*:\s*"((?:impersonated_)?service_account|authorized_user|external_account\w{0,20})"'
)
_AZURE_ACCOUNT = ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
_AZURE_ENDPOINT = "AZURE_STORAGE_ENDPOINT"
_AZURE_ENCRYPTION = ("AZURE_STORAGE_ENCRYPTION_KEY", "AZURE_ENCRYPTION_KEY")
_ENDPOINTS = {"s3": _S3_ENDPOINT, "gs": (_GCS_ENDPOINT,), "az": (_AZURE_ENDPOINT,)}
_SETTINGS = _ENDPOINTS | {"az": (*_AZURE_ACCOUNT, _AZURE_ENDPOINT)}


@dataclass(frozen=True)
class Place:
    scheme: str
    bucket: str
    prefix: str

    @classmethod
    def parse(cls, uri: str) -> "Place":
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
    """The ways in which a bucket may be opened."""

    def __init__(self, place: Place, settings: Settings, guard: Guard | None = None) -> None:
        scheme = place.scheme
        locate, sign = {"s3": (_s3, _s3_key), "gs": (_gcs, _gcs_key), "az": (_azure, _azure_key)}[
            scheme
        ]
        key = next(filter(None, map(sign, settings.credentials)), None)
        if key is None:
            settings.require_any(scheme, CREDENTIALS[scheme], *_SETTINGS[scheme], _SKIP[scheme], CA)
        self.location = locate(settings)
        operators = [Keys(_connection_string(keys) | keys.values) for keys in settings.operators]
        self.guard = guard and guard.allowing([endpoint_in(operators, *_ENDPOINTS[scheme])])
        own = [Keys(_connection_string(settings.own) | settings.own.values)] if settings.own else []
        self._own_endpoint = endpoint_in(own, *_ENDPOINTS[scheme]) is not None
        self._place = place
        self._authorities = settings.authorities()
        skip = next(filter(None, (keys.text(_SKIP[scheme]) for keys in settings.credentials)), "")
        if skip.lower() in ("true", "1") or (key is None and not settings.ambient):
            self.to_write, self.to_read = _ANONYMOUS, [_ANONYMOUS]
            return
        self.to_write = signed = _SIGNED | (key or {})
        if not settings.ambient:
            self.to_read = [signed]
        elif key or any(map(os.environ.get, _SIGNS_OF_IDENTITY[scheme])):
            self.to_read = [signed, _ANONYMOUS]  # a public bucket may refuse a stranger's key
        else:
            self.to_read = [_ANONYMOUS, signed]  # off a cloud, asking for an identity is slow

    def client(self, way: Config) -> tuple[Client, Gate | None]:
        """A guarded client works for as long as its gate is kept."""
        config = frozenset((self.location | way).items())
        what = self._place.scheme, self._place.bucket, config, self._authorities
        if (guard := self._guard_for(way)) and self._own_endpoint:  # which may be anyone's server
            gate = Gate(guard, metered=True)
            return _client(*what, gate), gate
        return _shared_client(*what, guard, frozenset(os.environ.items()))

    def _guard_for(self, way: Config) -> Guard | None:
        if self.guard is None:
            return None
        scheme, as_workload = self._place.scheme, way == _SIGNED  # never to an object's endpoint
        services = identity.services(scheme, self.location.get("region")) if as_workload else []
        guard = self.guard.allowing(services)
        if scheme == "s3" and (as_workload or "token" in way):  # obstore keeps it on a redirect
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
) -> tuple[Client, Gate | None]:
    """Cached, so that polls share connections and an identity's token."""
    gate = Gate(guard) if guard else None
    return _client(scheme, bucket, pairs, authorities, gate), gate


def _client(
    scheme: str,
    bucket: str,
    pairs: frozenset[tuple[str, str]],
    authorities: str | None,
    gate: Gate | None,
) -> Client:
    config: Any = dict(pairs)
    options: Any = {
        "allow_http": True,  # only an endpoint that says http:// is one
        "read_timeout": timedelta(seconds=transport.IDLE_SECONDS),
        "timeout": timedelta(days=1),
    } | ({"root_certificate": authorities} if authorities else {})
    if gate:
        options |= {"proxy_url": gate.proxy_url, "proxy_excludes": ""}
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
    kind: Any = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme]
    client: Client = kind(bucket, **common)
    return client


def _s3(settings: Settings) -> Config:
    config = {"region": _label(settings.layers, *_S3_REGION) or "us-east-1"}
    config["disable_bulk_delete"] = "true"  # which some stores lack, and one key does not need
    if endpoint := endpoint_in(settings.layers, *_S3_ENDPOINT):
        config["aws_endpoint_url_s3"] = endpoint
    if style := word_in(settings.layers, _S3_VIRTUAL_HOSTS):
        config["virtual_hosted_style_request"] = style
    if not settings.ambient:  # displaces the environment's sse-c, and adds nothing to a read
        config["server_side_encryption"] = "AES256"
    return config


def _s3_key(keys: Keys) -> Config | None:
    name, secret = keys.word("AWS_ACCESS_KEY_ID"), keys.text("AWS_SECRET_ACCESS_KEY")
    if not (name or secret):
        return None
    if not (name and secret):
        raise forbidden(f"only one of {CREDENTIALS['s3']} is set.")
    token = keys.word("AWS_SESSION_TOKEN")
    return {"access_key_id": name, "secret_access_key": secret} | (
        {"token": token} if token else {}
    )


def _gcs(settings: Settings) -> Config:
    if settings.own and os.environ.get("GOOGLE_BEARER_TOKEN"):  # nothing takes precedence over it
        message = "GOOGLE_BEARER_TOKEN would be sent in place of the Secret's key. Unset it."
        raise Refusal(Reason.SOURCE_FORBIDDEN, message)
    endpoint = endpoint_in(settings.layers, _GCS_ENDPOINT)
    return {"base_url": endpoint} if endpoint else {}


def _gcs_key(keys: Keys) -> Config | None:
    """`--from-file` names the key after the file, so a key file is known by its content."""
    texts = [keys.text(name) or "" for name in keys.values]
    by_type = {kind[1]: text for text in reversed(texts) if (kind := _GOOGLE_TYPE.search(text))}
    text = keys.text(CREDENTIALS["gs"]) or by_type.get("service_account")
    if not (text := text or next(iter(by_type.values()), None)):
        return None
    if (kind := _GOOGLE_TYPE.search(text)) and kind[1] != "service_account":
        raise unusable_google_login("the Secret", kind[1])
    try:
        key = json.loads(text, strict=False)  # `echo` turns the key's \n into line breaks
        fields = {name: key[name] for name in ("private_key", "private_key_id", "client_email")}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise forbidden(f"{CREDENTIALS['gs']} is not a service account's JSON key.") from None
    return {"service_account_key": json.dumps(fields)}


def unusable_google_login(where: str, kind: str) -> Refusal:
    federation = " (workload identity federation)" if kind.startswith("external") else ""
    return Refusal(
        Reason.SOURCE_FORBIDDEN,
        f"{where} has Google credentials of type {kind}{federation}, which lorafleet cannot use. "
        f"Give a service account's key as {CREDENTIALS['gs']}, or use GKE's workload identity.",
    )


def _azure(settings: Settings) -> Config:
    layers = [Keys(_connection_string(keys) | keys.values) for keys in settings.layers]
    account = _label(layers, *_AZURE_ACCOUNT)
    if not account:
        raise forbidden(f"an az:// source needs {_AZURE_ACCOUNT[0]}.")
    # An endpoint is one account's, so another account's is not inherited.
    layers = [keys for keys in layers if keys.text(*_AZURE_ACCOUNT) in (None, account)]
    endpoint = endpoint_in(layers, _AZURE_ENDPOINT) or f"https://{account}.blob.core.windows.net"
    config = {"account_name": account, "endpoint": endpoint}
    if settings.ambient:
        return config
    for name in _AZURE_ENCRYPTION:
        if Keys(os.environ).text(name):  # only another key would displace it
            message = f"the operator's {name} would be sent for this source. Unset it."
            raise Refusal(Reason.SOURCE_FORBIDDEN, message)
    return config | {"use_emulator": "false"}  # which would sign with the environment's key


def _azure_key(keys: Keys) -> Config | None:
    keys = Keys(_connection_string(keys) | keys.values)
    if key := keys.word("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"):
        return {"credential_type": "access_key", "account_key": key}
    if signature := keys.word("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"):
        return {"credential_type": "sas_token", "sas_key": signature}
    if secret := keys.word("AZURE_CLIENT_SECRET"):
        client, tenant = keys.word("AZURE_CLIENT_ID"), keys.word("AZURE_TENANT_ID")
        if not (client and tenant):
            raise forbidden("AZURE_CLIENT_SECRET needs AZURE_CLIENT_ID and AZURE_TENANT_ID.")
        principal = {"client_id": client, "tenant_id": tenant, "client_secret": secret}
        return {"credential_type": "client_secret"} | principal
    return None


def _connection_string(keys: Keys) -> dict[str, str]:
    """The keys that Azure's connection string stands for."""
    pairs = (
        p.partition("=") for p in (keys.text("AZURE_STORAGE_CONNECTION_STRING") or "").split(";")
    )
    parts = {name.strip().lower(): value for name, _, value in pairs}
    account, endpoint = parts.get("accountname"), parts.get("blobendpoint")
    if not endpoint and account and (suffix := parts.get("endpointsuffix")):
        endpoint = f"https://{account}.blob.{suffix}"
    if not account and (host := re.match(r"https?://(\w+)", endpoint or "")):
        account = host[1]
    found = {
        _AZURE_ACCOUNT[0]: account,
        _AZURE_ENDPOINT: endpoint,
        "AZURE_STORAGE_ACCOUNT_KEY": parts.get("accountkey"),
        "AZURE_STORAGE_SAS_TOKEN": parts.get("sharedaccesssignature"),
    }
    return {name: value for name, value in found.items() if value}


def _label(layers: list[Keys], *names: str) -> str | None:
    """A value that becomes part of a host's name."""
    text = word_in(layers, *names)
    if text and not re.fullmatch(r"[\w-]+", text):
        raise forbidden(f"{names[0]} may have only letters, digits and dashes.")
    return text
