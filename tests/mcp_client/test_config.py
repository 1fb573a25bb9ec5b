"""The `mcpServers` JSON: what is read of it, what is kept secret, and who may add it."""

import json
import stat
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.errors import BadFileError, ForbiddenError, LoadstoneError
from loadstone.generation.hosted_tools import HostedTool, named_for_model
from loadstone.generation.tools import Function
from loadstone.mcp_client.config import pasted_servers, read_servers
from loadstone.mcp_client.locality import refusal_of_commands
from loadstone.mcp_client.masking import Masking, shown_target
from loadstone.mcp_client.servers import McpServers
from loadstone.people import Person, acting_as
from loadstone.settings import Settings

BOB = Person("bob", is_admin=False)
FILES = '"files": {"command": "npx", "args": ["-y", "server-files", 8080], "env": {"DEBUG": true}}'


def one(**entry):
    return read_servers({"it": entry}, "a test")["it"]


def servers_in(folder, **from_file):
    return McpServers(Settings((folder,), folder, folder, folder, folder, mcp_servers=from_file))


@pytest.mark.parametrize(
    "text",
    [
        f'{{"globalShortcut": "", "mcpServers": {{{FILES}}}}}',
        f'\ufeff{{\r\n"servers": {{{FILES}}}, "inputs": []}}\r\n',
        f'```json\n"mcpServers": {{{FILES}}}\n```',
        f"{{{FILES}}}",
        f"  {FILES},\n",
    ],
)
def test_a_whole_file_or_a_part_of_one_can_be_pasted(text):
    ((name, config),) = read_servers(pasted_servers(text), "a test").items()
    assert (name, config.command, config.args) == ("files", "npx", ("-y", "server-files", "8080"))
    assert config.env == {"DEBUG": "true"}


