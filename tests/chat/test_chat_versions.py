"""A chat's versions each keep their own branch, and what is deleted can be brought back for a day."""

import shutil
import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import Attachment, ChatSettings, Trace
from loadstone.chat.store.search import search
from loadstone.chat.store.trash import recently_deleted
from loadstone.errors import NotFoundError
from tests.support.chats import texts
from tests.support.data import DATA

DAY = 24 * 3600


@pytest.fixture
def store(tmp_path):
    with closing(ChatStore(tmp_path / "chats.db")) as opened:
        yield opened


def chat_of(store, *messages):
    chat_id = store.create("Title", ChatSettings()).id
    with store.tree(chat_id) as tree:
        for at, text in enumerate(messages):
            tree.move_head(tree.add(tree.head, ("user", "assistant")[at % 2], text))
    return chat_id


def edit_first(store, chat_id, text):
    """Returns the old version and the new."""
    with store.tree(chat_id) as tree:
        tree.rewrite(old := tree.path(tree.head)[0], text, {})
        return old, tree.path(tree.head)[0]


def test_an_edit_and_its_original_each_keep_what_followed(store):
    chat_id = chat_of(store, "a", "b", "c")
    old, new = edit_first(store, chat_id, "A")
    with store.tree(chat_id) as tree:
        tree.move_head(tree.add(tree.head, "assistant", "d"))
        tree.show(old.id)
    assert texts(store, chat_id) == ["a", "b", "c"]
    with store.tree(chat_id) as tree:
        tree.show(new.id)
    assert texts(store, chat_id) == ["A", "b", "c", "d"]
    with store.tree(chat_id) as tree:
        tree.delete(new)
    assert texts(store, chat_id) == ["a", "b", "c"]


@given(st.lists(st.tuples(st.sampled_from(["add", "version", "edit", "switch"]), st.integers(0, 99)), max_size=30))
def test_every_version_comes_back_as_it_was_left(steps):
    with closing(ChatStore(":memory:")) as store, store.tree(chat_of(store, "first")) as tree:
        left_with = {}  # by message: the texts that followed it when it was last on show
        for count, (step, number) in enumerate(steps):
            path = tree.path(tree.head)
            left_with |= {one.id: [later.content for later in path[at + 1 :]] for at, one in enumerate(path)}
            target = path[place := number % len(path)]
            if step in ("add", "version"):
                tree.move_head(tree.add(tree.head if step == "add" else target.parent_id, "user", str(count)))
                continue
            if step == "edit":
                tree.rewrite(target, str(count), {})
            else:
                target = tree.get(target.versions[number % len(target.versions)])
                tree.show(target.id)
            assert [one.content for one in tree.path(tree.head)[place + 1 :]] == left_with[target.id]


def test_the_branch_that_was_left_outlasts_a_restart(store, tmp_path):
    chat_id = chat_of(store, "a", "older")
    with store.tree(chat_id) as tree:
        first, older = tree.path(tree.head)
        tree.move_head(tree.add(first.id, "assistant", "newer"))
        tree.show(older.id)
        tree.move_head(tree.add(None, "user", "z"))
    with closing(ChatStore(tmp_path / "chats.db")) as again, again.tree(chat_id) as tree:
        tree.show(first.id)
    assert texts(store, chat_id) == ["a", "older"]


def test_copies_share_one_prompt_which_outlasts_the_original(store, monkeypatch):
    chat_id = chat_of(store, "a", "b")
    store.save_reply(store.thread(chat_id)[1].id, "b", "done", {}, Trace("The prompt"))
    original, _ = edit_first(store, chat_id, "A")
    second, _ = edit_first(store, chat_id, "AA")
    with store.tree(chat_id) as tree:
        assert tree.db.execute("SELECT count(*) FROM traces").fetchone() == (1,)
        tree.delete(tree.get(original.id))
    later = time.time() + DAY + 1
    monkeypatch.setattr("time.time", lambda: later)
    store.mark_interrupted()
    with store.tree(chat_id) as tree:
        tree.show(second.id)
    reply = store.thread(chat_id)[1].id
    branched = store.thread(store.branch(chat_id, reply))[1].id
    assert [store.trace(one).prompt for one in (reply, branched)] == ["The prompt"] * 2


def test_a_search_finds_a_copied_message_once_and_on_the_branch_on_show(store):
    chat_id = chat_of(store, "a", "zebra")
    reply = store.thread(chat_id)[1]
    old, _ = edit_first(store, chat_id, "A")
    (hit,) = search(store.database, "zebra", 9)
    with store.tree(chat_id) as tree:
        tree.show(old.id)
        assert (tree.shown_copy(hit.message_id), hit.origin_id) == (reply.id, reply.id)


def test_deleted_chats_and_messages_are_listed_for_as_long_as_they_are_kept(store, monkeypatch):
    gone, kept = chat_of(store, "x"), chat_of(store, "a", "b", "c")
    _, edit = edit_first(store, kept, "A")
    with store.tree(kept) as tree:
        tree.delete(edit)
        tree.delete(middle := tree.path(tree.head)[1])
    store.delete(gone)
    deleted_at = time.time()
    monkeypatch.setattr("time.time", lambda: deleted_at + DAY - 600)
    listed = [(one.kind, one.id, one.holder_id) for one in recently_deleted(store.database)]
    assert listed == [("chat", gone, ""), ("message", str(middle.id), kept), ("message", str(edit.id), kept)]
    with store.tree(kept) as tree:
        tree.restore(middle.id)
    assert texts(store, kept) == ["a", "b", "c"]

    monkeypatch.setattr("time.time", lambda: deleted_at + DAY + 1)
    store.mark_interrupted()
    assert recently_deleted(store.database) == []
    with pytest.raises(NotFoundError, match="more than a day ago"):
        store.restore(gone)


def test_a_chat_of_version_3_can_be_edited(tmp_path):
    with closing(ChatStore(shutil.copy(DATA / "stored" / "chats-v3.db", tmp_path / "chats.db"))) as store:
        (chat,) = store.pinned()
        edit_first(store, chat.id, "Hello")
        assert texts(store, chat.id) == ["Hello", "AHOY"]
        assert store.trace(store.thread(chat.id)[1].id).up_to(0, 1) == "Hello"


def test_version_4_of_the_chats_opens_whole(tmp_path):
    with closing(ChatStore(shutil.copy(DATA / "stored" / "chats-v4.db", tmp_path / "chats.db"))) as store:
        (chat,) = store.recent(9)
        edit, copy = store.thread(chat.id)
        assert (edit.content, copy.content, store.trace(copy.id).prompt) == ("Hello", "Ahoy", "The prompt")
        with store.tree(chat.id) as tree:
            tree.show(edit.versions[0])
        assert texts(store, chat.id) == ["Hi", "Ahoy"]  # and not its newer version
        assert store.draft_files.get("f" * 32, "n.txt") == Attachment("n.txt", "Notes", 2)
