"""The settings of the MCP server in mcp_server.py, and a model that calls its tools on cue."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from scripts.harness import free_port
from tests.support.chats import with_template
from tests.support.client import wait_until

TOKEN = "open-sesame"
MARKUP = '<img src="http://127.0.0.1:9/x.png" onerror="throw 1"> **bold** <script>throw 2</script>'
_PROGRAM = [str(Path(__file__).with_name("mcp_server.py"))]
# A message that is a cue is said again at the prompt's end, from where the script goes on.
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}[assistant]"
    "{{ messages[-1].content if messages[-1].content.startswith('#') else '#then' }}"
)
_CALLS = {
    "#add": ("add", {"a": 41}),
    "#draw": ("draw", {"text": MARKUP}),
    "#long": ("repeat_text_v2", {"text": "All work and no play. ", "times": 4000}),
    "#wait": ("wait", {"seconds": 600}),
    "#hang": ("hang", {}),
    "#crash": ("crash", {}),
    "#other": ("web_add", {"a": 1, "b": 2}),
}


class Journal:
    """What the server has done."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def lines(self):
        return self.path.read_text().splitlines()

    def wait_for(self, start):
        wait_until(lambda: any(line.startswith(start) for line in self.lines()), 90)
        return next(line for line in self.lines() if line.startswith(start))


def by_stdio(journal):
    environment = {"JOURNAL": str(journal.path), "NOTES_TOKEN": TOKEN, "REGION": "eu-west-1"}
    return {"command": sys.executable, "args": _PROGRAM, "env": environment}


@contextmanager
def by_http(journal):
    port = free_port()
    url = f"http://127.0.0.1:{port}/mcp"

    def is_up():
        with suppress(httpx2.TransportError):
            return httpx2.get(url, trust_env=False).status_code == 401

    with subprocess.Popen([sys.executable, *_PROGRAM, str(port)], env=by_stdio(journal)["env"]) as process:
        try:
            wait_until(is_up, 90)
            yield {"url": url, "headers": {"Authorization": f"Bearer {TOKEN}"}}
        finally:
            process.kill()


def write_caller(folder, last_words="Done."):
    script = []
    for cue, (name, arguments) in _CALLS.items():
        call = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
        script += [cue, "Let me add.", call] if cue == "#add" else [cue, call]
    with_template(folder, [*script, "#then", last_words], _TEMPLATE)
