"""Object stores against stand-ins: who signs, with what, and what a fault means."""

import asyncio
import base64
import gzip
import json
import subprocess

import pytest
from obstore.store import S3Store

from lorafleet_adapters import limits
from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources.buckets.clients import Access, BucketPath
from lorafleet_adapters.sources.buckets.errors import explained
from lorafleet_adapters.sources.credentials import Keys, Settings, endpoint_in
from lorafleet_adapters.sources.files import CONFIG
from lorafleet_adapters.sources.network.guard import Guard
from lorafleet_adapters.sources.revisions import changed_files
from support.sites import MODIFIED, Site
from support.sources import (
    ADAPTER,
    HIDDEN,
    UNNEEDED,
    WEIGHTS,
    download,
    fetch,
    get_revision,
    refusal,
    within,
)

pytest_plugins = ["support.no_cloud"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("site")]
SCHEMES = ["s3", "gs", "az"]
AWS = {"AWS_ACCESS_KEY_ID": "own", "AWS_SECRET_ACCESS_KEY": HIDDEN}
AZURE_KEY = base64.b64encode(b"key").decode()
LATER = "2099-01-01T00:00:00Z"
TOKEN = json.dumps({"access_token": "pod", "expires_in": 3600, "expires_on": "4070908800"}).encode()
ROLE = {"AccessKeyId": "pod", "SecretAccessKey": "s", "Token": "t", "Expiration": LATER}


@pytest.fixture(scope="module")
def google_key():
    pem = subprocess.run(["openssl", "genrsa", "2048"], capture_output=True, text=True).stdout
    key = {"private_key": pem, "private_key_id": "1", "client_email": "own@acme.example"}
    return json.dumps({"type": "service_account"} | key, indent=2)


def private(site, identity):
    """Denies a request that is not signed. `identity` answers those that ask for credentials."""
    site.put("/ml1/sql", ADAPTER)

    def intercept(request):
        if not request.path.startswith("/ml1"):
            return identity(request)
        if "Authorization" not in request.headers:
            return (404 if "restype" in request.query else 403), {}, b""
        return None

    site.intercept = intercept


def signature(site):
    return site.requests[-1].headers["Authorization"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_public_bucket_is_listed_by_pages_and_asks_for_no_identity(site, scheme):
    site.put("/ml1/run", within("checkpoint-9", ADAPTER | UNNEEDED) | {"a.log": b""})
    site.put("/ml1/run-2", ADAPTER)
    found, served = fetch(f"{scheme}://ml1/run/")
    assert found == ADAPTER and site.files_read() == list(ADAPTER)
    assert all(request.path.startswith("/ml1") for request in site.requests)
    site.put("/ml1/run/checkpoint-9", {"optimizer.pt": b"later"})
    assert get_revision(f"{scheme}://ml1", subfolder="run/checkpoint-9") == served
    site.put("/ml1/run/checkpoint-9", {CONFIG: b'{"r": 8}'})
    assert changed_files(served, get_revision(f"{scheme}://ml1/run")) == {CONFIG}


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_objects_of_two_uploads_are_never_mixed(site, name):
    site.put("/ml1/sql", ADAPTER)
    site.intercept = lambda r: r.path.endswith(WEIGHTS) and site.put("/ml1/sql", {name: b"new"})
    assert refusal("s3://ml1/sql").startswith("SourceUnavailable: s3://ml1/sql changed")


def test_a_prefix_with_too_many_or_unsafe_keys_is_refused(site, monkeypatch):
    site.put("/ml1/odd", within("../..", ADAPTER))
    assert refusal("s3://ml1/odd").startswith("InvalidAdapter")
    monkeypatch.setenv(limits.VARIABLE, "files=2")
    site.put("/ml1/all", within("sql", ADAPTER))
    assert refusal("s3://ml1/all").startswith("TooLarge")


def test_a_secret_is_used_alone_whatever_the_operator_has(site, monkeypatch, google_key):
    operators = {
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "operator"),
        "AWS_SESSION_TOKEN": "operator",
        "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
        "GOOGLE_SERVICE_ACCOUNT_KEY": google_key.replace("own@", "operator@"),
    }
    for name, value in operators.items():
        monkeypatch.setenv(name, value)
    site.put("/ml1/sql", ADAPTER)

    saved = {name.lower(): f'\ufeff"{value}"\r\n' for name, value in AWS.items()}
    download("s3://ml1/sql", secret=saved, defaults=operators)
    assert "Credential=own/" in signature(site)
    assert "X-Amz-Security-Token" not in site.requests[-1].headers
    download("gs://ml1/sql", secret={"key.json": f"\ufeff{google_key}\n"}, defaults=operators)
    assert b'"own@' in base64.urlsafe_b64decode(signature(site).split(".")[1] + "==")
    download("az://ml1/sql", secret={"AZURE_STORAGE_SAS_TOKEN": "?sig=a%2Bb"}, defaults=operators)
    assert (signature(site), site.requests[-1].query["sig"]) == (None, "a+b")

    with Site() as theirs:
        theirs.put("/ml1/sql", ADAPTER)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", site.url)
        names = ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT")
        for scheme, name in zip(SCHEMES, names, strict=True):
            download(f"{scheme}://ml1/sql", secret={name: theirs.url}, defaults=operators)
        assert theirs.authorizations() == {None} and len(theirs.files_read()) == 3 * len(ADAPTER)


