"""Stored chats: what is kept, and what the model is shown."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.database import StorageError
from loadstone.chat.store.records import ChatSettings
from loadstone.errors import BusyError, LoadstoneError, NoModelError
from loadstone.models.model import Model
from loadstone.models.remembered import Remembered
from tests.support.chats import answer
from tests.support.client import wait_until
from tests.support.data import DATA, read_json
from tests.support.models import GREETING
from tests.support.soft_prompts import write_kobold


def test_a_message_that_cannot_be_answered_is_not_stored(shared):
    with pytest.raises(NoModelError, match="Choose one"):
        shared.chats.send(None, "Hi", {})
    shared.models.load("greeter")
    write_kobold(shared.settings.softprompt_dir / "narrow.zip", [[1.0]])
    with pytest.raises(LoadstoneError, match="1 wide"):
        shared.chats.send(None, "Hi", {"soft_prompt": "narrow"})
    assert shared.chats.store.recent(5) == []


def test_a_message_sent_during_a_load_waits_for_it(shared):
    shared.load_in_background("greeter")
    assert answer(shared, shared.chats.send(None, "Hi", {})).content == GREETING


def test_regenerating_keeps_the_earlier_reply(shared):
    shared.models.load("greeter")
    chat_id = shared.chats.send(None, "Hi", {})
    first = answer(shared, chat_id)
    shared.chats.regenerate(chat_id, {"max_tokens": 1})
    second = answer(shared, chat_id)
    assert (second.content, second.versions) == ("Good", (first.id, second.id))
    shared.chats.show_version(chat_id, first.id)
    assert [message.content for message in shared.chats.store.thread(chat_id)] == ["Hi", GREETING]


def test_a_reply_is_saved_while_it_streams_and_kept_when_stopped(shared):
    shared.models.load("endless")
    chat_id = shared.chats.send(None, "Hi", {})
    saved = wait_until(lambda: shared.chats.store.thread(chat_id)[-1].content)
    with pytest.raises(BusyError, match="press Stop"):
        shared.chats.send(chat_id, "Again", {})
    shared.chats.stop(chat_id)
    reply = answer(shared, chat_id)
    assert (reply.status, reply.content.startswith(saved)) == ("stopped", True)


def test_a_long_chat_keeps_its_system_text_and_mostly_its_cache(shared, monkeypatch):
    model, prompts, encode = shared.models.load("greeter", None, {"context_length": 600}), [], Model.encode
    monkeypatch.setattr(Model, "encode", lambda self, text, *rest: prompts.append(text) or encode(self, text, *rest))
    chat_id, replies = None, []
    for number in range(30):
        chat_id = shared.chats.send(chat_id, f"Question {number}.", {"system_prompt": "Stay kind."})
        replies.append(answer(shared, chat_id).details)
    assert {message.content for message in shared.chats.store.thread(chat_id)[1::2]} == {GREETING}
    assert all("Stay kind." in prompt for prompt in prompts if "Question" in prompt)
    assert max(reply["prompt_tokens"] for reply in replies) < model.runtime.context_length
    assert all(reply["dropped"] > 0 for reply in replies[-10:])
    assert sum(reply["cached_tokens"] > reply["prompt_tokens"] / 2 for reply in replies[-10:]) >= 7


def test_one_message_past_the_context_is_kept_and_explained(shared):
    shared.models.load("greeter", None, {"context_length": 64})
    chat_id = shared.chats.send(None, "word " * 100, {})
    assert "holds 64" in answer(shared, chat_id).details["error"]
    assert answer(shared, shared.chats.send(chat_id, "Hi", {})).content == GREETING
    assert shared.chats.store.thread(chat_id)[0].content == "word " * 100


def test_reload_reads_the_files_again(shared):
    first = shared.models.load("greeter")
    task = shared.models.in_background("Reloading", shared.models.reload)
    task.ended.wait()
    assert (task.state, shared.models.current.name) == ("done", "greeter")
    assert shared.models.current.pid != first.pid


def test_version_1_of_each_stored_format_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "chats.db")) as database:
        database.executescript((DATA / "stored" / "chats-v1.sql").read_text("utf-8"))
    with closing(ChatStore(tmp_path / "chats.db")) as store:
        (chat,) = store.recent(5)
        assert chat.settings == ChatSettings("Be brief.", "pirate", {"temperature": 0.5}, 99, 7, ["END"])
        store.mark_interrupted()
        thread = store.thread(chat.id)
    assert [(m.content, m.status, m.versions) for m in thread] == [
        ("Héllo 🙂", "done", (1,)),
        ("Ahoy", "interrupted", (2, 3)),
    ]
    remembered = Remembered(shutil.copy(DATA / "stored" / "models-v1.json", tmp_path / "models.json"))
    assert (remembered.last_model, remembered.choice("org/a")) == ("org/a", ("fp16", {"context_length": 512}))


def test_version_2_of_the_chats_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "chats.db")) as database:
        database.executescript((DATA / "stored" / "chats-v2.sql").read_text("utf-8"))
    with closing(ChatStore(tmp_path / "chats.db")) as store:
        (chat,) = store.recent(5)
        assert [str(part) for part in chat.settings.mix] == ["a with 25% b at strength 0.5", "c at strength 0.5"]
        assert [message.content for message in store.thread(chat.id)] == ["Hi", "Ahoy"]


def test_files_of_a_newer_version_are_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "chats.db")) as database:
        database.execute("PRAGMA user_version=99")
    with pytest.raises(StorageError, match="newer Loadstone"):
        ChatStore(tmp_path / "chats.db")
    (tmp_path / "models.json").write_text('{"version": 99}')
    with pytest.raises(LoadstoneError, match="newer Loadstone"):
        Remembered(tmp_path / "models.json")
    assert read_json(tmp_path / "models.json") == {"version": 99}


def test_damaged_options_are_set_aside(tmp_path):
    (tmp_path / "models.json").write_text("{oops")
    assert Remembered(tmp_path / "models.json").choice("a") == ("auto", {})
    assert [path.read_text() for path in tmp_path.glob("models.damaged-*")] == ["{oops"]
