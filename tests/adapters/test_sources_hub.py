import re
import time
from types import SimpleNamespace

import huggingface_hub
import pytest

from lorafleet_adapters.refusal import Refusal
from lorafleet_adapters.sources.hub import rate_limit
from lorafleet_adapters.sources.location import trusted_source
from lorafleet_adapters.sources.network import transport
from lorafleet_adapters.sources.revisions import changed_files
from support.hub import Hub
from support.sources import (
    ADAPTER,
    HIDDEN,
    WEIGHTS,
    download,
    fetch,
    get_revision,
    refusal,
    within,
    written,
)

pytest_plugins = ["support.no_cloud"]
URI = "hf://acme/sql"


@pytest.fixture
def hub(site, monkeypatch, tmp_path):
    monkeypatch.setattr(rate_limit, "_backoffs", {})
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        server.first = server.publish("acme/sql", written(tmp_path / "repo", ADAPTER))
        yield server


def test_the_revision_follows_the_branch_and_a_pin_goes_back(hub, tmp_path):
    second = hub.publish("acme/sql", written(tmp_path / "repo", {"README.md": b"card"}))
    assert get_revision(URI, revision="main") == second and not hub.downloads
    assert changed_files(hub.first, second) is None
    assert fetch(URI, revision="main", pinned=hub.first) == (ADAPTER, hub.first)


@pytest.mark.parametrize(("kind", "reason"), [("private", "NotFound"), ("gated", "Forbidden")])
def test_a_closed_repository_needs_its_token(hub, monkeypatch, kind, reason):
    getattr(hub, kind)["acme/sql"] = HIDDEN
    right = {"HF_TOKEN": f"\ufeff{HIDDEN}\r\n"}
    found = refusal(URI)
    assert found.startswith(f"Source{reason}") and "HF_TOKEN" in found
    assert download(URI, secret=right)[0] == download(URI, defaults=right)[0] == ADAPTER
    monkeypatch.setenv("HF_TOKEN", HIDDEN)
    assert download(URI)[0] == ADAPTER
    assert reason in refusal(URI, secret={"HF_TOKEN": "other"}, defaults=right)


def test_the_operators_token_does_not_go_to_an_objects_endpoint(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", HIDDEN)
    with Hub() as mirror:
        mirror.publish("acme/sql", tmp_path / "repo")
        download(URI, secret={"HF_ENDPOINT": mirror.url}, defaults={"HF_TOKEN": HIDDEN})
        assert mirror.authorizations() == {None} and not hub.requests


def test_weights_come_from_another_host_without_the_token_and_are_verified(hub, site):
    moved = 302, {"Location": f"{site.url}/blob?signature={HIDDEN}"}, b""
    hub.intercept = lambda request: request.path.endswith(WEIGHTS) and moved
    site.files["/blob"] = ADAPTER[WEIGHTS]
    assert download(URI, secret={"HF_TOKEN": HIDDEN})[0] == ADAPTER
    assert site.authorizations() == {None}
    site.files["/blob"] = b"other weights"
    assert "arrived damaged" in refusal(URI)


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"sha": "../x"}'])
def test_an_endpoint_that_is_no_hub_is_named(hub, body):
    hub.intercept = lambda _: (200, {}, body)
    assert "is not the Hub's API" in refusal(URI)


