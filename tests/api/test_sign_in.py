"""Passwords, sessions, and what keeps the data from the machine's other accounts."""

import json
import os
import stat
from contextlib import closing

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone.api.access import Access
from loadstone.api.auth.accounts import Accounts, TooManyGuessesError, UnauthorizedError
from loadstone.api.auth.default_owner import settle_default_owner
from loadstone.api.auth.password_file import read_users
from loadstone.api.auth.sessions import Sessions
from loadstone.api.auth.throttle import Throttle
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import ChatSettings, Trace
from loadstone.chat.workspaces import own_database
from loadstone.cli import read_flags
from loadstone.errors import BadFileError
from loadstone.privacy import make_private
from scripts.harness import add_exchange
from tests.support.chats import texts
from tests.support.client import error_of
from tests.support.data import DATA

pytestmark = pytest.mark.no_torch
USERS = ("ada", "a"), ("bob", "b")


@pytest.mark.parametrize(
    "saved", ["# user:password\nada:a#1\n#bob:b", " ; who may sign in, and how\nada:a#1, # bob:b, eve:e\n// cy:c"]
)
def test_a_comment_in_the_password_file_is_no_account(tmp_path, saved):
    (tmp_path / "users").write_text(saved)
    assert read_users(tmp_path / "users") == (("ada", "a#1"),)


def test_a_name_given_twice_is_refused(tmp_path):
    (tmp_path / "users").write_text("ada:a\nbob:b\nada:c")
    with pytest.raises(BadFileError, match="Line 3 of users names ada a second time"):
        read_users(tmp_path / "users")


@pytest.mark.parametrize(
    "stored", [{"api_key": ""}, {"api-key": " "}, {"api_key": False}, {"gradio_auth_path": []}, {"apiKey": "a"}]
)
def test_a_blank_or_misspelt_guard_in_the_settings_starts_no_open_server(tmp_path, stored):
    (tmp_path / "settings.json").write_text(json.dumps(stored))
    with pytest.raises(BadFileError, match=next(iter(stored))):
        read_flags([f"--data-dir={tmp_path}"])
    read_flags([f"--data-dir={tmp_path}", "--api-key=a", "--gradio-auth-path=a"])


def test_the_chats_from_before_a_sign_in_have_one_owner(tmp_path):
    def default_owners(users, key):
        accounts = Accounts(
            Access(api_key=key, users=users, default_owner=settle_default_owner(tmp_path, users, bool(key))), tmp_path
        )
        people = [accounts.person(accounts.check(*pair, "")) for pair in (*users, *[("", key)] * bool(key))]
        return [person.name for person in people if person.is_default_owner]

    assert default_owners(USERS, "key") == [""]
    assert default_owners(USERS, None) == default_owners(USERS[::-1], "key") == ["ada"]
    assert json.loads((tmp_path / "people" / "heir.json").read_text()) == {"version": 1, "user": "ada"}
    assert default_owners((), "key") == [""]
    (tmp_path / "people" / "heir.json").write_text('{"version": 2}')
    with pytest.raises(BadFileError, match="newer Loadstone"):
        settle_default_owner(tmp_path, (), has_key=False)


@pytest.mark.parametrize(("has_key", "default_owner"), [(False, "ada"), (True, None)])
def test_chats_that_went_to_a_comment_join_those_of_their_real_owner(tmp_path, has_key, default_owner):
    (tmp_path / "people").mkdir()
    (tmp_path / "people" / "heir.json").write_text('{"version": 1, "user": "# user"}')
    chats = {}
    for word, path in {"older": tmp_path / "chats.db", "newer": own_database(tmp_path, default_owner or "")}.items():
        with closing(ChatStore(path)) as store:
            chats[word] = store.create(word, ChatSettings()).id
            for turn in "12":
                reply = add_exchange(store, chats[word], f"{word} {turn}")
                store.save_reply(reply, f"yes {turn}", "done", {}, Trace(f"{word} prompt", "", [], []))

    assert [settle_default_owner(tmp_path, USERS, has_key) for _ in range(2)] == [default_owner, default_owner]
    with closing(ChatStore(tmp_path / "chats.db")) as store, closing(store.database) as database:
        for word, chat in chats.items():
            assert texts(store, chat) == [f"{word} 1", "yes 1", f"{word} 2", "yes 2"]
            assert store.trace(store.thread(chat)[-1].id).prompt == f"{word} prompt"
        with database.transaction() as db:
            assert db.execute("SELECT count(*) FROM message_words('newer')").fetchone() == (2,)


@given(st.lists(st.tuples(st.floats(0, 5), st.integers(0, 50)), min_size=100, max_size=300))
def test_more_addresses_buy_no_more_guesses(attempts):
    now, looked_at = 0.0, 0
    throttle = Throttle(lambda: now)
    throttle.succeeded("owner")
    for number, (pause, address) in enumerate(attempts):
        now += pause
        if not throttle.seconds_to_wait(str(address)):
            throttle.failed(str(address), f"guess {number}")
            looked_at += 1
    assert 5 <= looked_at <= 5 + 6 + now / 60  # the free ones, those after 1 to 32 s, and then one a minute
    assert throttle.seconds_to_wait("owner") == 0


