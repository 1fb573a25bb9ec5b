"""Extensions, through the chat and the API: our own kind, and text-generation-webui's."""

import json
import re
from contextlib import ExitStack, closing
from dataclasses import replace
from urllib.parse import unquote

import pytest

from loadstone.chat.store.records import ChatSettings
from loadstone.chat.variants import Variant
from loadstone.errors import LoadstoneError
from loadstone.extension import workers
from loadstone.people import Person, acting_as
from loadstone.shared import SharedState
from scripts.harness import ROOT
from tests.support.chats import answer, prompt_of, texts, with_template, write_extension
from tests.support.client import HELLO, chat, complete, error_of, is_running, pieces, say, wait_until
from tests.support.models import GREETING

EVERY_HOOK = """
    import os
    @extension.input
    def _(text, reply):
        reply.state["asked"] = text
        return text.upper()
    @extension.messages
    def _(messages, reply):
        return [Message("system", "Rule."), *messages]
    @extension.prompt
    def _(text, reply):
        return "Start. " + text
    @extension.logits
    def _(logits, step):
        assert "gradio" not in __import__("sys").modules
        if len(step.written) == 1:
            logits[step.encode(" three")[-1]] += 1000
        return logits
    @extension.output
    def _(text, reply):
        return f"{text} ({reply.state.get('asked')})"
    @extension.route("POST", "echo")
    def _(request):
        if not request.body:
            raise Refusal("Say something.")
        return {"body": request.body.decode(), "query": 1 / int(request.query["n"])}
"""
CLASSIC = """
    from modules import shared
    from modules.logging_colors import logger
    params = {"mark": "?", "display_name": "Classic"}
    def setup():
        params["mark"] *= 2
    def history_modifier(history):
        history["internal"].insert(0, ["Old", "Older"])
        return history
    def state_modifier(state):
        state["max_new_tokens"], state["context"], state["stream"] = 1, "Rule.", False
        return state
    def chat_input_modifier(text, visible_text, state):
        return text + "1", visible_text + " (seen)"
    def input_modifier(string, state, is_chat=False):
        return f"{string}2 {is_chat}"
    def bot_prefix_modifier(string, state):
        return string + "One"
    def output_modifier(string):
        return f"{string}{params['mark']} {shared.model_name} {shared.settings['classic-mark']}"
"""


@pytest.fixture
def start(app_settings, tmp_path):
    with_template(tmp_path / "models" / "plain", ["One", " two", " three"])
    with ExitStack() as stack:

        def with_extensions(model="plain", stored=None, **sources):
            for name, source in sources.items():
                if source is not None:
                    write_extension(tmp_path, name, source)
            settings = replace(app_settings, extensions=tuple(sources), stored=stored or {}, spare_worker=False)
            shared = stack.enter_context(closing(SharedState(settings)))
            if model:
                shared.models.load(model)
            return shared

        yield with_extensions


def test_every_hook_in_a_chat(start):
    shared = start(all=EVERY_HOOK)
    chat_id = shared.chats.send(None, "a", {})
    assert answer(shared, chat_id).content == "One three (a)"
    assert prompt_of(shared, shared.chats.send(chat_id, "b", {})) == (
        "Start. [system]Rule.\n[user]A\n[assistant]One three\n[user]B\n[assistant]"
    )
    assert texts(shared.chats.store, chat_id) == ["a", "One three (a)", "b", "One three (b)"]
    shared.free_text.notebooks.save("x", "me")
    shared.free_text.start(ChatSettings())
    shared.free_text.task.ended.wait(30)
    assert shared.free_text.notebooks.page().text == "xOne three (x)"


@pytest.mark.no_torch
def test_the_same_hooks_in_the_api_and_only_when_enabled(start_server, tmp_path):
    with_template(tmp_path / "models" / "plain", ["One", " two", " three"])
    write_extension(tmp_path, "all", EVERY_HOOK)
    write_extension(tmp_path, "idle", f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "settings.json").write_text('{"Extensions": ["ALL"], "all-colour": 1}')
    server = start_server("--verbose", "--model=plain", "--extensions", "missing")
    assert list(pieces(chat(server, stream=True))) == ["One three (Hello)"]
    assert [choice.text for choice in complete(server, "x", n=2, echo=True).choices] == ["xOne three (x)"] * 2
    log = server.log.read_text()
    assert "Start. [system]Rule.\n[user]HELLO" in log
    assert ("no extension named 'missing'" in log, "no setting named colour" in log) == (True, True)
    assert not (tmp_path / "ran").exists()
    ids = server.http.post("/v1/completions", json={"prompt": [5]})
    assert "given as token ids" in unquote(ids.headers["X-Loadstone-Warning"])

    def echo(body, n):
        return server.http.post(f"/extensions/all/echo?n={n}", content=body)

    assert error_of(echo("", 1)) == "all: Say something."
    assert echo("hi", 2).json() == {"body": "hi", "query": 0.5}
    assert "--extensions NAME" in error_of(server.http.get("/extensions/idle/x"), 404)
    assert "all failed in its route echo, and has been switched off. ZeroDivisionError" in error_of(echo("hi", 0), 500)
    assert list(pieces(chat(server, HELLO, stream=True))) == ["One", " two", " three"]


