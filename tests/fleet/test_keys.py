import logging
import shutil

import pytest
from fastapi import Request
from fastapi.testclient import TestClient

from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.serving import api_keys as keys
from lorafleet_fleet.serving import web
from lorafleet_fleet.serving.authentication import AuthMiddleware, AuthSettings, namespaces_of

OLD, NEW, BOTH, SCRAPER = (f"hunter2-{name}-0123456789" for name in ("old", "new", "both", "prom"))
ALL, OUT = None, 401


@pytest.fixture
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(keys, "FRESH_SECONDS", 0)
    caplog.set_level(logging.INFO)
    (tmp_path / "token").write_text("admin")
    (folder := tmp_path / "keys").mkdir()
    (folder / "a").write_text(f"{OLD}\r\n\r\n{BOTH}\r\n", "utf-8-sig")
    (folder / "b").write_text(BOTH)
    (folder / "_metrics").write_text(f"{SCRAPER}\n")
    yield folder
    assert "hunter2" not in "".join(str(vars(record)) for record in caplog.get_records("call"))


def auth(folder, *namespaces, **settings):
    """From a key to what it sees, or to the status that keeps it out."""
    app, token = web.create_app("test"), AdminToken(folder.parent / "token", "0.0.0.0")
    app.get("/metrics")(lambda: ALL)

    @app.get("/v1/models")
    @app.get("/tokenize")
    def seen(request: Request):
        return (found := namespaces_of(request.scope)) and sorted(found)

    app.add_middleware(
        AuthMiddleware, AuthSettings(**{"api_keys_dir": folder} | settings), token, namespaces
    )
    client = TestClient(app)

    def sees(key, path="/v1/models"):
        reply = client.get(path, headers={"Authorization": f"Bearer {key}"} if key else {})
        return reply.json() if reply.is_success else reply.status_code

    return sees


@pytest.mark.parametrize("path", ["/v1/models", "/tokenize"])
def test_a_key_sees_the_namespaces_whose_files_have_it(folder, path):
    sees = auth(folder, "a", "b", api_keys=["master"])
    expected = {OLD: ["a"], BOTH: ["a", "b"], "master": ALL, "admin": ALL}
    expected |= dict.fromkeys([NEW, OLD[:-1], SCRAPER, ""], OUT)
    assert {key: sees(key, path) for key in expected} == expected


def test_a_pod_takes_no_tenants_key_and_metrics_take_only_a_scrapers(folder):
    pod, router = auth(folder), auth(folder, "a")
    assert [pod(key) for key in (OLD, SCRAPER, "", "admin")] == [OUT, OUT, OUT, ALL]
    for sees in (pod, router):
        assert [sees(k, "/metrics") for k in (OLD, "", SCRAPER, "admin")] == [OUT, OUT, ALL, ALL]
        assert sees("", "/health") == {"status": "ok"}


def test_an_api_key_alone_guards_only_v1(folder):
    sees = auth(folder, "a", api_keys=["master"], api_keys_dir=None)
    assert [sees(key) for key in ("master", OLD, "")] == [ALL, OUT, OUT]
    assert sees("", "/tokenize") is sees("", "/metrics") is ALL


def test_keys_are_rotated_and_revoked_with_no_restart(folder):
    sees = auth(folder, "a", "b", "c")
    assert (sees(OLD), sees(NEW)) == (["a"], OUT)
    (folder / "a").write_text(NEW)
    assert (sees(OLD), sees(NEW), sees(BOTH)) == (OUT, ["a"], ["b"])
    (folder / "b").rename(folder / "c")
    assert sees(BOTH) == ["c"]
    shutil.rmtree(folder)  # a lost mount is no revocation
    assert sees(BOTH) == ["c"]
    folder.mkdir()
    assert sees(BOTH) == OUT


@pytest.mark.parametrize("text", ["", "\n", " \r\n\t", "\ufeff", "# revoked", "none", f"# {OLD}"])
def test_an_entry_with_no_key_left_revokes_at_old_and_new_routers_alike(folder, text):
    running = auth(folder, "a", "b")
    assert running(OLD) == ["a"]
    (folder / "a").write_text(text)
    for sees in (running, auth(folder, "a", "b")):
        assert (sees(OLD), sees(BOTH), sees("")) == (OUT, ["b"], OUT)


@pytest.mark.parametrize(
    ("line", "words"), [("hunter2", "line 2 has fewer"), (f"{OLD} # CI", "line 2 is not")]
)
def test_a_line_with_a_mistake_is_logged_once_and_is_no_key(folder, caplog, line, words):
    running = auth(folder, "a", "b")
    assert running(OLD) == ["a"]
    (folder / "a").write_text(f"{NEW}\n{line}")
    expected = {NEW: ["a"], OLD: OUT, "hunter2": OUT}
    assert {key: running(key) for key in expected} == expected
    assert caplog.text.count(words) == 1
    started = auth(folder, "a", "b")
    assert {key: started(key) for key in expected} == expected


def test_a_file_for_no_tenant_lets_nobody_in_and_is_logged_once(folder, caplog):
    (folder / "..data").mkdir()
    sees = auth(folder, "b")
    assert (sees(OLD), sees(BOTH)) == (OUT, ["b"])
    (warning,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert f"{folder}/a is not used" in warning.getMessage()
