"""What differs between S3, Google Cloud Storage and Azure: their settings, keys and identities.

obstore adds whatever it finds in the environment to the config that it is given. So each setting
here is stated in the form that takes precedence over the environment's.
"""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from obstore.store import AzureStore, GCSStore, S3Store

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.credentials import Keys, Settings, endpoint_in, forbidden, word_in

Client = S3Store | GCSStore | AzureStore
Config = dict[str, str]  # of an obstore client

_METADATA = "http://169.254.169.254"
_S3_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_GCS_KEY = "GOOGLE_SERVICE_ACCOUNT_KEY"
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


@dataclass(frozen=True, kw_only=True)
class Provider:
    """One cloud's object store."""

    client: type[Client]
    locate: Callable[[Settings], Config]  # gives the endpoint, the region and their like
    read_key: Callable[[Keys], Config | None]
    expected_keys: str  # for messages
    endpoint_keys: tuple[str, ...]
    account_keys: tuple[str, ...] = ()
    anonymous_key: str  # turns signing off
    identity_variables: tuple[str, ...]  # one of these is set if the workload has an identity
    # Where obstore asks for the workload's credentials. No other client may reach these. Public
    # hosts are listed too, since a private cluster gives their names private addresses.
    token_services: tuple[str, ...]
    token_service_variables: tuple[str, ...]

    def token_service_urls(self, region: str | None) -> list[str | None]:
        """The URLs that a client must reach to sign with the workload's identity."""
        regional = region and f"https://sts.{region}.amazonaws.com"
        return [*self.token_services, *map(os.environ.get, self.token_service_variables), regional]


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
        raise forbidden(f"only one of {_S3_KEYS} is set.")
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
    """Finds a key file by its content too, since `--from-file` names the key after the file."""
    texts = [keys.text(name) or "" for name in keys.values]
    by_type = {kind[1]: text for text in reversed(texts) if (kind := _GOOGLE_TYPE.search(text))}
    text = keys.text(_GCS_KEY) or by_type.get("service_account")
    if not (text := text or next(iter(by_type.values()), None)):
        return None
    if (kind := _GOOGLE_TYPE.search(text)) and kind[1] != "service_account":
        raise unusable_google_login("the Secret", kind[1])
    try:
        key = json.loads(text, strict=False)  # `echo` turns the key's \n into line breaks
        fields = {name: key[name] for name in ("private_key", "private_key_id", "client_email")}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise forbidden(f"{_GCS_KEY} is not a service account's JSON key.") from None
    return {"service_account_key": json.dumps(fields)}


def unusable_google_login(where: str, kind: str) -> Refusal:
    """The refusal for Google credentials that are not a service account's key."""
    federation = " (workload identity federation)" if kind.startswith("external") else ""
    return Refusal(
        Reason.SOURCE_FORBIDDEN,
        f"{where} has Google credentials of type {kind}{federation}, which lorafleet cannot use. "
        f"Give a service account's key as {_GCS_KEY}, or use GKE's workload identity.",
    )


def _azure(settings: Settings) -> Config:
    layers = [with_connection_string(keys) for keys in settings.layers]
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
    keys = with_connection_string(keys)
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


def with_connection_string(keys: Keys) -> Keys:
    """The same keys, plus those that an Azure connection string among them stands for."""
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
    return Keys({name: value for name, value in found.items() if value} | keys.values)


def _label(layers: list[Keys], *names: str) -> str | None:
    """A value that becomes part of a host's name."""
    text = word_in(layers, *names)
    if text and not re.fullmatch(r"[\w-]+", text):
        raise forbidden(f"{names[0]} may have only letters, digits and dashes.")
    return text


PROVIDERS = {
    "s3": Provider(
        client=S3Store,
        locate=_s3,
        read_key=_s3_key,
        expected_keys=_S3_KEYS,
        endpoint_keys=_S3_ENDPOINT,
        anonymous_key="AWS_SKIP_SIGNATURE",
        identity_variables=("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
        token_services=(_METADATA, "http://169.254.170.2"),
        token_service_variables=(
            "AWS_METADATA_ENDPOINT",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            "AWS_ENDPOINT_URL_STS",
        ),
    ),
    "gs": Provider(
        client=GCSStore,
        locate=_gcs,
        read_key=_gcs_key,
        expected_keys=_GCS_KEY,
        endpoint_keys=(_GCS_ENDPOINT,),
        anonymous_key="GOOGLE_SKIP_SIGNATURE",
        identity_variables=("GOOGLE_APPLICATION_CREDENTIALS",),
        token_services=(
            _METADATA,
            "http://metadata.google.internal",
            "https://oauth2.googleapis.com",
        ),
        token_service_variables=("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"),
    ),
    "az": Provider(
        client=AzureStore,
        locate=_azure,
        read_key=_azure_key,
        expected_keys=(
            "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN"
        ),
        endpoint_keys=(_AZURE_ENDPOINT,),
        account_keys=_AZURE_ACCOUNT,
        anonymous_key="AZURE_SKIP_SIGNATURE",
        identity_variables=("AZURE_FEDERATED_TOKEN_FILE",),
        token_services=(_METADATA, "https://login.microsoftonline.com"),
        token_service_variables=("AZURE_MSI_ENDPOINT", "IDENTITY_ENDPOINT", "AZURE_AUTHORITY_HOST"),
    ),
}
