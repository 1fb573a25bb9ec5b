"""A chat's reply that calls a real server's tools, over HTTP."""

import json
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from loadstone.chat.exporters.chats import as_markdown
from loadstone.chat.store.records import Chat, ChatSettings, StoredMessage
from loadstone.chat.turns import calls_after_edit, turns_of
from loadstone.errors import LoadstoneError
from loadstone.generation.tool_use import ToolUse
from loadstone.generation.tools import Function
from loadstone.message import Image, ToolResult
from loadstone.people import Person, acting_as
from loadstone.settings import Settings
from loadstone.shared import SharedState
from loadstone.ui.transcript import message_html
from tests.support.chats import answer, prompt_of
from tests.support.client import wait_until
from tests.support.data import edit_json, read_json
from tests.support.dialects import published
from tests.support.tool_servers import Journal, by_http, write_caller
from tests.support.warm_start import forking_children

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    home = tmp_path_factory.mktemp("tools")
    write_caller(home / "models" / "caller")
    write_caller(home / "models" / "other", "Finished.")
    settings = Settings((home / "models",), *(home / name for name in ("softprompts", "extensions", "data", "loras")))
    with by_http(journal := Journal(home / "journal")) as entry, forking_children():
        entries = {"notes": entry | {"users": ["bob"]}, "web": entry, "locked": {"url": entry["url"]}}
        with closing(SharedState(replace(settings, mcp_servers=entries, spare_worker=False))) as shared:
            yield shared, journal, entry


@pytest.fixture
def shared(running):
    running[0].models.load("caller")
    running[1].path.write_text("")
    with running[0].chats.store.database.transaction() as db:
        db.execute("DELETE FROM allowed_tools")
    return running[0]


@pytest.fixture
def journal(running):
    return running[1]


def waiting(shared, chat_id):
    """The reply, once its first call waits for approval."""
    reply = shared.chats.reply_in(chat_id)
    wait_until(lambda: reply.ended.is_set() or "waiting" in statuses(shared.chats.store.message(reply.id)), 90)
    assert not reply.ended.is_set(), reply.details
    return reply


def statuses(message):
    return [use.status for use in ToolUse.all_in(message.details)]


def answered(shared, cue, choice="once", tools=("notes",)):
    chat_id = shared.chats.send(None, cue, {"tools": [*tools]})
    waiting(shared, chat_id).tools.answer(0, choice)
    return answer(shared, chat_id)


def test_a_call_is_made_only_once_it_is_approved(shared, journal):
    refused = answered(shared, "#add", "no")
    assert (statuses(refused), journal.lines()) == (["refused"], [])
    assert "The user refused this call" in prompt_of(shared, refused.chat_id)

    shared.chats.regenerate(refused.chat_id, {})
    reply = waiting(shared, refused.chat_id)
    with pytest.raises(LoadstoneError, match="answered already"):
        reply.tools.answer(1, "once")
    reply.tools.answer(0, "once")
    assert (answer(shared, refused.chat_id).content, journal.lines()) == ("Let me add.\n\nDone.", ["add 41 1"])
    before = prompt_of(shared, refused.chat_id)
    assert before.endswith("<tool_response>\n42\n</tool_response>\n[assistant]#then")
    trace = shared.chats.store.trace(answer(shared, refused.chat_id).id)
    shared.chats.carry_on(refused.chat_id, {}, text=trace.up_to(0, 0))
    assert (prompt_of(shared, refused.chat_id), journal.lines()) == (before + "Done.", ["add 41 1"])
    shared.chats.send(refused.chat_id, "Thanks", {})
    assert prompt_of(shared, refused.chat_id).startswith(before.removesuffix("#then") + "Done.")


