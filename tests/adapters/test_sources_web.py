import asyncio
import gzip
import io
import itertools
import logging
import tempfile
import threading
import zipfile

import pytest

from lorafleet_adapters import limits
from lorafleet_adapters.sources import fetching
from lorafleet_adapters.sources.credentials import basic
from lorafleet_adapters.sources.files import CONFIG
from lorafleet_adapters.sources.location import Source, redacted
from lorafleet_adapters.sources.network import transport
from lorafleet_adapters.sources.revisions import changed_files
from lorafleet_adapters.sources.scratch import Scratch
from support.sites import MODIFIED, Site
from support.sources import (
    ADAPTER,
    HIDDEN,
    TEMPLATE,
    UNNEEDED,
    WEIGHTS,
    download,
    fetch,
    get_revision,
    refusal,
    tar,
    within,
    zipped,
)

pytest_plugins = ["support.no_cloud"]
pytestmark = pytest.mark.usefixtures("site")
RUN = within("run", ADAPTER | UNNEEDED | within("checkpoint-1", ADAPTER | {WEIGHTS: b"early"}))


@pytest.fixture
def pauses(monkeypatch):
    asked = []
    monkeypatch.setattr(Scratch, "pause", lambda _, seconds=0: seconds and asked.append(seconds))
    return asked


def is_download(request, name):
    return request.path.endswith(name) and "Range" not in request.headers


def test_a_folder_gives_only_the_needed_files_and_its_revision_needs_none(site):
    site.put("/runs/my sql", ADAPTER | UNNEEDED)
    found, _ = fetch(f"{site.url}/runs/?sig=a%2Fb", subfolder="my sql/")
    assert found == ADAPTER and site.files_read() == list(ADAPTER)
    assert {request.query["sig"] for request in site.requests} == {"a/b"}


@pytest.mark.parametrize("validators", [True, False])
def test_a_folders_revision_tells_new_weights_from_an_upload_under_way(site, validators):
    site.validators = site.ranges = validators
    site.put("/sql", ADAPTER)
    _, served = fetch(uri := f"{site.url}/sql")
    assert not changed_files(served, served)
    site.put("/sql", {CONFIG: b'{"r": 8}'})
    assert changed_files(served, get_revision(uri)) == {CONFIG}
    site.put("/sql", {WEIGHTS: b"other weights"})
    assert changed_files(served, get_revision(uri)) == {CONFIG, WEIGHTS}


def test_a_date_of_this_very_second_is_not_trusted(site, pauses):
    def dated(request):
        status, headers, body = site.serve(request)
        return status, headers | {"Last-Modified": MODIFIED, "Date": MODIFIED}, body

    site.validators, site.intercept = False, dated
    site.files["/sql.tar"] = tar(ADAPTER)
    first = get_revision(f"{site.url}/sql.tar")
    site.files["/sql.tar"] = tar(ADAPTER | {WEIGHTS: b"other weights"})
    assert get_revision(f"{site.url}/sql.tar") != first and pauses == [1, 1]


@pytest.mark.parametrize("validators", [True, False])
def test_files_of_two_uploads_are_never_mixed(site, validators):
    site.validators = validators
    site.put("/sql", ADAPTER)
    site.intercept = lambda r: is_download(r, WEIGHTS) and site.put("/sql", {CONFIG: b'{"r": 8}'})
    assert refusal(f"{site.url}/sql").startswith(f"SourceUnavailable: {site.url}/sql changed")


@pytest.mark.parametrize("absent", [(403, {}, b""), (200, {"Content-Type": "text/html"}, b"<p>")])
def test_a_server_that_never_says_404_is_understood(site, absent):
    site.put("/sql", ADAPTER)
    site.intercept = lambda request: request.path not in site.files and absent
    assert download(f"{site.url}/sql")[0] == ADAPTER


def test_a_forbidden_file_is_not_taken_for_an_absent_one(site):
    site.put("/sql", ADAPTER)
    site.intercept = lambda request: request.path.endswith(TEMPLATE) and (403, {}, b"")
    assert refusal(f"{site.url}/sql").startswith(f"SourceForbidden: access to {TEMPLATE}")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((404, {}, b""), "SourceNotFound"),
        ((401, {}, b""), "SourceForbidden"),
        ((500, {}, b""), "SourceUnavailable"),
        ((429, {"Retry-After": "3600"}, b""), "SourceUnavailable"),
        ((200, {"Content-Length": 99}, b"cut"), "SourceUnavailable"),
        ((200, {"Content-Length": 1 << 50}, b""), "TooLarge"),
        ((200, {"Content-Encoding": "gzip, gzip"}, b""), "compresses"),
        ((200, {"Content-Type": "text/html"}, b"<p>Log in"), "is a web page"),
        ((302, {"Location": f"/sql.zip?sig={HIDDEN}"}, b""), "redirects more than"),
    ],
)
def test_a_fault_has_its_reason_and_shows_no_credential(site, caplog, answer, expected):
    caplog.set_level(logging.DEBUG)
    site.intercept = lambda _: answer
    assert expected in refusal(f"http://me:{HIDDEN}@{site.host}/sql.zip?sig={HIDDEN}")
    assert HIDDEN not in caplog.text


