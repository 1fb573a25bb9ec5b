"""Projects: their chats follow their settings, and outlive them."""

import html
import json
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import ChatSettings
from loadstone.errors import LoadstoneError, NoModelError, NotFoundError
from loadstone.ui.chat_actions import ChatActions
from tests.support.chats import answer, prompt_of, with_template
from tests.support.data import DATA


@pytest.fixture
def store(tmp_path):
    with closing(ChatStore(tmp_path / "chats.db")) as opened:
        yield opened


def project_with(store, name, **settings):
    project_id = store.projects.create(name).id
    store.projects.change_settings(project_id, settings)
    return project_id


def test_a_chat_follows_its_project_but_for_what_was_changed_in_it(store):
    store.set_defaults(ChatSettings("Be brief", max_tokens=9, character="ada", model="m"))
    assert store.defaults() == ChatSettings("Be brief", max_tokens=9)
    legal = project_with(store, "Legal", system_prompt="Cite", soft_prompt="formal", strength=0.5, tools=["files"])
    poems = project_with(store, "poems", system_prompt="Rhyme")
    plain = store.create("From before there were defaults", ChatSettings()).id
    own = store.create("Own", ChatSettings("Be brief", "pirate", seed=7, character="ada")).id

    def settings():
        return [store.find(chat_id).settings for chat_id in (plain, own)]

    for chat_id in (plain, own):
        store.projects.move(chat_id, legal)
    theirs = ChatSettings("Cite", "formal", max_tokens=9, strength=0.5, tools=["files"])
    mine = ChatSettings("Cite", "pirate", max_tokens=9, seed=7, character="ada", tools=["files"])
    assert settings() == [theirs, mine]

    store.change_settings(own, {"system_prompt": ""})
    store.delete(plain)
    store.projects.change_settings(legal, {"system_prompt": "Cite well", "tools": []})
    store.restore(plain)
    mine = replace(mine, system_prompt="", tools=[])
    assert settings() == [replace(theirs, system_prompt="Cite well", tools=[]), mine]

    for chat_id in (plain, own):
        store.projects.move(chat_id, poems)
    assert settings() == [ChatSettings("Rhyme", max_tokens=9), mine]
    store.projects.move(plain, None)
    assert settings() == [store.defaults(), mine]
    assert [[chat.id for chat in store.in_project(one, 9)] for one in (None, legal, poems)] == [[plain], [], [own]]


def test_deleting_a_project_loses_no_chat_and_can_be_undone(store):
    first, second = project_with(store, "b", system_prompt="Cite"), project_with(store, " A\n project ")
    assert [*store.projects.names().values()] == ["A project", "b"]
    stays, leaves = (store.create(title, ChatSettings("Cite"), project_id=first).id for title in "12")
    store.projects.delete(first)
    assert [(chat.id, chat.settings.system_prompt) for chat in store.in_project(None, 9)] == [
        (leaves, "Cite"),
        (stays, "Cite"),
    ]
    for refused in (
        lambda: store.projects.move(stays, first),
        lambda: store.create("3", ChatSettings(), project_id=first),
    ):
        with pytest.raises(NotFoundError, match="project has been deleted"):
            refused()
    store.projects.move(leaves, second)
    store.projects.restore(first)
    assert [store.find(chat_id).project_id for chat_id in (stays, leaves)] == [first, second]
    with pytest.raises(LoadstoneError, match="from 1 to 200"):
        store.projects.rename(first, " ")


def test_undoing_a_move_gives_a_chat_no_defaults_that_it_never_had(store):
    chat_id, project_id = store.create("Plain", ChatSettings()).id, project_with(store, "Legal", system_prompt="Cite")
    store.set_defaults(ChatSettings("Be brief"))
    actions = ChatActions(SimpleNamespace(chats=SimpleNamespace(store=store)), "", dict)
    undo = json.loads(html.unescape(re.search('data-value="(.*?)"', actions.move_chat(chat_id, project_id).notice)[1]))
    assert store.find(chat_id).settings.system_prompt == "Cite"
    getattr(actions, undo.pop("do"))(**undo)
    assert (store.find(chat_id).settings, store.find(chat_id).project_id) == (ChatSettings(), None)


def test_every_value_of_version_3_is_kept(tmp_path):
    def content(path, columns=None):
        with closing(sqlite3.connect(path)) as db:
            columns = columns or {
                table: ", ".join(row[1] for row in db.execute(f"PRAGMA table_info({table})"))
                for table in ("chats", "messages", "traces", "notebook")
            }
            return columns, {
                table: db.execute(f"SELECT {one} FROM {table}").fetchall() for table, one in columns.items()
            }

    columns, before = content(path := shutil.copy(DATA / "stored" / "chats-v3.db", tmp_path / "chats.db"))
    with closing(ChatStore(path)) as store:
        assert [chat.id for chat in store.in_project(None, 9)] == [row[0] for row in before["chats"]]
    assert all(before.values())
    assert content(path, columns)[1] == before


def test_a_new_chat_in_a_project_has_its_prompt_and_loads_its_model(shared, app_settings):
    with_template(app_settings.model_dirs[0] / "lawyer", ["Noted"])
    store = shared.chats.store
    project_id = project_with(store, "Legal", system_prompt="Cite", model="gone")
    with pytest.raises(NoModelError, match="gone, is no longer"):
        shared.chats.send(None, "Hi", {}, project_id=project_id)
    assert store.recent(1) == []

    store.projects.change_settings(project_id, {"model": "lawyer"})
    chat_id = shared.chats.send(None, "Hi", {}, project_id=project_id)
    assert prompt_of(shared, chat_id) == "[system]Cite\n[user]Hi\n[assistant]"
    assert (reply := answer(shared, chat_id)).details["model"] == "lawyer"
    assert store.find(store.branch(chat_id, reply.id)).project_id == project_id
