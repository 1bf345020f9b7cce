import logging
import shutil

import pytest
from fastapi import Request
from fastapi.testclient import TestClient

from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.serving import api_keys, web
from lorafleet_fleet.serving.authentication import AuthMiddleware, AuthSettings, namespaces_of

OLD, NEW, BOTH, SCRAPER = (f"hunter2-{name}-0123456789" for name in ("old", "new", "both", "prom"))
ALL, OUT = None, 401


@pytest.fixture
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(api_keys, "FRESH_SECONDS", 0)
    caplog.set_level(logging.INFO)
    (tmp_path / "token").write_text("admin")
    (folder := tmp_path / "keys").mkdir()
    (folder / "a").write_text(f"{OLD}\r\n\r\n{BOTH}\r\n", "utf-8-sig")
    (folder / "b").write_text(BOTH)
    (folder / "_metrics").write_text(f"{SCRAPER}\n")
    yield folder
    assert "hunter2" not in "".join(str(vars(record)) for record in caplog.get_records("call"))


def server(folder, *namespaces, **settings):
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

    def namespaces_for(key, path="/v1/models"):
        reply = client.get(path, headers={"Authorization": f"Bearer {key}"} if key else {})
        return reply.json() if reply.is_success else reply.status_code

    return namespaces_for


@pytest.mark.parametrize("path", ["/v1/models", "/tokenize"])
def test_a_key_sees_the_namespaces_whose_files_have_it(folder, path):
    namespaces_for = server(folder, "a", "b", api_keys=["master"])
    expected = {OLD: ["a"], BOTH: ["a", "b"], "master": ALL, "admin": ALL}
    expected |= dict.fromkeys([NEW, OLD[:-1], SCRAPER, ""], OUT)
    assert {key: namespaces_for(key, path) for key in expected} == expected


def test_a_pod_takes_no_tenants_key_and_metrics_take_only_a_scrapers(folder):
    pod, router = server(folder), server(folder, "a")
    assert [pod(key) for key in (OLD, SCRAPER, "", "admin")] == [OUT, OUT, OUT, ALL]
    for namespaces_for in (pod, router):
        assert [namespaces_for(k, "/metrics") for k in (OLD, "", SCRAPER, "admin")] == [
            OUT,
            OUT,
            ALL,
            ALL,
        ]
        assert namespaces_for("", "/health") == {"status": "ok"}


def test_an_api_key_alone_guards_only_v1(folder):
    namespaces_for = server(folder, "a", api_keys=["master"], api_keys_dir=None)
    assert [namespaces_for(key) for key in ("master", OLD, "")] == [ALL, OUT, OUT]
    assert namespaces_for("", "/tokenize") is namespaces_for("", "/metrics") is ALL


def test_keys_are_rotated_and_revoked_with_no_restart(folder):
    namespaces_for = server(folder, "a", "b", "c")
    assert (namespaces_for(OLD), namespaces_for(NEW)) == (["a"], OUT)
    (folder / "a").write_text(NEW)
    assert (namespaces_for(OLD), namespaces_for(NEW), namespaces_for(BOTH)) == (OUT, ["a"], ["b"])
    (folder / "b").rename(folder / "c")
    assert namespaces_for(BOTH) == ["c"]
    shutil.rmtree(folder)  # a lost mount is no revocation
    assert namespaces_for(BOTH) == ["c"]
    folder.mkdir()
    assert namespaces_for(BOTH) == OUT


@pytest.mark.parametrize("text", ["", "\n", " \r\n\t", "\ufeff", "# revoked", "none", f"# {OLD}"])
def test_an_entry_with_no_key_left_revokes_at_old_and_new_routers_alike(folder, text):
    running = server(folder, "a", "b")
    assert running(OLD) == ["a"]
    (folder / "a").write_text(text)
    for namespaces_for in (running, server(folder, "a", "b")):
        assert (namespaces_for(OLD), namespaces_for(BOTH), namespaces_for("")) == (OUT, ["b"], OUT)


@pytest.mark.parametrize(
    ("line", "words"), [("hunter2", "line 2 has fewer"), (f"{OLD} # CI", "line 2 is not")]
)
def test_a_line_with_a_mistake_is_logged_once_and_is_no_key(folder, caplog, line, words):
    running = server(folder, "a", "b")
    assert running(OLD) == ["a"]
    (folder / "a").write_text(f"{NEW}\n{line}")
    expected = {NEW: ["a"], OLD: OUT, "hunter2": OUT}
    assert {key: running(key) for key in expected} == expected
    assert caplog.text.count(words) == 1
    started = server(folder, "a", "b")
    assert {key: started(key) for key in expected} == expected


def test_a_file_for_no_tenant_lets_nobody_in_and_is_logged_once(folder, caplog):
    (folder / "..data").mkdir()
    namespaces_for = server(folder, "b")
    assert (namespaces_for(OLD), namespaces_for(BOTH)) == (OUT, ["b"])
    (warning,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert f"{folder}/a is not used" in warning.getMessage()