def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(site, pauses):
    site.files["/sql.zip"] = zipped(ADAPTER)
    answers = [(429, {"Retry-After": "7"}, b""), (503, {}, b"")]
    site.intercept = lambda _: answers and answers.pop(0)
    assert download(f"{site.url}/sql.zip")[0] == ADAPTER
    assert pauses == [7, 2 * transport.FIRST_PAUSE_SECONDS]
    assert transport.retry_after({"retry-after": "Tue, 01 Sep 2020 10:00:00 GMT"}) == 0


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"secret": {"HTTP_BEARER_TOKEN": f"\ufeffBearer {HIDDEN}\r\n"}}, f"Bearer {HIDDEN}"),
        ({"secret": {"username": "me\n", "password": "pä ss\n"}}, basic("me", "pä ss")),
        ({"defaults": {"HTTP_BEARER_TOKEN": HIDDEN, "username": "me", "password": HIDDEN}}, None),
        ({"defaults": {"HTTP_BEARER_TOKEN": HIDDEN, "password": HIDDEN}, "ambient": False}, None),
    ],
)
def test_only_an_objects_own_credentials_are_sent_and_only_to_its_host(site, fields, sent):
    with Site() as other:
        other.files["/sql.zip"] = zipped(ADAPTER)
        site.intercept = lambda request: (302, {"Location": other.url + request.path}, b"")
        assert download(f"{site.url}/sql.zip", **fields)[0] == ADAPTER
        assert (site.authorizations(), other.authorizations()) == ({sent}, {None})


def test_https_is_not_left_for_http(site, certificate):
    with Site(certificate) as secure:
        secure.intercept = lambda request: (302, {"Location": site.url + request.path}, b"")
        trust = {"ca.crt": certificate.authority.read_text()}
        assert "to plain HTTP" in refusal(f"{secure.url}/sql.zip", secret=trust)
        assert not site.requests


def test_a_download_that_hides_its_size_is_cut_at_the_limit(site, monkeypatch):
    monkeypatch.setenv(limits.VARIABLE, "weightsBytes=1000")
    site.put("/sql", ADAPTER)
    site.intercept = lambda request: is_download(request, WEIGHTS) and (200, {}, [bytes(2000)])
    assert refusal(f"{site.url}/sql").startswith(f"TooLarge: {WEIGHTS}")


