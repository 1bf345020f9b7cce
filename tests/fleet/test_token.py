import pytest
from fastapi.testclient import TestClient

from lorafleet_fleet.admin.routes import admin_router
from lorafleet_fleet.admin.token import AdminToken
from lorafleet_fleet.serving import lifecycle, web


def status(token, sent=None):
    app, routes = web.create_app("test"), admin_router(token)
    routes.get("/secret")(lambda: "ok")
    app.include_router(routes)
    headers = {"Authorization": b"Bearer " + sent.encode()} if sent is not None else {}
    return TestClient(app).get("/admin/secret", headers=headers).status_code


def test_without_a_token_admin_routes_are_open_on_loopback_and_off_elsewhere():
    assert [status(AdminToken(None, host)) for host in ("127.0.0.1", "::1", "0.0.0.0")] == [
        200,
        200,
        403,
    ]


def test_every_line_is_accepted_the_first_is_sent_and_the_file_can_be_rotated(tmp_path):
    file = tmp_path / "token"
    file.write_text("old\n")
    token = AdminToken(file, "127.0.0.1")
    assert [status(token, sent) for sent in ("old", "new", "", "é", None)] == [200, *[401] * 4]
    file.write_bytes("new\r\n\r\nold\r\n".encode("utf-8-sig"))
    assert (status(token, "old"), status(token, "new")) == (200, 200)
    assert token.headers() == {"Authorization": "Bearer new"}
    file.write_text("")  # in mid-write
    assert (status(token, "new"), status(token, "")) == (200, 401)


@pytest.mark.parametrize("line", [b"# hunter2", b"hunter2\xe9", b"hunter2\0\0"])
def test_a_line_that_is_no_token_is_named_once_and_the_last_tokens_hold(tmp_path, caplog, line):
    (file := tmp_path / "token").write_bytes(b"\xef\xbb\xbfold\n\xef\xbb\xbfolder")
    token = AdminToken(file, "127.0.0.1")
    file.write_bytes(b"new\r\n" + line)
    assert [status(token, sent) for sent in ("old", "older", "new")] == [200, 200, 401]
    assert caplog.text.count("line 2 is not one token") == 1 and "hunter2" not in caplog.text


def test_an_empty_token_file_stops_the_start(tmp_path):
    (tmp_path / "token").write_text("\n")
    with pytest.raises(lifecycle.StartupError, match="one token"):
        AdminToken(tmp_path / "token", "0.0.0.0")