def test_the_default_secret_lies_over_the_environment(site, monkeypatch):
    for name in AWS:
        monkeypatch.setenv(name, "environment")
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    site.put("/ml1/sql", ADAPTER)
    download("s3://ml1/sql")
    assert "Credential=environment/" in signature(site)
    download("s3://ml1/sql", defaults=AWS | {"AWS_SESSION_TOKEN": "brief\n", "AWS_REGION": ""})
    assert "Credential=own/" in signature(site) and "/eu-west-3/" in signature(site)
    assert site.requests[-1].headers["X-Amz-Security-Token"] == "brief"


def test_a_public_bucket_that_refuses_the_default_key_is_read_without_it(site):
    site.put("/ml1/sql", ADAPTER)
    site.intercept = lambda request: "Authorization" in request.headers and (403, {}, b"")
    assert download("s3://ml1/sql", defaults=AWS)[0] == ADAPTER
    assert refusal("s3://ml1/sql", secret=AWS).startswith("SourceForbidden")
    site.intercept = lambda request: (403 if "Authorization" in request.headers else 400, {}, b"")
    assert refusal("s3://ml1/sql", defaults=AWS).startswith("SourceForbidden")


def test_azure_takes_a_connection_string_and_inherits_no_other_accounts_endpoint(site):
    site.put("/ml1/sql", ADAPTER)
    text = f"AccountName=other;AccountKey={AZURE_KEY};BlobEndpoint={site.url};"
    download("az://ml1/sql", secret={"AZURE_STORAGE_CONNECTION_STRING": text})
    assert signature(site).startswith("SharedKey other:")
    access = Access(BucketPath.parse("az://ml1"), Settings({"AZURE_STORAGE_ACCOUNT": "other"}, {}))
    assert access.location["endpoint"] == "https://other.blob.core.windows.net"


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("guard", [None, Guard()], ids=["open", "guarded"])
def test_a_private_bucket_is_read_as_the_metadata_services_identity(
    site, monkeypatch, scheme, guard
):
    def answer(request):
        role = json.dumps(ROLE).encode() if request.path.endswith("/role") else b"role"
        return 200, {}, role if scheme == "s3" else TOKEN

    private(site, lambda _: (404, {}, b""))
    with Site() as service:
        service.intercept = answer
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", service.url)
        monkeypatch.setenv("AZURE_MSI_ENDPOINT", service.url)
        monkeypatch.setenv("GCE_METADATA_HOST", service.host)
        assert download(f"{scheme}://ml1/sql", guard=guard)[0] == ADAPTER
    assert ("Credential=pod/" if scheme == "s3" else "Bearer pod") in signature(site)


@pytest.mark.parametrize("kind", ["irsa", "eks", "azure"])
@pytest.mark.parametrize("guard", [None, Guard()], ids=["open", "guarded"])
def test_a_projected_token_is_exchanged_once(site, certificate, monkeypatch, tmp_path, kind, guard):
    (token := tmp_path / "token").write_text("projected")
    fields = "".join(f"<{k}>{v}</{k}>" for k, v in (ROLE | {"SessionToken": "t"}).items())
    result = "AssumeRoleWithWebIdentityResult"
    with Site(certificate) as service:
        variables, answer = {
            "irsa": (
                {
                    "AWS_WEB_IDENTITY_TOKEN_FILE": token,
                    "AWS_ROLE_ARN": "role",
                    "AWS_ENDPOINT_URL_STS": service.url,
                },
                f"<R><{result}><Credentials>{fields}</Credentials></{result}></R>".encode(),
            ),
            "eks": (
                {
                    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token,
                    "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{service.url}/v1/credentials",
                },
                json.dumps(ROLE).encode(),
            ),
            "azure": (
                {
                    "AZURE_FEDERATED_TOKEN_FILE": token,
                    "AZURE_CLIENT_ID": "client",
                    "AZURE_TENANT_ID": "tenant",
                    "AZURE_AUTHORITY_HOST": service.url,
                },
                TOKEN,
            ),
        }[kind]
        for name, value in (variables | {"SSL_CERT_FILE": certificate.authority}).items():
            monkeypatch.setenv(name, str(value))
        service.intercept = lambda _: (200, {}, answer)
        private(site, lambda _: (404, {}, b""))
        assert fetch(f"{'az' if kind == 'azure' else 's3'}://ml1/sql", guard=guard)[0] == ADAPTER
        (asked,) = service.requests
    assert "projected" in f"{asked.query} {asked.headers} {asked.body}" and "pod" in signature(site)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("status", "expected"), [(404, "has no identity"), (503, "Unavailable")])