def test_a_cancelled_fetch_hangs_up_and_leaves_no_files(site, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    begun, cancelled, ended = (threading.Event() for _ in range(3))
    sent = itertools.count()

    def body():
        try:
            yield b"first"
            begun.set()
            cancelled.wait(60)
            while next(sent) < 1000:
                yield bytes(1 << 16)
        finally:
            ended.set()

    async def run():
        task = asyncio.create_task(fetching.get_revision(Source(f"{site.url}/sql.zip")))
        await asyncio.to_thread(begun.wait, 60)
        task.cancel()
        await asyncio.wait([task])

    site.intercept = lambda request: (200, {}, body() if is_download(request, "zip") else b"")
    asyncio.run(run())
    cancelled.set()
    assert ended.wait(60) and next(sent) < 1000 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("sql.tar", tar(within(".", ADAPTER))),
        ("sql.tar.gz", tar(RUN, "gz")),
        ("SQL.TBZ2", tar(RUN, "bz2")),
        ("sql.tar.xz", tar(ADAPTER, "xz")),
        ("misnamed.tgz", zipped(ADAPTER)),
        ("finder.zip", zipped(RUN | within("__MACOSX/run", {CONFIG: b"", "._x": b""}))),
        ("powershell.zip", zipped({path.replace("/", "\\"): data for path, data in RUN.items()})),
        ("from-beside.zip", zipped(within("../..", RUN))),
        ("cache.tar", tar(within("a", ADAPTER | {WEIGHTS: "../b"}) | {"b": ADAPTER[WEIGHTS]})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_gives_the_adapter_however_it_was_packed(site, name, data):
    site.files[f"/{name}"] = data
    found, revision = fetch(f"{site.url}/{name}?X-Amz-Signature=1")
    assert found == ADAPTER and site.files_read() == [name] and revision.startswith("archive:")


def test_a_link_with_no_suffix_and_a_subfolder_in_an_archive_are_found(site):
    answer = 200, {"Content-Type": "application/zip"}, zipped(RUN)
    site.intercept = lambda request: request.path == "/download" and answer
    for subfolder in ("checkpoint-1", "run/checkpoint-1/"):
        assert download(f"{site.url}/download?id=3", subfolder=subfolder)[0][WEIGHTS] == b"early"


@pytest.mark.parametrize(
    "members",
    [
        RUN | {"._run": b"attributes", ".DS_Store": b"view", "__MACOSX/run/._x": b""},
        within("/opt/ml", RUN),
    ],
    ids=["macos", "absolute"],
)
def test_a_subfolder_need_not_name_the_folders_that_wrap_all(site, members):
    site.files["/sql.tar"] = tar(members)
    uri = f"{site.url}/sql.tar"
    assert download(uri, subfolder="checkpoint-1")[0][WEIGHTS] == b"early"
    assert refusal(uri, subfolder="best").startswith(f"SourceNotFound: best in {uri} has no files")


def test_only_the_needed_files_of_a_zip_must_be_readable(site):
    with zipfile.ZipFile(data := io.BytesIO(zipped(ADAPTER)), "a") as archive:
        archive.writestr("optimizer.pt", b"state", zipfile.ZIP_LZMA)
    site.files["/sql.zip"] = data.getvalue()
    assert download(f"{site.url}/sql.zip")[0] == ADAPTER


def test_no_member_or_link_leaves_the_scratch_folder(site, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    (private := tmp_path / "private").write_text("kept")
    is_outside_confinement = {
        "../../stray": b"x",
        str(private): b"x",
        "out": str(tmp_path),
        "out/stray": b"x",
    }
    site.files = {
        "/a.tar": tar(ADAPTER | is_outside_confinement),
        "/b.tar": tar(ADAPTER | {TEMPLATE: str(private)}),
    }
    assert download(f"{site.url}/a.tar")[0] == ADAPTER
    assert "is a link to a file outside" in refusal(f"{site.url}/b.tar")
    assert set(tmp_path.rglob("*")) == {scratch, private} and private.read_text() == "kept"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", "not a whole zip or tar"),
        (tar(ADAPTER)[:2100], "not a whole zip or tar"),
        (tar(ADAPTER, "gz")[:-6], "not a whole zip or tar"),
        (zipped(ADAPTER, zipfile.ZIP_STORED).replace(b"first", b"fIrst"), "not a whole zip or tar"),
        (zipped(ADAPTER, zipfile.ZIP_LZMA), "UnsupportedFeature"),
        (b"\x28\xb5\x2f\xfd", "Zstandard"),
        (zipped(ADAPTER | {WEIGHTS: bytes(2000)}), f"TooLarge: {WEIGHTS}"),
        (tar(ADAPTER | {"zeros": bytes(200_000)}, "gz"), "unpacks to more than"),
        (gzip.compress(tar(ADAPTER) + bytes(200_000)), "unpacks to more than"),
        (tar(ADAPTER | {"x" * 30_000: b""}, "gz"), "lists too many files"),
        (zipped(ADAPTER | {str(number): b"" for number in range(500)}), "lists too many files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_oversized_archive_is_refused(site, monkeypatch, data, expected):
    monkeypatch.setenv(limits.VARIABLE, "weightsBytes=1000,archiveBytes=100000,headerBytes=20000")
    site.files["/sql.tgz"] = data
    assert expected in refusal(f"{site.url}/sql.tgz")


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("https://me:p@ss@host:8443/a.zip?sig=a@b#key", "https://host:8443/a.zip"),
        ("https://host?mail=a@b", "https://host"),
        ("s3://AKIA:with/slash@bucket/sql", "s3://bucket/sql"),
        ("oci://[::1]:5000/sql@sha256:00", "oci://[::1]:5000/sql@sha256:00"),
        ("oci://host:5000/sql:1@sha256:00", "oci://host:5000/sql:1@sha256:00"),
        ("./run#2", "./run#2"),
    ],
)
def test_a_uri_is_shown_without_what_may_be_a_credential(uri, expected):
    assert redacted(uri) == expected