def test_a_poll_is_one_head_of_a_file_and_no_call_of_the_api(hub, tmp_path):
    nested = hub.publish("acme/run", written(tmp_path / "run", within("checkpoint-9", ADAPTER)))
    assert (get_revision(URI), get_revision("hf://acme/run")) == (hub.first, nested)
    moved = 307, {"Location": "/api/resolve-cache/x", "X-Repo-Commit": hub.first}, b""
    renamed = 307, {"Location": "/acme/sql/resolve/main/adapter_config.json"}, b""
    hub.intercept = lambda request: renamed if "/old/" in request.path else moved
    assert get_revision("hf://acme/old") == hub.first
    assert [(r.method, "/resolve/" in r.path) for r in hub.requests] == [("HEAD", True)] * 4
    hub.intercept = lambda request: request.method == "HEAD" and (404, {}, b"")
    assert get_revision("hf://acme/run") == nested
    hub.intercept = lambda _: None
    for uri, words in ((f"{URI}@typo", "no branch"), ("hf://acme/typo", "no repository")):
        with pytest.raises(Refusal, match=f"SourceNotFound: .*{words}"):
            get_revision(uri)


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=290'}, {"Retry-After": "290"}])
def test_one_429_stops_all_calls_with_that_token_for_as_long_as_it_says(
    hub, monkeypatch, tmp_path, headers
):
    answers = [(429, headers, b"")]
    hub.intercept = lambda _: answers and answers.pop()
    for uri in (URI, URI, "hf://acme/other"):
        assert re.match(r"SourceUnavailable: .*HTTP 429.* 2\d\d s", refusal(uri))
        with pytest.raises(Refusal, match="HTTP 429"):
            get_revision(uri)
    assert len(hub.requests) == 1
    assert get_revision(URI, secret={"HF_TOKEN": "other"}) == hub.first
    with Hub() as mirror:
        mirror.publish("acme/sql", tmp_path / "repo")
        assert get_revision(URI, secret={"HF_ENDPOINT": mirror.url}) == hub.first
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 290)
    monkeypatch.setattr(rate_limit, "time", later)
    assert fetch(URI)[0] == ADAPTER


def test_a_fetch_waits_out_a_short_rate_limit(hub):
    answers = [(429, {"RateLimit": '"api";r=0;t=0'}, b""), (429, {}, b"")]
    hub.intercept = lambda _: answers and answers.pop()
    assert download(URI)[0] == ADAPTER


def test_with_no_header_the_back_off_grows_once_for_each_round(hub, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(rate_limit, "time", clock)
    monkeypatch.setattr(transport, "FIRST_PAUSE_SECONDS", 0.25)
    limit, now, waits = rate_limit.RateLimit(hub.url, None), 0, []
    for statuses in [(429, 429, 200)] * 6 + [(200, 429)]:
        for status in statuses:
            limit.record(status, {})
        waits.append(limit.seconds_left())
        now += waits[-1]
    assert waits == [1, 4, 16, 64, 256, 300, 1]


def test_a_uri_may_give_the_revision(hub, tmp_path):
    newer = ADAPTER | {WEIGHTS: b"newer"}
    written(tmp_path / "next", within("a@b", newer))
    commit = hub.publish("acme/sql", tmp_path / "next", "v2")
    hub.publish("acme/sql", tmp_path / "next", "refs/pr/3")
    for rest in ("@v2", ":v2", "@v2/a@b/", "@refs/pr/3/a@b", "@refs%2Fpr%2F3", f"@{commit}"):
        assert fetch(URI + rest) == (newer, commit)
    assert fetch(f"{URI}/a@b", revision="v2") == fetch(f"{URI}@v2", revision="v2")
    assert fetch(f"{URI}@v2", pinned=hub.first) == (ADAPTER, hub.first)
    assert trusted_source("acme/sql@v2").uri == f"{URI}@v2"
    assert "Give only one" in refusal(f"{URI}@v2", revision="main")
    assert "empty revision" in refusal(f"{URI}@")


def test_offline_an_adapter_comes_from_the_cache(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    for name in ADAPTER:
        huggingface_hub.hf_hub_download("acme/sql", name, endpoint=hub.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert fetch(URI) == fetch(f"{URI}@{hub.first}") == (ADAPTER, hub.first)
    for uri in ("hf://acme/other", f"{URI}@v2", f"{URI}@..%2Frefs%2Fmain"):
        assert "HF_HUB_OFFLINE is set, and the Hub's cache lacks" in refusal(uri)
    assert "own credentials" in refusal(URI, ambient=False) and not hub.requests


def test_a_source_that_is_not_ambient_has_no_token_but_its_own(hub, monkeypatch, tmp_path):
    hub.private["acme/sql"] = HIDDEN
    (tmp_path / "token").write_text(HIDDEN)
    (tmp_path / ".netrc").write_text(f"default login operator password {HIDDEN}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    assert download(URI)[0] == ADAPTER
    monkeypatch.setenv("HF_TOKEN", HIDDEN)
    hub.requests.clear()
    assert "NotFound" in refusal(URI, defaults={"HF_TOKEN": HIDDEN}, ambient=False)
    assert hub.authorizations() == {None}
    assert download(URI, secret={"HF_TOKEN": HIDDEN}, ambient=False)[0] == ADAPTER
