"""Real servers that work, fail, hang and die."""

import sys
from contextlib import closing

import psutil
import pytest

from loadstone.mcp_client.failure import ServerError
from loadstone.mcp_client.servers import McpServers
from loadstone.settings import Limits, Settings
from scripts.harness import free_port
from tests.support.client import wait_until
from tests.support.tool_servers import TOKEN, Journal, by_stdio

pytestmark = pytest.mark.slow


def running(folder, seconds=120, **entries):
    limits = Limits(tool_seconds=seconds)
    return closing(McpServers(Settings((folder,), folder, folder, folder, folder, limits, mcp_servers=entries)))


def test_a_server_starts_when_needed_and_again_after_a_crash_and_ends_with_loadstone(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "not for the server")
    journal = Journal(tmp_path / "journal")
    with running(tmp_path, notes=by_stdio(journal)) as servers:
        server = servers.get("notes")
        assert journal.lines() == []
        listings = [servers.run(server.list_tools) for _ in range(3)]
        tools = {tool.name: tool for listing in listings for tool in listing.result()}

        def call(name, **arguments):
            return servers.run(server.call, tools[name], arguments)

        assert call("environment").result().text == "[hidden] eu-west-1 unset"
        assert call("add").result().is_error
        drawn = call("draw", text="A ball").result()
        assert (drawn.text[:33], drawn.images[0].data[:4]) == ("A ball\n[Left out: image/svg+xml, ", b"\x89PNG")
        long = call("repeat-text.v2", text="ab", times=600_000).result().text
        assert long == "ab" * 500_000 + "\n[Cut here. Of 1,200,000 characters, the first 1,000,000 are kept.]"

        with pytest.raises(ServerError, match="It ended without answering") as crash:
            call("crash").result()
        assert str(crash.value) == "It ended without answering. The call may or may not have had its effect."
        assert "the token [hidden] has expired" in caplog.text
        assert call("add", a=41).result().text == "42"
        assert journal.lines() == ["started", "started", "add 41 1"]

        call("hang")
        process = psutil.Process(int(journal.wait_for("hanging").split()[1]))
        assert servers.run(server.list_tools).result()  # for another chat, which must not end that call
        assert journal.lines().count("started") == 2
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    assert TOKEN not in caplog.text


def test_a_server_that_cannot_start_says_why(tmp_path):
    dying = "import os, sys; sys.exit('\x1b[31mNo\x07 luck with ' + os.environ['WORD'])"
    cases = {
        "The command no-such-program was not found": {"command": "no-such-program -y it"},
        "It ended without answering.\nNo luck with [hidden]": {
            "command": sys.executable, "args": ["-c", dying], "env": {"WORD": "swordfish"},
        },
        "cwd names does not exist": {"command": sys.executable, "cwd": str(tmp_path / "gone")},
        "It cannot be reached": {"url": f"http://127.0.0.1:{free_port()}/mcp"},
    }  # fmt: skip
    for words, entry in cases.items():
        with running(tmp_path, it=entry) as servers:
            error = servers.run(servers.get("it").list_tools).exception()
            assert words in f"{error}\n{error.printed}"
    with running(
        tmp_path, 1, it={"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}
    ) as servers:
        assert "It did not answer in 1 s" in str(servers.run(servers.get("it").list_tools).exception())