def test_always_is_for_one_person_and_one_tool_of_one_server(shared, journal, running):
    def asks(cue, server="notes"):
        reply = waiting(shared, chat_id := shared.chats.send(None, cue, {"tools": [server]}))
        reply.stop()
        return statuses(answer(shared, chat_id)) == ["waiting"]

    answered(shared, "#add", "always")
    assert statuses(answer(shared, shared.chats.send(None, "#add", {"tools": ["notes"]}))) == ["done"]
    assert (asks("#draw"), asks("#add", "web")) == (True, True)
    with acting_as(Person("bob", is_admin=False)):
        assert asks("#add")
        reply = answer(shared, shared.chats.send(None, "#add", {"tools": ["web"]}))
        assert ("not for you" in reply.details["notes"][0], statuses(reply)) == (True, [])
    assert journal.lines() == ["add 41 1"] * 2

    shared.mcp.add(json.dumps({"own": running[2]}), refusal_of_commands="")
    answered(shared, "#add", "always", ["own"])
    shared.mcp.add(json.dumps({"own": running[2] | {"url": running[2]["url"] + "?other"}}), refusal_of_commands="")
    reply = waiting(shared, chat_id := shared.chats.send(None, "#add", {"tools": ["own"]}))
    shared.mcp.change("own", disabled=True)
    reply.tools.answer(0, "once")
    assert "has withdrawn it" in answer(shared, chat_id).details["tool_calls"][0]["result"]
    assert journal.lines() == ["add 41 1"] * 3


def test_the_model_is_free_while_a_call_waits(shared):
    reply = waiting(shared, chat_id := shared.chats.send(None, "#add", {"tools": ["notes"]}))
    model = shared.models.current
    wait_until(lambda: shared.models._host.idle_seconds(model) > 0)
    shared.models.load("other")
    reply.tools.answer(0, "once")
    done = answer(shared, chat_id)
    assert (done.content, done.details["model"]) == ("Let me add.\n\nFinished.", "other")
    assert "caller began this reply" in done.details["notes"][0]


def test_stop_cancels_a_running_call_and_continue_makes_no_call_twice(shared, journal):
    waiting(shared, chat_id := shared.chats.send(None, "#wait", {"tools": ["notes"]})).tools.answer(0, "once")
    journal.wait_for("waiting")
    shared.chats.stop(chat_id)
    stopped = answer(shared, chat_id)
    assert (stopped.status, "may or may not have had its effect" in message_html(stopped)) == ("stopped", True)
    journal.wait_for("cancelled")

    shared.chats.carry_on(chat_id, {})
    assert (answer(shared, chat_id).content, journal.lines()) == ("Done.", ["waiting", "cancelled"])
    assert "This call was cut short" in prompt_of(shared, chat_id)


def test_a_slow_or_locked_server_gives_a_clear_error(shared, running):
    shared.mcp.add(json.dumps({"slow": running[2] | {"timeout": 1.5}}), refusal_of_commands="")
    slow = shared.mcp.get("slow")
    reporting = shared.mcp.run(slow.call, Function("wait", "", {}), {"seconds": 2, "progress": True})
    (use,) = ToolUse.all_in(answered(shared, "#wait", tools=["slow"]).details)
    assert (use.status, "slow failed. It did not answer in 1.5 s" in use.result) == ("failed", True)
    assert reporting.result().text == "waited"
    failed = answer(shared, shared.chats.send(None, "#add", {"tools": ["notes", "locked"]}))
    assert (failed.status, "It refused the request (401)" in failed.details["error"]) == ("failed", True)


def test_stop_does_not_wait_for_a_server_to_start(shared):
    silent = {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}
    shared.mcp.add(json.dumps({"silent": silent}), refusal_of_commands="")
    reply = shared.chats.reply_in(chat_id := shared.chats.send(None, "#add", {"tools": ["silent"]}))
    wait_until(lambda: reply.stage == "Starting the tool server silent")
    reply.stop()
    assert (answer(shared, chat_id).status, shared.mcp.get("silent").problem) == ("stopped", None)


