"""A plugin for tests of sources: its `site` keeps every client on loopback."""

import os
import re

import huggingface_hub
import pytest

from lorafleet_adapters.sources.network import transport
from support.sites import Certificate, Proxy, Site

_ENDPOINTS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_STS",
    "AWS_METADATA_ENDPOINT",
    "AZURE_AUTHORITY_HOST",
    "AZURE_STORAGE_ENDPOINT",
    "GOOGLE_BASE_URL",
    "HF_ENDPOINT",
)


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("certificate"))


@pytest.fixture
def site(monkeypatch, tmp_path, certificate):
    """A stand-in that is every cloud's endpoint and metadata service, so none is really called."""
    for name in list(os.environ):
        if re.match(r"(?i)AWS_|AZURE_|GOOGLE_|GCE_|IDENTITY_|HF_TOKEN|SSL_CERT_|\w+_proxy$", name):
            monkeypatch.delenv(name)
    monkeypatch.setattr(transport, "FIRST_PAUSE_SECONDS", 0.001)
    # Its telemetry asks the public Hub, whatever endpoint a call is given.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with Site() as server, Proxy() as fence:
        environment = {
            **dict.fromkeys(_ENDPOINTS, server.url),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), server.host),
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), fence.url),
            "NO_PROXY": "127.0.0.1",
            "AZURE_MSI_ENDPOINT": f"{server.url}/metadata/identity/oauth2/token",
            "AZURE_STORAGE_ACCOUNT_NAME": "acme",
            "HOME": str(tmp_path),  # which has no login of gcloud's
            "SSL_CERT_FILE": str(certificate.stranger),
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        huggingface_hub.close_session()  # it reads the environment once
        server.proxy = fence
        yield server
        huggingface_hub.close_session()
    assert not [host for host in fence.requests if not host.startswith("127.0.0.1:")]
