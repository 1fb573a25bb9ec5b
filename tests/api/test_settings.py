"""What the Settings page changes: it holds at once and after a restart, and only an administrator may."""

import html
import json
import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import httpx2
import pytest

from loadstone.api.access import Access
from loadstone.api.auth.roster import Roster
from loadstone.api.auth.user_file import is_hash_of
from loadstone.cli import read_flags
from loadstone.cli.serve import _access
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.preferences import Preferences, Saved
from loadstone.settings import Alias, Settings
from loadstone.ui.snippets import snippets
from tests.support.chats import write_extension
from tests.support.client import error_of, say, wait_until
from tests.support.data import DATA
from tests.support.models import GREETING
from tests.support.ollama import add_model

pytestmark = [pytest.mark.ui, pytest.mark.no_torch]
PASSWORD = "correct horse"
SHOUT = "import gradio as gr\ndef ui(): gr.Textbox(label='Volume')\ndef output_modifier(text): return text.upper()"


def text_of(client, part, **query):
    page = client.get(f"/ui/settings/{part}", params=query).raise_for_status().text
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def test_changes_hold_at_once_and_after_a_restart(start_server, tmp_path, zoo):
    def post(route, client=None, **body):
        return (client or server.http).post(f"/ui/{route}", json=body)

    def visitor(**options):
        return httpx2.Client(base_url=server.url, timeout=120, trust_env=False, **options)

    (tmp_path / "data").mkdir()
    (own_file := tmp_path / "data" / "settings.json").write_text(written := '{"alias": {"gpt-*": "@current"}}')
    add_model(store := tmp_path / ".ollama" / "models", "tiny:1b", model=zoo / "llama.gguf")
    write_extension(tmp_path, "shout", SHOUT)
    write_extension(tmp_path, "fixed", "")
    server = start_server("--extensions", "fixed")

    assert "Ollama has 1 model" in text_of(server.http, "offers")
    for path, words in [("models", "whole path"), (own_file, "is a file"), (zoo / "greeter", "already")]:
        assert words in error_of(post("settings/folders/add", path=str(path)))
    post("settings/folders/add", path=f' "{store}" ').raise_for_status()
    assert "Ollama has" not in text_of(server.http, "offers")
    post("settings/aliases/add", pattern="gpt-5", target="GREETER").raise_for_status()
    assert "own name" in error_of(post("settings/aliases/add", pattern="tiny:1b"))
    assert "gpt-* → the current model set by settings.json" in text_of(server.http, "aliases")
    assert "set by settings.json" in error_of(post("settings/aliases/remove", pattern="GPT-*"))
    assert "set by --model-dir" in error_of(post("settings/folders/remove", path=str(zoo)))
    assert "set by --extensions" in error_of(post("extensions", name="fixed", on=False))
    assert post("extensions", name="../extensions/shout", on=True).status_code == 404
    for on in (True, False, True):
        post("extensions", name="shout", on=on).raise_for_status()
        assert say(server, model="gpt-5") == (GREETING.upper() if on else GREETING)
        assert ("Volume" in server.http.get("/config").text) == on
    post("settings/idle", seconds=0.1).raise_for_status()
    wait_until(lambda: "Unloaded greeter, as it was idle" in server.log.read_text())
    post("settings/idle", seconds=600).raise_for_status()

    # The first user is signed in by being added. Everyone else is then kept out.
    post("users/add", name="ada", password=PASSWORD).raise_for_status()
    post("users/add", name="bob", password="first of bob").raise_for_status()
    with visitor() as stranger, visitor(auth=("bob", "first of bob")) as bob:
        assert stranger.get("/v1/models").status_code == 401
        key = post("users/key", bob).json()["key"]
        assert bob.get("/ui/export").json()["chats"] == []
        assert [text_of(bob, part) for part in ("folders", "offers", "aliases", "idle", "users")] == [""] * 5
        assert "endless" not in text_of(bob, "connect", address=server.url, model="endless")
        change = {"name": "ada", "password": "taken over", "path": str(store), "pattern": "gpt-5", "seconds": 1}
        folders = (f"settings/folders/{verb}" for verb in ("add", "remove", "decline"))
        users = (f"users/{verb}" for verb in ("add", "remove", "role", "password"))
        for route in (
            "settings/aliases/add",
            "settings/aliases/remove",
            "settings/idle",
            "extensions",
            *folders,
            *users,
        ):
            assert post(route, bob, **change, on=True).status_code == 403, route
    assert not any(secret in (tmp_path / "data/people/users.json").read_text() for secret in (PASSWORD, key))

    server.stop()
    server.start()
    assert own_file.read_text() == written
    assert server.http.get("/v1/models/tiny:1b").is_success
    assert re.search(r"selected\s*>After 10 minutes", server.http.get("/ui/settings/idle").text)
    server.load("greeter")
    clients = snippets(server.url, "gpt-5", key, on_windows=False)
    for client in ("OpenAI", "Anthropic", "Ollama"):
        with redirect_stdout(StringIO()) as printed:
            exec(clients[client].blocks["Python"], {})
        assert printed.getvalue() == f"{GREETING.upper()}\n"
    curl = subprocess.run(clients["curl"].blocks["Terminal"], shell=True, capture_output=True, check=True)
    assert json.loads(curl.stdout)["choices"][0]["message"]["content"] == GREETING.upper()

    with visitor(headers={"Authorization": f"Bearer {key}"}) as bob:
        assert "is wrong" in error_of(post("users/password", bob, name="bob", password="second of bob", current="no"))
        post("users/password", name="bob", password="second of bob").raise_for_status()
        assert bob.get("/v1/models").status_code == 401
        assert bob.get("/v1/models", auth=("bob", "first of bob")).status_code == 401
        assert bob.get("/v1/models", auth=("bob", "second of bob")).is_success
        post("users/remove", name="bob").raise_for_status()
        assert bob.get("/v1/models", auth=("bob", "second of bob")).status_code == 401
    assert "whose chats are still here" in error_of(post("users/add", name="bob", password="another Bob"), 409)
    post("settings/folders/remove", path=str(store)).raise_for_status()
    assert server.http.get("/v1/models/tiny:1b").status_code == 404