def test_only_the_chosen_tools_are_offered_and_a_clash_is_told_apart(shared):
    reply = answered(shared, "#other", tools=["notes/add", "web/add", "web/draw", "web/gone"])
    listed = prompt_of(shared, reply.chat_id).partition("<tools>\n")[2].partition("\n</tools>")[0]
    assert [json.loads(line)["name"] for line in listed.splitlines()] == ["notes_add", "web_add", "draw"]
    assert [(use.server, use.tool, use.result) for use in ToolUse.all_in(reply.details)] == [("web", "add", "3")]
    assert reply.details["notes"][0].endswith("left out: web/gone.")


def test_a_long_result_is_kept_whole_and_both_are_told_how_much_the_model_saw(shared):
    reply = answered(shared, "#long")
    (use,) = ToolUse.all_in(reply.details)
    assert (reply.content, use.result) == ("Done.", "All work and no play. " * 4000)
    assert 8192 / 2 < reply.details["prompt_tokens"] < 8192
    cut = f"\n{use.result[: use.seen]}\n[Cut here. Only {use.seen} of the result's 88000 characters fit.]"
    assert cut in prompt_of(shared, reply.chat_id)
    assert f"only the first {use.seen:,} of its 88,000 characters" in message_html(reply)
    shared.chats.send(reply.chat_id, "And so?", {})
    assert cut in prompt_of(shared, reply.chat_id)
    shared.chats.send(reply.chat_id, use.result[: use.seen // 2], {})
    assert answer(shared, reply.chat_id).details["dropped"] == 2  # as the chat shows them, not as four turns


def test_a_picture_goes_to_a_model_that_sees_and_any_other_is_told(shared):
    reply = answered(shared, "#draw")
    assert "[The result has 1 picture, which you cannot see.]" in prompt_of(shared, reply.chat_id)
    assert "caller cannot see pictures" in reply.details["notes"][0]
    result, picture = turns_of([reply], shared.chats.store.pictures.get, sees=True)[1].parts
    assert (type(result), "cannot see" in result.text, picture.data[:4]) == (ToolResult, False, b"\x89PNG")


def test_a_template_for_tools_that_refuses_their_schemas_gives_way_to_the_plain_one(shared):
    write_caller(folder := shared.settings.model_dirs[0] / "picky")
    picky = published("CohereForAI-c4ai-command-r-plus-tool_use")  # it needs a description of every argument
    plain = read_json(folder / "tokenizer_config.json")["chat_template"]
    templates = [{"name": "default", "template": plain}, {"name": "tool_use", "template": picky}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates)
    assert shared.models.load("picky").tokenizer.tool_template == picky
    assert answered(shared, "#add").content == "Let me add.\n\nDone."


def test_a_markdown_export_has_each_call_in_its_place():
    calls = [{"name": "add", "server": "<b>", "arguments": "{}", "result": "```<i>", "at": 22, "reasoning": "Odd"}]
    calls += [{"name": "add", "arguments": "{}", "result": "", "at": 22, "status": "refused"}]
    reply = StoredMessage(7, "", None, "assistant", "<think>Hm</think>Wait.\n\nDone.", "done", {"tool_calls": calls})
    assert as_markdown(Chat("", "Sums", ChatSettings(), 0), [reply]).split("\n\n")[2:] == [
        "> Hm", "Wait.", "Tool call: add from &lt;b>", "```\n{}\n```", "Result:", "````\n```<i>\n````", "> Odd",
        "Tool call: add", "```\n{}\n```", "You refused it.", "Done.\n",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "before", "after"),
    [
        ("Hold on.\n\nDone.", "Hold on.", "Done."),
        ("<think>Hm</think>Wait.\n\nSo.", "Wait.", "So."),
        ("No", "No", "[Stopped]"),
    ],
)
def test_a_call_keeps_its_place_in_an_edited_reply(text, before, after):
    details = {"tool_calls": [{"name": "add", "arguments": "{}", "result": "1", "at": 22}]}
    old = StoredMessage(7, "", None, "assistant", "<think>Hm</think>Wait.\n\nDone.", "done", details)
    turns = turns_of([replace(old, content=text, details=calls_after_edit(old, text))], Image, sees=False)
    assert [turn.content for turn in turns] == [before, "1", after]
