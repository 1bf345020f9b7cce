"""What the chart sets holds for every client. Each address that is refused is the test's own."""

import contextlib
import socket
import threading
import time
import weakref

import httpx
import pytest

from lorafleet_adapters import limits
from lorafleet_adapters.sources.credentials import basic
from lorafleet_adapters.sources.files import CONFIG
from lorafleet_adapters.sources.network import transport
from lorafleet_adapters.sources.network.guard import Guard
from lorafleet_adapters.sources.network.proxy import GuardProxy
from support.hub import Hub
from support.processes import eventually, free_port
from support.registry import push_files
from support.sites import Proxy, Site
from support.sources import ADAPTER, HIDDEN, WEIGHTS, download, refusal, written, zipped

pytest_plugins = ["support.no_cloud"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("site")]
SCHEMES = ["hf", "s3", "gs", "az", "https", "oci"]
ENDPOINTS = ["HF_ENDPOINT", "AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"]


@pytest.fixture
def serving(monkeypatch, tmp_path):
    """Starts a server with the adapter, makes it the default endpoint, and gives the URI."""
    with contextlib.ExitStack() as stack:

        def start(scheme, certificate=None):
            server = stack.enter_context((Hub if scheme == "hf" else Site)(certificate))
            for name in ENDPOINTS:
                monkeypatch.setenv(name, server.url)
            server.put("/acme/sql", ADAPTER)
            if scheme == "hf":
                server.publish("acme/sql", written(tmp_path / "repo", ADAPTER))
            others = {"https": f"{server.url}/acme/sql", "oci": push_files(server, ADAPTER)}
            return server, others.get(scheme, f"{scheme}://acme/sql")

        yield start


@contextlib.contextmanager
def redirecting(server):
    """Gives another server, to which this one sends a client for the weights."""
    with Site() as other:
        other.intercept = server.serve
        server.intercept = lambda request: (
            server.serve(request)[2] == ADAPTER[WEIGHTS]
            and (307, {"Location": f"{other.url}{request.path}?sig={HIDDEN}"}, b"")
        )
        yield other


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "HTTPS_PROXY"])
@pytest.mark.parametrize("guard", [None, Guard.parse(["127.0.0.1"])], ids=["open", "guarded"])
def test_the_proxy_and_the_bundle_are_used(
    site, serving, certificate, monkeypatch, scheme, variable, guard
):
    server, uri = serving(scheme, certificate if variable == "HTTPS_PROXY" else None)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.authority))
    monkeypatch.delenv("HTTP_PROXY" if variable == "HTTPS_PROXY" else "HTTPS_PROXY")
    monkeypatch.setenv("NO_PROXY", ".svc,10.0.0.0/8,127.0.0.1")
    assert download(uri, guard=guard)[0] == ADAPTER and not site.proxy.requests
    monkeypatch.setenv("NO_PROXY", ".svc,10.0.0.0/8")
    server.requests.clear()
    assert download(uri, guard=guard)[0] == ADAPTER
    assert site.proxy.requests == [server.host] * len(server.requests)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_private_authority_is_trusted_only_when_given(serving, certificate, scheme):
    _, uri = serving(scheme, certificate)
    assert "certificate is not trusted" in refusal(uri)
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
    release = threading.Event()

    def stalling(data):
        yield data[:1]
        release.wait(60)

    def intercept(request):
        status, headers, body = server.serve(request)
        if body == ADAPTER[CONFIG]:
            return status, headers | {"Content-Length": len(body)}, stalling(body)
        return status, headers, body

    server.intercept = intercept
    assert "stopped answering" in refusal(uri)
    release.set()


@pytest.mark.parametrize(
    ("scheme", "slow"), [*((scheme, ADAPTER[WEIGHTS]) for scheme in SCHEMES), ("s3", b"<List")]
)
def test_a_server_that_drips_is_given_up_and_hung_up_on(serving, monkeypatch, scheme, slow):
    server, uri = serving(scheme)
    guard, ended, sent = Guard.parse([server.host]), threading.Event(), []
    assert download(uri, guard=guard)[0] == ADAPTER

    def dripping(data):
        try:
            for byte in data:
                yield bytes([byte])
                sent.append(byte)
                time.sleep(0.1)
        finally:
            ended.set()

    def intercept(request):
        status, headers, body = server.serve(request)
        if body.startswith(slow):
            return status, headers | {"Content-Length": len(body)}, dripping(body)
        return status, headers, body

    server.intercept = intercept
    monkeypatch.setenv(limits.VARIABLE, "stallSeconds=0.4")
    while not sent:  # on a busy machine, the time can run out before the drip has begun
        found = refusal(uri, guard=guard)
        assert found.startswith("SourceUnavailable") and "less than 1 MiB in 0.4 seconds" in found
    assert ended.wait(30) and len(sent) < len(ADAPTER[WEIGHTS])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("secure", [False, True])