def test_an_extension_that_raises_is_named_and_switched_off_and_the_reply_goes_on(start):
    bad = {
        f"bad_{hook}": f"@extension.{hook}\ndef _(*_): raise SystemExit('no')" for hook in ("input", "logits", "output")
    }
    bad |= {f"bad_{hook}": f"@extension.{hook}\ndef _(*_): pass" for hook in ("messages", "prompt")}
    shared = start(**bad, broken="def (", good="def output_modifier(text): return text + '.'")
    chat_id = shared.chats.send(None, "a", {})
    reply = answer(shared, chat_id)
    assert (reply.status, reply.content) == ("done", "One two three.")
    assert sorted(note.split()[2] for note in reply.details["notes"]) == sorted(bad)
    assert [one.name for one in shared.extensions.enabled if one.is_on] == ["good"]
    assert "SyntaxError" in shared.extensions.get("broken").problem
    assert "notes" not in answer(shared, shared.chats.send(chat_id, "b", {})).details


def test_a_script_of_text_generation_webuis_runs_unchanged(start):
    shared = start(stored={"classic-mark": "!"}, classic=CLASSIC)
    chat_id = shared.chats.send(None, "a", {})
    assert prompt_of(shared, chat_id) == "[system]Rule.\n[user]Old\n[assistant]Older\n[user]a12 True\n[assistant]One"
    assert texts(shared.chats.store, chat_id) == ["a (seen)", " two!! plain !"]
    assert shared.extensions.get("classic").notes == [
        "Its changes to these parts of the state have no effect here: stream."
    ]


def test_what_is_not_offered_is_named_at_load(start):
    lazy = """
        from modules import shared
        input_hijack = {}
        def custom_generate_reply():
            from modules import chat
            return shared.model
    """
    writer = "from modules import shared\nshared.model_name = 'x'"
    extensions = start(None, lazy=lazy, eager="import modules.text_generation", writer=writer).extensions
    notes = " ".join(extensions.get("lazy").notes)
    assert all(name in notes for name in ("modules.chat", "shared.model.", "custom_generate_reply", "input_hijack"))
    assert "modules.text_generation" in extensions.get("eager").notes[0]
    assert "read-only" in extensions.get("writer").problem
    assert [one.is_on for one in extensions.enabled] == [True, False, False]


def test_input_hooks_run_once_in_a_comparison(start):
    shared = start(more="def input_modifier(text): return text + '!'")
    chat_id = shared.chats.send(None, "a", {}, variants=[Variant(), Variant(soft_prompt="kobold-fp32")])
    prompts = [shared.chats.store.trace(one).prompt for one in answer(shared, chat_id).versions]
    assert prompts == ["[user]a!\n[assistant]"] * 2


ADD = '''
    @extension.tool
    def add(a: int, b: int = 1) -> int:
        """Adds up."""
        return a + b
'''


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ('{"name": "add", "arguments": {"a": "41"}}', "42"),
        ('{"name": "add", "arguments": {"b": 1}}', "Error in the arguments: a Field required."),
        ("add(1)", 'Error: write one call, as JSON with "name" and "arguments".'),
    ],
)
def test_a_tools_result_goes_back_to_the_model(start, tmp_path, call, result):
    # After a result, the template ends in a token that comes after the call in the script.
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}{{ 'Then' if messages | length > 2 }}"
    with_template(
        tmp_path / "models" / "caller", ["Wait. ", "<tool_call>", call, "</tool_call>", "Then", "Done."], template
    )
    shared = start("caller", maths=ADD)
    chat_id = shared.chats.send(None, "a", {})
    reply, prompt = answer(shared, chat_id), prompt_of(shared, chat_id)
    assert (reply.content, [one["result"] for one in reply.details["tool_calls"]]) == ("Wait.\n\nDone.", [result])
    written = f"\n<tool_call>\n{call}\n</tool_call>" if call.startswith("{") else f"<tool_call>{call}</tool_call>"
    assert prompt.endswith(f"|Wait.{written}|<tool_response>\n{result}\n</tool_response>|Then")
    described = json.loads(prompt.split("\n")[2])
    assert (described["description"], described["parameters"]["required"]) == ("Adds up.", ["a"])


def test_hooks_and_tools_know_who_is_asking_and_the_model_cannot_say_otherwise(start, tmp_path):
    source = """
        @extension.tool
        def whoami(user: User) -> str:
            return f"{user.name} {user.is_admin}"
        @extension.output
        def _(text, reply):
            return f"{reply.user.name} {reply.user.is_admin}"
    """
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}{{ 'Then' if messages | length > 2 }}"
    with_template(
        tmp_path / "models" / "caller", ["<tool_call>", '{"name": "whoami"}', "</tool_call>", "Then", "."], template
    )
    shared = start("caller", who=source)
    with acting_as(Person("bob", is_admin=False)):
        chat_id = shared.chats.send(None, "a", {})
        reply, prompt = answer(shared, chat_id), prompt_of(shared, chat_id)
    assert (reply.content, reply.details["tool_calls"][0]["result"]) == ("bob False", "bob False")
    assert json.loads(prompt.split("\n")[2])["parameters"]["properties"] == {}
    claimed = shared.extensions.chain(shared.models.current, is_chat=True).tools["whoami"].run({"user": {"name": "a"}})
    assert "Extra inputs are not permitted" in claimed


