import huggingface_hub
import pytest

from lorafleet_adapters.sources.fetching import may_be_unfinished
from support.hub import Hub
from support.sources import ADAPTER, HIDDEN, WEIGHTS, download, fetch, look, refusal, written

pytest_plugins = ["support.no_cloud"]
URI = "hf://acme/sql"


@pytest.fixture
def hub(site, monkeypatch, tmp_path):
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        server.first = server.publish("acme/sql", written(tmp_path / "repo", ADAPTER))
        yield server


def test_a_look_follows_the_branch_and_a_pin_goes_back(hub, tmp_path):
    second = hub.publish("acme/sql", written(tmp_path / "repo", {"README.md": b"card"}))
    assert look(URI, revision="main") == second and not hub.downloads
    assert not may_be_unfinished(hub.first, second)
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


def test_the_hubs_rate_limit_is_waited_out_if_it_is_short(hub):
    answers = [(429, {"RateLimit": f'"api";r=0;t={seconds}'}, b"") for seconds in (0, 290)]
    hub.intercept = lambda _: answers and answers.pop()
    assert "HTTP 429" in refusal(URI) and len(hub.requests) == 1
    assert download(URI)[0] == ADAPTER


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
