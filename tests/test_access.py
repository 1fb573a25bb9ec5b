"""Host, Origin and credentials, on the API and the UI alike."""

import codecs

import psutil
import pytest

from loadstone.api.access import Access, ForbiddenError, read_users
from loadstone.errors import BadFileError
from tests.support.client import error_of

DOORS = ("/v1/models", "/", "/config", "/ui/status", "/ui/replies/1", "/gradio_api/info")


def test_it_listens_on_loopback_alone(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.parametrize("path", DOORS)
def test_a_foreign_host_or_origin_is_refused(server, path):
    assert server.http.get(path, headers={"Origin": server.url}).status_code == 200
    assert "--allow-host" in error_of(server.http.get(path, headers={"Host": "rebound.test"}), 403)
    for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
        assert "--allow-origin" in error_of(server.http.get(path, headers={"Origin": origin}), 403)


@pytest.mark.parametrize("host", ["localhost.other.test", "127.0.0.1.other.test", "a@localhost", "192.0.2.1", ""])
def test_hosts_that_only_look_local(host):
    for own in ("localhost:7860", "LOCALHOST", "127.0.0.1:1", "[::1]:7860"):
        Access().check_host(own)
    with pytest.raises(ForbiddenError):
        Access().check_host(host)


def test_a_key_or_a_password_guards_every_door(start_server, tmp_path):
    (tmp_path / "users.txt").write_text("ada:lovelace\n")
    server = start_server(
        "--api-key=sesame", f"--gradio-auth-path={tmp_path}/users.txt", "--allow-origin=http://a.test"
    )
    key = {"Authorization": "Bearer sesame"}
    for path in DOORS:
        for wrong in ({}, {"headers": {"Authorization": "Bearer lovelace"}}, {"auth": ("bob", "lovelace")}):
            assert server.http.get(path, **wrong).status_code == 401
        for right in ({"headers": key}, {"auth": ("ada", "lovelace")}, {"auth": ("anyone", "sesame")}):
            assert server.http.get(path, **right).status_code == 200
    assert server.client.with_options(api_key="sesame").models.list().data
    assert server.http.get("/v1/models", headers=key | {"Origin": "http://b.test"}).status_code == 403
    allowed = server.http.get("/v1/models", headers=key | {"Origin": "http://a.test"})
    assert allowed.headers["Access-Control-Allow-Origin"] == "http://a.test"


def test_gradio_serves_none_of_the_users_files(server):
    for path in (server.home / "data" / "chats.db", server.home / "softprompts" / "kobold-fp32.zip"):
        assert path.exists()
        assert server.http.get(f"/gradio_api/file={path}").status_code == 403


@pytest.mark.parametrize(
    "saved", [b"a:1,b:x:y", codecs.BOM_UTF8 + b"a:1\r\n\r\n b : x:y \r\n", "a:1,\nb:x:y".encode("utf-16")]
)
def test_a_password_file_as_people_save_it(tmp_path, saved):
    (tmp_path / "users").write_bytes(saved)
    assert read_users(tmp_path / "users") == (("a", "1"), ("b", "x:y"))


@pytest.mark.parametrize(("saved", "words"), [("a:1\nb\n", "Line 2"), ("\n", "names no users")])
def test_a_bad_password_file_never_leaves_the_door_open(tmp_path, saved, words):
    (tmp_path / "users").write_text(saved)
    with pytest.raises(BadFileError, match=words):
        read_users(tmp_path / "users")
