"""Host, Origin and credentials, on the API and the UI alike."""

import codecs
import io
import select
import socket
import zipfile

import psutil
import pytest
from PIL import Image, PngImagePlugin

from loadstone.api.access import Access
from loadstone.api.auth.password_file import read_users
from loadstone.chat.cards import read_character, thumbnail
from loadstone.chat.documents import read_document
from loadstone.errors import BadFileError, ForbiddenError, TooLargeError
from loadstone.formats.archives import zipped
from loadstone.settings import Limits
from loadstone.softprompts.reading import read_bytes
from loadstone.units import MIB
from tests.support.client import error_of
from tests.support.data import DATA

pytestmark = [pytest.mark.ui, pytest.mark.no_torch]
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


def test_no_address_in_a_request_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        schema = {"type": "json_object", "schema": {"$ref": url}}
        for route, body in [
            ("/v1/chat/completions", {"messages": picture}),
            ("/v1/completions", {"model": "greeter", "prompt": "a", "response_format": schema}),
            ("/v1/internal/model/load", {"model_name": "greeter", "args": {"remote": url}}),
            ("/v1/internal/model/load", {"model_name": "greeter", "args": {"tokenizer": url}}),
            ("/v1/internal/jobs", {"kind": "download", "repository": url}),
        ]:
            assert server.http.post(route, json=body).is_client_error, body
        for route in ("proxy", "file"):
            assert not server.http.get(f"/gradio_api/{route}={url}").is_success
        assert select.select([bait], [], [], 0.2)[0] == []


def test_an_upload_is_never_served(server):
    page = b"<script>alert(1)</script>"
    server.http.post("/ui/uploads", files={"file": ("a.html", page)}).raise_for_status()
    assert not server.http.post("/gradio_api/upload", files={"files": ("a.html", page)}).is_success
    assert [*server.home.rglob("*.html")] == []
    download = server.http.get("/ui/export").headers
    assert (download["content-disposition"][:10], download["x-content-type-options"]) == ("attachment", "nosniff")


def test_an_archive_is_never_unpacked_to_disk(server):
    with zipfile.ZipFile(DATA / "softprompts" / "kobold-fp32.zip") as good:
        files = {name: good.read(name) for name in good.namelist()} | {"../escaped.py": b"", "inside.py": b""}
    server.http.post("/v1/internal/soft-prompts?file_name=a.zip", content=zipped(files)).raise_for_status()
    assert [*server.home.parent.glob("*.py"), *server.home.rglob("*.py")] == []


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused():
    limits, archive, info = Limits(archive_member_bytes=MIB), io.BytesIO(), PngImagePlugin.PngInfo()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as bomb:
        for name in ("tensor.npy", "word/document.xml"):
            bomb.writestr(name, bytes(2 * MIB))
    with pytest.raises(BadFileError, match="archive_member_bytes"):
        read_bytes("a", "a.zip", archive.getvalue(), limits)
    with pytest.raises(BadFileError, match="archive_member_bytes"):
        read_document("a.docx", archive.getvalue(), limits)
    info.add_text("chara", "A" * (70 * MIB), zip=True)
    Image.new("1", (1, 1)).save(wordy := io.BytesIO(), "PNG", pnginfo=info)
    Image.new("1", (20_000, 20_000)).save(wide := io.BytesIO(), "PNG")
    with pytest.raises(BadFileError, match=r"a\.png"):
        read_character("a.png", wordy.getvalue(), [])
    with pytest.raises(TooLargeError, match=r"a\.png has more than"):
        thumbnail("a.png", wide.getvalue())
