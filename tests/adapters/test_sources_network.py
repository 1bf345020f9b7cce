"""What the chart sets in the operator's environment holds for every client."""

import contextlib
import threading

import huggingface_hub
import pytest

from lorafleet_adapters.sources import transport
from lorafleet_adapters.sources.files import CONFIG
from support.hub import Hub
from support.registry import push_files
from support.sites import Site
from support.sources import ADAPTER, HIDDEN, download, refusal, written

pytest_plugins = ["support.no_cloud"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("site")]
SCHEMES = ["hf", "s3", "gs", "az", "https", "oci"]


@pytest.fixture
def serving(monkeypatch, tmp_path):
    """Starts a server with the adapter, makes it the default endpoint, and gives the URI."""
    with contextlib.ExitStack() as stack:

        def start(scheme, certificate=None):
            server = stack.enter_context((Hub if scheme == "hf" else Site)(certificate))
            for name in ("HF_ENDPOINT", "AWS_ENDPOINT_URL", "GOOGLE_BASE_URL"):
                monkeypatch.setenv(name, server.url)
            monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", server.url)
            server.put("/acme/sql", ADAPTER)
            if scheme == "hf":
                server.publish("acme/sql", written(tmp_path / "repo", ADAPTER))
            others = {"https": f"{server.url}/acme/sql", "oci": push_files(server, ADAPTER)}
            return server, others.get(scheme, f"{scheme}://acme/sql")

        yield start


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "HTTPS_PROXY"])
def test_the_proxy_and_the_bundle_are_used(
    site, serving, certificate, monkeypatch, scheme, variable
):
    server, uri = serving(scheme, certificate if variable == "HTTPS_PROXY" else None)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.authority))
    monkeypatch.delenv("HTTP_PROXY" if variable == "HTTPS_PROXY" else "HTTPS_PROXY")
    monkeypatch.setenv("NO_PROXY", ".svc,10.0.0.0/8,127.0.0.1")
    assert download(uri)[0] == ADAPTER and not site.proxy.requests
    monkeypatch.setenv("NO_PROXY", ".svc,10.0.0.0/8")
    huggingface_hub.close_session()
    server.requests.clear()
    assert download(uri)[0] == ADAPTER
    assert site.proxy.requests == [server.host] * len(server.requests)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_private_authority_is_trusted_only_when_given(serving, certificate, scheme):
    _, uri = serving(scheme, certificate)
    assert "certificate is not trusted" in refusal(uri)
    if scheme != "hf":
        saved = "\ufeff" + certificate.authority.read_text().replace("\n", "\r\n")
        assert download(uri, secret={"ca.crt": saved})[0] == ADAPTER
        assert download(uri, defaults={"ca.crt": saved})[0] == ADAPTER


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_secret_with_no_key_for_the_scheme_is_refused(serving, scheme):
    server, uri = serving(scheme)
    found = refusal(uri, secret={"token": HIDDEN})
    assert found.startswith("SourceForbidden: the Secret has no key") and not server.requests


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_server_that_falls_silent_in_a_file_is_given_up(serving, monkeypatch, scheme):
    monkeypatch.setattr(transport, "IDLE_SECONDS", 0.2)
    server, uri = serving(scheme)
    gate = threading.Event()

    def stalling(data):
        yield data[:1]
        gate.wait(60)

    def intercept(request):
        status, headers, body = server.serve(request)
        if body == ADAPTER[CONFIG]:
            return status, headers | {"Content-Length": len(body)}, stalling(body)
        return status, headers, body

    server.intercept = intercept
    assert "stopped answering" in refusal(uri)
    gate.set()