def test_no_identity_is_permanent_and_a_busy_metadata_service_is_not(
    site, scheme, status, expected
):
    private(site, lambda _: (status, {}, b""))
    assert expected in refusal(f"{scheme}://ml1/sql")


@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
def test_a_google_login_that_cannot_be_used_is_named(site, monkeypatch, tmp_path, google_key, kind):
    login = json.dumps({"type": kind, "credential_source": {"file": HIDDEN}})
    for name in ("GOOGLE_SERVICE_ACCOUNT_KEY", "config.json"):
        assert f"of type {kind}" in refusal("gs://ml1/sql", secret={name: login})
    (tmp_path / "login.json").write_text(login)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    found = refusal("gs://ml1/sql")
    assert "GOOGLE_APPLICATION_CREDENTIALS" in found and kind in found and not site.requests
    site.put("/ml1/sql", ADAPTER)
    assert download("gs://ml1/sql", secret={"a.json": login, "b.json": google_key})[0] == ADAPTER


@pytest.mark.parametrize("name", [f"sql/{CONFIG}", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("headers", "body"), [({"ETag": 'W/"a"'}, [b"{}"]), ({}, b"{}"), ({"ETag": 'W/"a"'}, b"{}")]
)
def test_an_object_that_google_unpacks_as_it_sends_is_named(site, name, headers, body):
    site.put("/ml1", within("sql", ADAPTER) | {name: gzip.compress(b"{}")})
    unpacked = 200, headers | {"Last-Modified": MODIFIED}, body
    site.intercept = lambda request: request.path == f"/ml1/{name}" and unpacked
    found = refusal("gs://ml1/sql")
    assert found.startswith("UnsupportedFeature") and "compressed with gzip" in found


def test_a_key_is_deleted_from_a_store_with_no_bulk_delete(site):
    site.intercept = lambda request: (204 if request.method == "DELETE" else 501, {}, b"")
    access = Access(BucketPath.parse("s3://ml1"), Settings(AWS, {}))
    access.client(access.to_write)[0].delete("old")
    assert [(request.method, request.path) for request in site.requests] == [("DELETE", "/ml1/old")]


def test_a_bucket_in_another_region_is_found(site):
    site.put("/ml1/sql", ADAPTER)
    moved = 301, {"X-Amz-Bucket-Region": "eu-north-1"}, b""
    site.intercept = lambda r: "/eu-north-1/" not in r.headers.get("Authorization", "") and moved
    assert fetch("s3://ml1/sql", secret=AWS, guard=Guard())[0] == ADAPTER


def test_a_store_that_asks_to_slow_down_is_asked_again(site):
    site.put("/ml1/sql", ADAPTER)
    answers = [(503, {}, b"<Error><Code>SlowDown</Code></Error>"), (429, {}, b"")]
    site.intercept = lambda _: answers and answers.pop()
    assert download("s3://ml1/sql")[0] == ADAPTER


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (404, "ContainerNotFound", "SourceNotFound"),
        (403, "AuthenticationFailed", "SourceForbidden: access to az://ml1/sql is denied (Auth"),
        (400, "ExpiredToken", "SourceForbidden"),
        (500, "InternalError", "SourceUnavailable"),
    ],
)
def test_a_fault_has_its_reason_and_shows_no_signature(site, status, code, expected):
    site.intercept = lambda _: (status, {}, f"<Error><Code>{code}</Code></Error>".encode())
    secret = {"AZURE_STORAGE_SAS_TOKEN": f"sig={HIDDEN}"}
    assert refusal("az://ml1/sql", secret=secret).startswith(expected)