@pytest.mark.parametrize("user", ["ada", "nobody", ""])
def test_while_guesses_have_to_wait_the_right_one_tells_nothing(tmp_path, user):
    accounts = Accounts(Access(api_key="key", users=USERS), tmp_path)
    for password in ["outdated"] * 20 + [*"1234"]:
        with pytest.raises(UnauthorizedError):
            accounts.check(user, password, "here")
    for password in ("5", "a", "key"):
        with pytest.raises(TooManyGuessesError):
            accounts.check(user, password, "there")
    assert accounts.check("bob", "b", "here") == "bob"


def test_a_session_outlasts_a_restart_but_not_its_password_or_its_month(tmp_path, monkeypatch):
    token = Sessions(path := tmp_path / "sessions.json", {"ada": "lovelace"}.copy).begin("ada")
    assert (token in path.read_text(), "lovelace" in path.read_text()) == (False, False)
    for passwords, account in [({"ada": "lovelace"}, "ada"), ({"ada": "new"}, None), ({"bob": "lovelace"}, None)]:
        assert Sessions(path, passwords.copy).account_of(token) == account
    monkeypatch.setattr("time.time", lambda: 1_800_000_000)
    assert Sessions(DATA / "stored" / "sessions-v1.json", {"ada": "lovelace"}.copy).account_of("token") == "ada"
    monkeypatch.setattr("time.time", lambda: 4_000_000_000)
    assert Sessions(path, {"ada": "lovelace"}.copy).account_of(token) is None


def test_a_browser_signs_in_and_out_and_a_program_is_challenged(start_server, tmp_path):
    (tmp_path / "users.txt").write_text("ada:a")
    (tmp_path / "data").mkdir(0o755)
    server = start_server(f"--gradio-auth-path={tmp_path}/users.txt")
    assert stat.S_IMODE((tmp_path / "data").stat().st_mode) == 0o700
    program, browser = server.http, httpx2.Client(base_url=server.url, headers={"Accept": "text/html"}, trust_env=False)
    refused = program.get("/v1/models", auth=("ada", "b"))
    assert ("HTTP Basic" in error_of(refused, 401), refused.headers["WWW-Authenticate"][:5]) == (True, "Basic")
    assert "WWW-Authenticate" not in program.get("/v1/models", headers={"Referer": server.url}).headers

    door = browser.get("/docs").headers["location"]
    wrong = browser.post(door, data={"user": "<b>", "password": "a"})
    assert (wrong.status_code, "Wrong user name" in wrong.text, "<b>" in wrong.text) == (401, True, False)
    right = {"user": "ada", "password": "a"}
    assert browser.post(door, data=right, headers={"Origin": "http://other.test"}).status_code == 403
    for elsewhere in ("//other.test", "/\\other.test", "http://other.test", "/\t/other.test"):
        assert browser.post("/sign-in", params={"next": elsewhere}, data=right).headers["location"] == "/"
    welcome = browser.post(door, data=right)
    assert (welcome.headers["location"], "HttpOnly" in welcome.headers["set-cookie"]) == ("/docs", True)
    assert browser.get("/v1/models").status_code == 200
    copied = {"Cookie": welcome.headers["set-cookie"].partition(";")[0]}
    assert program.get("/v1/models", headers=copied).status_code == 200
    assert browser.post("/sign-out").headers["location"] == "/sign-in"
    assert program.get("/v1/models", headers=copied).status_code == 401

    guesses = [program.get("/v1/models", auth=("ada", f"guess {number}")) for number in range(40)]
    slowed = [one for one in guesses if one.status_code == 429]
    assert (len(slowed) > 25, int(slowed[0].headers["Retry-After"])) == (True, 1)


@pytest.mark.parametrize("mode", [0o755, 0o1777])
def test_no_other_account_can_read_the_data_under_the_usual_umask(tmp_path, mode):
    def open_to_others(path):
        steps = [path, *(parent for parent in path.parents if parent.is_relative_to(tmp_path))]
        return all(step.stat().st_mode & 0o055 for step in steps)

    before = os.umask(0o022)
    try:
        tmp_path.chmod(mode)
        (tmp_path / "people").mkdir()
        (tmp_path / "people" / "bob.db").touch()
        make_private(tmp_path)
        (tmp_path / "training").mkdir(exist_ok=True)
        (tmp_path / "training" / "examples.json").touch()
        with closing(ChatStore(tmp_path / "chats.db")):
            files = [path for path in tmp_path.rglob("*") if path.is_file()]
            assert (len(files), [*filter(open_to_others, files)]) == (5, [])
    finally:
        os.umask(before)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == (0o700 if mode == 0o755 else mode)