@pytest.fixture
def _quick_hashes(monkeypatch):
    monkeypatch.setattr("loadstone.api.auth.user_file._COST", {"n": 2, "r": 1, "p": 1})


@pytest.mark.usefixtures("_quick_hashes")
def test_there_is_always_an_administrator(tmp_path):
    roster = Roster(Access(hosts=("behind.proxy",)), tmp_path)
    roster.add("ada", PASSWORD, is_admin=False)
    assert (roster.person("ada").is_admin, roster.person("ada").is_default_owner) == (True, True)
    with pytest.raises(LoadstoneError, match="its only user stays"):
        roster.remove("ada")
    roster.add("bob", PASSWORD, is_admin=False)
    for change in (lambda: roster.remove("ada"), lambda: roster.set_role("ada", is_admin=False)):
        with pytest.raises(LoadstoneError, match="only administrator"):
            change()
    for name, password in [("ADA", PASSWORD), ("", PASSWORD), ("a:b", PASSWORD), ("#c", PASSWORD), ("d", " short  ")]:
        with pytest.raises(LoadstoneError):
            roster.add(name, password, is_admin=False)
    roster.set_role("bob", is_admin=True)
    roster.remove("ada")
    assert (roster.person("bob").is_admin, roster.person("bob").is_default_owner) == (True, False)
    local = Roster(Access(default_owner="ada"), tmp_path)
    with pytest.raises(LoadstoneError, match="would show the chats of ada"):
        local.remove("bob")
    with pytest.raises(LoadstoneError, match="has been a user named ada"):
        local.add("ada", PASSWORD, is_admin=True)
    local.add("ada", PASSWORD, is_admin=True, is_returning=True)
    for name in ("bob", "ada"):
        local.remove(name)
    assert not local.passwords
    with pytest.raises(LoadstoneError, match="password file"):
        Roster(Access(users=(("eve", "e"),)), tmp_path).remove("eve")


@pytest.mark.usefixtures("_quick_hashes")
@pytest.mark.parametrize(("key", "needs_key"), [(None, False), ("printed", True)])
def test_users_that_a_keys_holder_added_never_take_over(tmp_path, key, needs_key):
    Roster(Access(api_key=key), tmp_path).add("ada", PASSWORD, is_admin=True)
    flags = read_flags([f"--data-dir={tmp_path}", "--listen"])
    assert bool(_access(flags, tmp_path).api_key) == needs_key
    (tmp_path / "people" / "users.json").write_text('{"version": 1, "users": {"ada": {"password": ""}}}')
    with pytest.raises(BadFileError, match="damaged"):
        _access(flags, tmp_path)


def test_version_1_of_the_users_and_the_preferences(tmp_path):
    (tmp_path / "people").mkdir()
    shutil.copy(DATA / "stored" / "users-v1.json", tmp_path / "people" / "users.json")
    shutil.copy(DATA / "stored" / "preferences-v1.json", tmp_path / "preferences.json")
    roster = Roster(Access(), tmp_path)
    assert (roster.person("ada").is_admin, roster.holder_of("loadstone-sample")) == (True, "ada")
    assert is_hash_of(roster.hashes["ada"], PASSWORD)
    assert Preferences(Settings((tmp_path,), *[tmp_path] * 4)).saved == Saved(
        (Path("/srv/models"),), (Path("/var/lib/ollama"),), (Alias("gpt-*", None),), 600, ("documents",)
    )


def test_a_models_name_stays_text_in_a_snippet():
    name = 'it\'s "é" $(x) `y` \\ (2)'
    clients = snippets("http://box:1", name, "key", on_windows=False)
    assert tomllib.loads(clients["Codex"].blocks["~/.codex/config.toml"])["model"] == name
    assert json.loads(shlex.split(clients["curl"].blocks["Terminal"])[-1])["model"] == name
    assert f"ANTHROPIC_MODEL={name}" in shlex.split(clients["Claude Code"].blocks["Terminal"])