@pytest.mark.parametrize(
    ("uri", "secret", "expected"),
    [
        (f"s3://key:{HIDDEN}/x@ml1/sql", AWS, "options go in a Secret"),
        (f"az://ml1/sql?sig={HIDDEN}", AWS, "options go in a Secret"),
        ("s3://ml1/../other", AWS, "bucket/prefix"),
        ("s3://ml1/sql", {"AWS_SECRET_ACCESS_KEY": HIDDEN}, "only one of"),
        ("s3://ml1/sql", AWS | {"AWS_SESSION_TOKEN": f"{HIDDEN}\n2"}, "a line break"),
        ("s3://ml1/sql", AWS | {"AWS_ENDPOINT_URL": f"http://a:{HIDDEN}@127.0.0.1"}, "not a URL"),
        ("s3://ml1/sql", AWS | {"AWS_REGION": "x.example/"}, "only letters"),
        ("s3://ml1/sql", AWS | {"ca.crt": HIDDEN}, "holds no certificate"),
        ("gs://ml1/sql", {"GOOGLE_SERVICE_ACCOUNT_KEY": HIDDEN}, "not a service account"),
        ("az://ml1/sql", {"AZURE_STORAGE_ACCOUNT_KEY": f"{HIDDEN}!"}, "are malformed"),
    ],
)
def test_a_mistake_in_a_uri_or_secret_is_named_before_any_request(site, uri, secret, expected):
    assert expected in refusal(uri, secret=secret) and not site.requests


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("keys", [True, False], ids=["keys", "identity"])
def test_a_source_that_is_not_ambient_is_anonymous(site, monkeypatch, google_key, scheme, keys):
    operators = AWS | {"GOOGLE_SERVICE_ACCOUNT_KEY": google_key, "AWS_SESSION_TOKEN": HIDDEN}
    operators |= {"AZURE_STORAGE_SAS_TOKEN": f"sig={HIDDEN}", "AZURE_STORAGE_TOKEN": HIDDEN}
    operators = operators | {"GOOGLE_BEARER_TOKEN": HIDDEN} if keys else {}
    for name, value in operators.items():
        monkeypatch.setenv(name, value)
    tenant = {"ambient": False, "defaults": operators, "guard": Guard()}
    site.put("/ml1/sql", ADAPTER)
    assert fetch(f"{scheme}://ml1/sql", **tenant)[0] == ADAPTER
    private(site, lambda _: (200, {}, TOKEN))
    assert refusal(f"{scheme}://ml1/sql", **tenant).startswith("Source")
    assert site.authorizations() == {None}
    for request in site.requests:
        assert request.path.startswith("/ml1") and HIDDEN not in f"{request.query}{request.headers}"


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("own", [False, True], ids=["none", "keyless"])
def test_an_anonymous_source_has_the_default_secrets_settings_and_none_of_its_keys(
    site, certificate, google_key, scheme, own
):
    keyless = {f"{cloud}_SKIP_SIGNATURE": "0" for cloud in ("AWS", "GOOGLE", "AZURE")}
    secret = keyless if own else None
    with Site(certificate) as default:
        defaults = AWS | {
            **dict.fromkeys(("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL"), default.url),
            **dict.fromkeys(("AWS_SESSION_TOKEN", "AZURE_CLIENT_SECRET"), HIDDEN),
            "key.json": google_key,
            "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=acme;AccountKey={AZURE_KEY};"
            f"SharedAccessSignature=sig={HIDDEN};BlobEndpoint={default.url}",
            "ca.crt": certificate.authority.read_text(),
        }
        source = {"secret": secret, "defaults": defaults, "ambient": False, "guard": Guard()}
        default.put("/ml1/sql", ADAPTER)
        assert download(f"{scheme}://ml1/sql", **source)[0] == ADAPTER
        default.intercept = lambda _: (403, {}, b"")
        assert refusal(f"{scheme}://ml1/sql", **source).startswith("SourceForbidden")
    assert default.authorizations() == {None} and not site.requests
    assert not any(HIDDEN in f"{request.query}{request.headers}" for request in default.requests)


def test_the_operators_s3_encryption_key_serves_only_its_own_sources(site, monkeypatch):
    def sent(**source):
        site.requests.clear()
        assert download("s3://ml1/sql", **source)[0] == ADAPTER
        return any("encryption" in str(request.headers).lower() for request in site.requests)

    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "sse-c")
    monkeypatch.setenv("AWS_SSE_CUSTOMER_KEY_BASE64", base64.b64encode(bytes(32)).decode())
    site.put("/ml1/sql", ADAPTER)
    assert sent(defaults=AWS) and not sent(defaults=AWS, ambient=False)
    assert not sent(secret=AWS | {"AWS_ENDPOINT_URL": site.url})
    assert not sent(secret={"AWS_ENDPOINT_URL": site.url})