def test_an_objects_own_endpoint_is_reached_only_if_allowed(
    site, serving, certificate, monkeypatch, scheme, secure
):
    server, uri = serving(scheme, certificate if secure else None)
    for name in ENDPOINTS:
        monkeypatch.setenv(name, site.url)
    secret = dict.fromkeys(ENDPOINTS, server.url) | {"ca.crt": certificate.authority.read_text()}
    found = refusal(uri, secret=secret, guard=Guard())
    assert found.startswith("SourceForbidden") and f"leads to {server.host}" in found
    assert "sources.allowedHosts" in found and not server.requests
    assert download(uri, secret=secret, guard=Guard.parse([server.host]))[0] == ADAPTER
    if scheme not in ("https", "oci"):
        assert download(uri, defaults=secret, guard=Guard())[0] == ADAPTER


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_redirect_is_followed_only_if_allowed(serving, scheme):
    server, uri = serving(scheme)
    with redirecting(server) as other:
        found = refusal(uri, guard=Guard.parse([server.host]))
        assert found.startswith("SourceForbidden") and other.host in found and not other.requests
        assert download(uri, guard=Guard.parse([server.host, other.host]))[0] == ADAPTER


def test_a_session_token_follows_no_redirect(serving):
    server, uri = serving("s3")
    key = {"AWS_ACCESS_KEY_ID": "own", "AWS_SECRET_ACCESS_KEY": HIDDEN}
    guard = Guard.parse(["127.0.0.1"])
    with redirecting(server) as other:
        found = refusal(uri, secret=key | {"AWS_SESSION_TOKEN": HIDDEN}, guard=guard)
        assert "must not get its session token" in found and not other.requests
        assert download(uri, secret=key, guard=guard)[0] == ADAPTER


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_an_object_with_a_secret_cannot_be_led_to_the_identity_service(
    serving, monkeypatch, scheme
):
    server, uri = serving(scheme)
    with redirecting(server) as service:
        for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT", "GCE_METADATA_HOST"):
            monkeypatch.setenv(name, service.host if "HOST" in name else service.url)
        found = refusal(uri, secret=dict.fromkeys(ENDPOINTS, server.url), guard=Guard())
        assert "not a public address" in found and not service.requests


@pytest.mark.parametrize("proxied", [False, True])
def test_the_address_that_was_checked_is_the_one_connected_to(site, monkeypatch, proxied):
    """Of the name's two addresses, the refused one comes first. Nothing listens there."""
    site.files["/sql.zip"] = zipped(ADAPTER)
    resolve, connect, connected = socket.getaddrinfo, socket.create_connection, []

    def moving(host, *rest, **options):
        addresses = ["127.0.0.2", "127.0.0.1"] if host == "moving.test" else [host]
        return [entry for one in addresses for entry in resolve(one, *rest, **options)]

    def noted(place, *rest, **options):
        connected.append(place[0])
        return connect(place, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", moving)
    monkeypatch.setattr(socket, "create_connection", noted)
    monkeypatch.setenv("NO_PROXY", "" if proxied else ".test")
    uri = f"http://moving.test:{site.server_port}/sql.zip"
    assert download(uri, guard=Guard.parse(["127.0.0.1/32"]))[0] == ADAPTER
    assert set(connected) == {"127.0.0.1"}
    assert set(site.proxy.requests) == ({site.host} if proxied else set())
    assert "not a public address" in refusal(uri, guard=Guard())


def test_a_proxy_may_have_tls_and_a_login(site, serving, certificate, monkeypatch):
    server, uri = serving("https", certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.authority))
    monkeypatch.delenv("NO_PROXY")
    with Proxy(certificate) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"https://me:p%40ss@{proxy.host}")
        assert download(uri, guard=Guard.parse([server.host]))[0] == ADAPTER
        assert proxy.logins == {basic("me", "p@ss")}


def test_a_guard_proxy_that_is_no_longer_kept_stops_listening(site):
    proxy = GuardProxy(Guard.parse([site.host]))
    url = proxy.proxy_url
    assert httpx.get(site.url, proxy=url).status_code == 404
    kept = weakref.ref(proxy)
    del proxy
    eventually(lambda: kept() is None)
    with pytest.raises(httpx.ConnectError):
        httpx.get(site.url, proxy=url)


def test_a_guarded_source_that_is_down_is_a_passing_fault():
    found = refusal(f"http://127.0.0.1:{free_port()}/sql.zip", guard=Guard.parse(["127.0.0.1"]))
    assert found.startswith("SourceUnavailable") and "refused" in found