def test_a_remembered_setting_lasts_until_the_settings_file_is_edited(start, tmp_path):
    def started(**stored):
        return start(None, {"notes-" + key: value for key, value in stored.items()}, notes=None).extensions.get("notes")

    write_extension(tmp_path, "notes", "from loadstone.extension import *\nextension = Extension(settings={'Size': 1})")
    started().api.remember(Size=2)
    assert [started(**stored).api.settings["Size"] for stored in ({}, {"size": 3}, {})] == [2, 3, 1]

    path = tmp_path / "data" / "extensions" / "notes" / "remembered.json"
    path.write_text('{"version": 1, "settings": {"size": {"value": 4, "instead_of": 3}}}')
    assert started(size=3).api.settings == {"Size": 4}
    path.write_text(newer := '{"version": 2, "settings": {}}')
    assert ("a newer Loadstone wrote it" in started().problem, path.read_text()) == (True, newer)


@pytest.mark.parametrize(("value", "note"), [(True, "nothing to look up yet"), ("false", "must be true or false")])
def test_the_settings_file_shares_the_documents_only_with_a_plain_true(start, value, note):
    shared = start(stored={"documents-shared": value}, documents=None)
    with acting_as(Person("bob", is_admin=False)):
        assert note in answer(shared, shared.chats.send(None, "a", {})).details["notes"][0]


def test_a_model_cannot_call_tools_for_ever(start, tmp_path):
    with_template(tmp_path / "models" / "caller", ["<tool_call>", '{"name": "add"}', "</tool_call>"])
    shared = start("caller", maths=ADD)
    facts = answer(shared, shared.chats.send(None, "a", {})).details
    assert (len(facts["tool_calls"]), "was not made" in facts["notes"][0]) == (5, True)


def test_stop_does_not_wait_for_a_hook(start):
    shared = start(slow="import threading\ndef output_modifier(text): threading.Event().wait()")
    chat_id = shared.chats.send(None, "a", {})
    reply = shared.chats.reply_in(chat_id)
    wait_until(lambda: shared.chats.stop(chat_id) or reply.ended.is_set() if reply.text else False, 20)
    assert answer(shared, chat_id).content.startswith("One")


def test_a_worker_is_another_process_which_ends_when_it_is_idle(start, monkeypatch):
    source = "import os\n@extension.worker\ndef pid(): return lambda n: os.getpid() // n"
    one = start(None, own=source).extensions.get("own")
    pid = one.module.pid(1)
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.1)
    assert (one.module.pid(n=1), is_running(pid)) == (pid, True)
    wait_until(lambda: not is_running(pid))
    with pytest.raises(LoadstoneError, match=r"ZeroDivisionError.*line 5"), one.guarded("a test"):
        one.module.pid(0)


def test_a_package_is_wanted_only_by_an_enabled_extension(start):
    source = "@extension.worker\ndef work(): pass\nextension.requires('no-such-package', '1.0', module='none')"
    assert "no-such-package" not in [package.name for package in start(None).installer.packages]
    shared = start(None, needy=source)
    assert shared.installer.packages[0].requirement == "no-such-package==1.0"
    shared.installer.installs_on_demand = False  # as with --no-install: a test never changes the environment
    with pytest.raises(Exception, match=r"pip install no-such-package==1\.0"):
        shared.extensions.get("needy").module.work()


def test_the_tutorial(start):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extensions.md").read_text("utf-8"), re.DOTALL)
    shared = start(glossary="\n".join(blocks))
    chat_id = shared.chats.send(None, "How do I book PTO?", {})
    assert answer(shared, chat_id).content == "One two three\n\nFrom the glossary: PTO"
    assert re.search(r'"name": "define".*\[user]PTO means paid time off. How', prompt_of(shared, chat_id), re.DOTALL)


def test_loaders(start_server, tmp_path):
    write_extension(tmp_path, "faulty", "@extension.loader('faulty', '')\ndef _(files): raise OSError('gone')")
    server = start_server("--extensions", "example", "faulty", "--model=greeter", "--loader=eager")
    assert (say(server), server.info()["loader"]) == (GREETING, "eager")
    assert "faulty failed in its loader: OSError: gone" in error_of(server.try_load("endless", loader="faulty"))
    assert "no loader named 'faulty'" in error_of(server.try_load("endless", loader="faulty"))
    server.stop()
    server.flags = server.flags[:1]
    assert (say(server.start()), server.info()["loader"]) == (GREETING, "auto")