@pytest.mark.parametrize(
    ("scheme", "name", "source"),
    [
        ("az", "AZURE_STORAGE_ENCRYPTION_KEY", {"ambient": False}),
        ("az", "AZURE_ENCRYPTION_KEY", {"secret": {"AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY}}),
        ("gs", "GOOGLE_BEARER_TOKEN", {"secret": {"GOOGLE_SKIP_SIGNATURE": "false"}}),
    ],
)
def test_a_key_that_nothing_displaces_refuses_the_source(site, monkeypatch, scheme, name, source):
    monkeypatch.setenv(name, HIDDEN)
    assert f"{name} would be sent" in refusal(f"{scheme}://ml1/sql", **source)
    assert not site.requests


def test_azures_emulator_setting_lends_no_key(site, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_USE_EMULATOR", "true")
    monkeypatch.setenv("AZURITE_BLOB_STORAGE_URL", site.url)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY)
    site.put("/ml1/sql", ADAPTER)
    assert download("az://ml1/sql", secret={"AZURE_STORAGE_SAS_TOKEN": "sig=a"})[0] == ADAPTER
    assert site.authorizations() == {None}


def test_an_endpoints_host_is_a_name_or_an_address():
    def endpoint(host):
        return endpoint_in([Keys({"URL": f"http://{host}:9000/a"})], "URL")

    assert all(map(endpoint, ("127.0.0.1", "[::1]", "[::ffff:127.0.0.1]", "My_s3", "1.ml.svc.")))
    numbers = ("127.0.0.999", "127.0.0.1.1", "127.0.0.09", "s3.1", "s3.0x1", "4294967296")
    for host in (*numbers, "", "a..b", "a%b", "*.svc", "[::1%25lo]", "[::1]x", "[v1.a]", "a:1"):
        with pytest.raises(Refusal, match="not a URL"):
            endpoint(host)


@pytest.mark.parametrize("awaited", [False, True])
def test_a_panic_of_the_client_is_a_refusal(awaited):
    async def head():
        await store.head_async("a")

    store = S3Store("ml1", endpoint="http://127.0.0.1:99999", skip_signature=True)
    with (
        pytest.raises(Refusal, match="cannot use the endpoint"),
        explained(BucketPath("s3", "ml1", "")),
    ):
        asyncio.run(head()) if awaited else store.head("a")
    with pytest.raises(asyncio.CancelledError), explained(BucketPath("s3", "ml1", "")):
        raise asyncio.CancelledError


def test_a_secret_cannot_name_a_local_file_or_ask_for_the_identity(site, google_key, tmp_path):
    (file := tmp_path / "key.json").write_text(google_key)
    files = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_SERVICE_ACCOUNT")
    files += ("GOOGLE_APPLICATION_CREDENTIALS", "AZURE_FEDERATED_TOKEN_FILE")
    secret = dict.fromkeys(files, str(file)) | {"AZURE_CREDENTIAL_TYPE": "managed_identity"}
    secret |= {f"{cloud}_SKIP_SIGNATURE": "false" for cloud in ("AWS", "GOOGLE", "AZURE")}
    private(site, lambda _: (200, {}, TOKEN))
    for scheme in SCHEMES:
        assert refusal(f"{scheme}://ml1/sql", secret=secret, ambient=False).startswith("Source")
    assert site.authorizations() == {None} and all(r.path == "/ml1" for r in site.requests)
    assert download("s3://ml1/sql", secret=AWS, ambient=False)[0] == ADAPTER


@pytest.mark.parametrize(("status", "of_a_file"), [(200, False), (400, False), (400, True)])
def test_an_objects_own_endpoint_cannot_fill_memory_with_a_listing_or_an_error(
    site, monkeypatch, status, of_a_file
):
    def flood():
        for _ in range(200):
            sent.append(1)
            yield b" " * (1 << 20)

    monkeypatch.setenv(limits.VARIABLE, "headerBytes=16Mi")
    site.put("/ml1/sql", large := ADAPTER | {WEIGHTS: bytes(40 << 20)})
    sent, source = [], {"secret": {"AWS_ENDPOINT_URL": site.url}, "guard": Guard()}
    assert download("s3://ml1/sql", **source)[0] == large
    site.intercept = lambda r: r.path.endswith(WEIGHTS) == of_a_file and (status, {}, flood())
    expected = "TooLarge: s3://ml1/sql sends a listing" if status == 200 else "HTTP 400"
    assert expected in refusal("s3://ml1/sql", **source) and len(sent) < 100