def test_each_apps_spelling_is_read_and_what_has_no_effect_is_named():
    entries = [{"url": "https://a.test/mcp"}, {"serverUrl": "https://a.test/sse/?k=1"}]
    entries += [{"url": "https://a.test/sse", "type": kind} for kind in ("streamable-http", "streamableHttp", "http")]
    assert [one(**entry).transport for entry in entries] == ["http", "sse", "http", "http", "http"]
    assert [one(command="a", timeout=given).seconds for given in (60, 60_000)] == [60, 60]
    assert one(command="a", autoApprove=["b"], alwaysAllow=[], headers={"c": "d"}).unused == ("autoApprove", "headers")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"a": {"env": {"KEY": "hunter2"},\n}}', "in line "),
        ('{"command": "hunter2"}', "needs a name"),
        ('{"mcpServers": {}}', "no server in that"),
        ('{"a": {"command": "x"}, "a": {"command": "hunter2"}}', "same name twice"),
        ('{"a": {"command": "x", "url": "http://hunter2"}}', "either a"),
        ('{"a": {"command": "x", "args": "hunter2"}}', "args must be a list"),
        ('{"a": {"command": "x", "env": {"KEY": ["hunter2"]}}}', "each value in env must be text"),
        ('{"a": {"url": "file:///hunter2"}}', "url should look like"),
        ('{"a": {"url": "http://a.test", "type": "stdio"}}', "its type"),
        ('{"a": {"url": "http://a.test", "headers": {"Key": "hunter2\\nB: c"}}}', "one line of ASCII"),
        ('{"a": {"command": "x", "disabled": "false"}}', "true or false"),
        ('{"a": {"command": "x", "users": true}}', "a list of names"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_quoted(text, words):
    with pytest.raises(BadFileError, match=words) as refusal:
        read_servers(pasted_servers(text), "a test")
    assert "hunter2" not in str(refusal.value)


_KEYS = st.sampled_from(["command", "args", "env", "url", "headers", "type", "timeout", "users", "cwd", "disabled"])
_ATOMS = (
    st.none() | st.booleans() | st.floats() | st.sampled_from(["", "x", "http://a", "http://[", "${", "\ud800", "\0"])
)
_VALUES = _ATOMS | st.lists(_ATOMS, max_size=2) | st.dictionaries(st.sampled_from(["", "KEY", "="]), _ATOMS, max_size=2)


@settings(max_examples=150)
@given(st.sampled_from([{}, {"command": "x"}, {"url": "http://a"}]), st.dictionaries(_KEYS, _VALUES, max_size=2))
def test_any_entry_is_read_or_clearly_refused(base, more):
    with suppress(BadFileError):
        config = read_servers(pasted_servers(json.dumps({"a": base | more})), "a test")["a"].filled_in()
        assert shown_target(config).encode()


def test_variables_are_filled_in(monkeypatch):
    monkeypatch.setenv("MY_KEY", "k")
    env = {"A": "${env:MY_KEY}!", "MY_KEY": "${MY_KEY}", "OWN": "o"}
    config = one(command="x", args=["${userHome}${/}notes", "Key:${OWN}"], env=env).filled_in()
    assert (config.args, config.env) == ((str(Path.home() / "notes"), "Key:${OWN}"), env | {"A": "k!", "MY_KEY": "k"})
    with pytest.raises(LoadstoneError, match="need the variable NO_SUCH_KEY"):
        one(url="https://a.test", headers={"Key": "${env:NO_SUCH_KEY}"}).filled_in()


def test_secrets_are_hidden_and_other_values_only_in_errors():
    env = {"API_KEY": 'say "please"', "HEADERS": '{"a": "ntn_1a2b3c4d5e6f7g8h9i0j"}', "DB": "pg://me:s3cret@db/a"}
    env |= {"MAX_TOKENS": "4096", "REGION": "eu-west-1", "PRIVATE_KEY": "/home/me/id.pem"}
    config = one(command="run", args=["--token", "abcd", "--header", "Authorization: Bearer wxyz", "/srv"], env=env)
    secrets = ['say "please"', r"say \"please\"", "ntn_1a2b3c4d5e6f7g8h9i0j", "s3cret", "abcd", "wxyz"]
    plain, masking = "4096 eu-west-1 /home/me/id.pem", Masking(config)
    assert masking.of_secrets(" ".join([*secrets, plain])) == "[hidden] " * 6 + plain
    assert masking.of_all_values(plain) == "[hidden] [hidden] [hidden]"
    assert shown_target(config) == "run --token [hidden] --header Authorization: Bearer [hidden] /srv"
    assert shown_target(one(url="https://me:pw@a.test:8443/s/key/mcp?k=v")) == "https://a.test:8443"


@pytest.mark.parametrize(
    ("peer", "headers", "flags", "is_taken"),
    [
        ("127.0.0.1", {"host": "127.0.0.1:7860"}, {}, True),
        ("::1", {"host": "[::1]:7860"}, {}, True),
        ("127.0.0.1", {"host": "localhost:7860"}, {"listen": True, "allow_host": []}, True),
        ("192.0.2.7", {"host": "localhost:7860"}, {"listen": True}, False),
        ("127.0.0.1", {"host": "192.0.2.1"}, {"listen": True}, False),
        ("127.0.0.1", {"host": "localhost:7860", "x-forwarded-for": "127.0.0.1"}, {}, False),
        ("127.0.0.1", {"host": "localhost:7860", "forwarded": "for=192.0.2.7"}, {}, False),
        ("127.0.0.1", {"host": "localhost:7860"}, {"share": True}, False),
        ("127.0.0.1", {"host": "localhost:7860"}, {"allow_host": ["chat.test"]}, False),
        ("127.0.0.1", {"host": "localhost:7860"}, {"allow_origin": ["https://chat.test"]}, False),
    ],
)
def test_a_command_is_taken_only_from_a_browser_on_this_machine(peer, headers, flags, is_taken):
    assert (refusal_of_commands(peer, headers, flags) == "") == is_taken


def test_an_administrator_adds_servers_and_says_who_may_use_them(tmp_path):
    servers = servers_in(tmp_path, fixed={"command": "x", "users": "everyone"}, own={"command": "x", "users": ["ann"]})
    web = '"web": {"url": "https://a.test"}'
    for local in (FILES, '"key": {"url": "https://a.test/${env:HOME}"}'):
        with pytest.raises(ForbiddenError, match="Not from there"):
            servers.add(f"{web}, {local}", refusal_of_commands="Not from there.")
    assert list(servers.all()) == ["fixed", "own"]
    assert servers.add(web, refusal_of_commands="Not from there.") == ["web"]
    assert servers.add(FILES, refusal_of_commands="") == ["files"]
    with pytest.raises(LoadstoneError, match="The settings file has"):
        servers.add('"own": {"command": "y"}', refusal_of_commands="")
    with acting_as(BOB):
        assert list(servers.usable()) == ["fixed"]
        adding = {"text": web, "refusal_of_commands": ""}
        for change in (lambda: servers.add(**adding), lambda: servers.change("web"), lambda: servers.remove("web")):
            with pytest.raises(ForbiddenError, match="Only an administrator"):
                change()
    servers.change("web", users=["bob"])
    servers.change("files", users="everyone", disabled=True)
    with acting_as(BOB):
        assert list(servers_in(tmp_path).usable()) == ["web"]
    assert sys.platform == "win32" or stat.S_IMODE((tmp_path / "mcp.json").stat().st_mode) == 0o600

    (tmp_path / "mcp.json").write_text(newer := '{"version": 2}')
    with pytest.raises(BadFileError, match="a newer Loadstone"):
        servers_in(tmp_path).add(web, refusal_of_commands="")
    assert (tmp_path / "mcp.json").read_text() == newer


def names_for(pairs, taken=()):
    return list(named_for_model([HostedTool(Function(name, "", {}), print, server) for server, name in pairs], taken))


def test_a_tool_keeps_its_name_unless_that_clashes_or_cannot_be_written():
    pairs = [("a", "read"), ("a", "find"), ("my docs", "find"), ("a", "get-page.v2"), ("a", "add"), ("a", "import")]
    assert names_for(pairs, ["add"]) == ["read", "a_find", "my_docs_find", "get_page_v2", "a_add", "tool_import"]


@given(st.lists(st.tuples(st.text("a_é", max_size=2), st.text("a2_-é", max_size=4) | st.just("a" * 70)), max_size=8))
def test_every_tool_gets_a_name_of_its_own(pairs):
    names = names_for(pairs, ["a"])
    assert len(names) == len(pairs)
    assert all(name.isidentifier() and name.isascii() and len(name) <= 64 and name != "a" for name in names)
