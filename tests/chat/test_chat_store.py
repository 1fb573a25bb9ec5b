"""What the chat database holds beside its chats: an upgrade, a merge and a recovery keep it, and erasing does not."""

import json
import shutil
import time
from contextlib import closing

import pytest

from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.database import damage_mark
from loadstone.chat.store.merging import merge_databases
from loadstone.chat.store.pictures import add_picture
from loadstone.chat.store.records import Attachment, ChatSettings, Trace
from loadstone.chat.store.recovery import open_mended
from loadstone.chat.store.search import search
from loadstone.chat.store.trash import KEPT_SECONDS, erase_now, recently_deleted
from loadstone.errors import NotFoundError
from loadstone.message import Image
from scripts.harness import add_exchange
from tests.support.chats import texts
from tests.support.data import DATA

NOTEBOOK_TEXTS = "SELECT text FROM notebooks n JOIN notebook s ON s.notebook_id = n.id WHERE NOT undone ORDER BY s.id"


def rows(store, query):
    with store.database.transaction() as db:
        return db.execute(query).fetchall()


def chat_with_picture(store, image):
    chat_id = store.create("Look", ChatSettings()).id
    with store.tree(chat_id) as tree:
        files = [{"name": "a.png", "text": "", "pictures": [add_picture(tree.db, image)]}]
        tree.move_head(tree.add(None, "user", "Look", details={"attachments": files, "odd": float("nan")}))
    return chat_id


def erase_chat(store, chat_id):
    store.delete(chat_id)
    erase_now(store.database, [("chat", chat_id)])


def test_a_picture_is_stored_once_and_erased_with_the_last_that_uses_it(tmp_path):
    with closing(ChatStore(tmp_path / "chats.db")) as store:
        image = Image(b"picture")
        first, second = chat_with_picture(store, image), chat_with_picture(store, image)
        branch = store.branch(first, store.thread(first)[0].id)
        draft = store.draft_files.add(Attachment("a.png", "", pictures=[image.digest]))
        quoting = store.create("Quoting", ChatSettings()).id
        with store.tree(quoting) as tree:
            tree.add(None, "user", "", details={"for_model": json.dumps({"pictures": [image.digest]})})
        for chat_id in (first, second, branch):
            erase_chat(store, chat_id)
            assert rows(store, "SELECT data FROM pictures") == [(b"picture",)]
        store.draft_files.remove([draft])
        with pytest.raises(NotFoundError, match="no longer kept"):
            store.pictures.get(image.digest)

        with store.tree(quoting) as tree:
            reply = tree.add(None, "assistant", "", "streaming")
        store.pictures.add(image, reply)
        store.mark_interrupted()
        assert store.pictures.get(image.digest) == image
        erase_chat(store, quoting)
        assert rows(store, "SELECT * FROM pictures") == []


@pytest.mark.parametrize("way", ["merged", "recovered"])
def test_every_table_is_carried(tmp_path, way):
    old, image = shutil.copy(DATA / "stored" / "chats-v3.db", tmp_path / "old.db"), Image(b"picture")
    with closing(ChatStore(old)) as store:
        chat_id = chat_with_picture(store, image)
        store.projects.move(chat_id, project_id := store.projects.create("Thesis").id)
        store.documents.add(project_id, "notes.txt", "Notes")
        store.preferences.set("colour", "teal")
        with store.database.transaction() as db:
            db.execute("INSERT INTO allowed_tools VALUES ('files', 'read', 'f')")
            db.execute("UPDATE chats SET source = 'elsewhere:1' WHERE id = ?", (chat_id,))
        notebook = rows(store, NOTEBOOK_TEXTS)
        assert notebook[-1] == ("Once upon",)
    if way == "merged":
        merge_databases(old, new := shutil.copy(DATA / "stored" / "chats-v3.db", tmp_path / "new.db"))
        store, notebook = ChatStore(new), notebook * 2
    else:
        damage_mark(old).touch()
        store, _ = open_mended(old)
    with closing(store):
        assert rows(store, NOTEBOOK_TEXTS) == notebook
        assert rows(store, "SELECT name, source FROM chats JOIN projects p ON p.id = project_id") == [
            ("Thesis", "elsewhere:1")
        ]
        assert (store.preferences.get("colour"), rows(store, "SELECT tool FROM allowed_tools")) == ("teal", [("read",)])
        assert store.documents.read(store.documents.listed(project_id)[0].id) == ("notes.txt", "Notes")
        assert store.pictures.get(image.digest) == image
        erase_chat(store, chat_id)
        assert rows(store, "SELECT * FROM pictures") == []


def test_erasing_now_leaves_no_word_in_the_files_and_spares_the_rest(tmp_path):
    def on_disk():
        data = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        return [word for word in ("zebrafish", "quokka", "narwhal", "ocelot", "walrus") if word.encode() in data]

    with closing(ChatStore(tmp_path / "chats.db")) as store:
        gone, kept, restored = (store.create(title, ChatSettings()).id for title in ("zebrafish", "Kept", "walrus"))
        add_exchange(store, gone, "zebrafish")
        replies = [add_exchange(store, kept, text) for text in ("one", "quokka", "three")]
        for reply in replies:
            store.save_reply(reply, "yes", "done", {}, Trace("a prompt"))
        with store.tree(kept) as tree:
            tree.delete(secret := tree.path(tree.head)[2])
        ended, going_on = (store.projects.create(name).id for name in ("Ended", "Going on"))
        store.documents.add(ended, "a.txt", "narwhal")
        assert [store.documents.add(going_on, "a.txt", text) for text in ("ocelot", "new")] == [False, True]
        store.projects.delete(ended)
        store.delete(gone)
        store.delete(restored)
        listed = [(one.kind, one.id) for one in recently_deleted(store.database)]
        assert [kind for kind, _ in listed] == ["chat", "chat", "project", "document", "message"]
        store.restore(restored)
        assert len(on_disk()) == 5

        erase_now(store.database, listed)
        assert (on_disk(), recently_deleted(store.database)) == (["walrus"], [])
        assert texts(store, kept) == ["one", "yes", "yes", "three", "yes"]
        assert [store.trace(reply).prompt for reply in replies] == ["a prompt", "", ""]  # those had its words in them
        assert [hit.chat_id for hit in search(store.database, "three", 9)] == [kept]
        assert store.documents.read(store.documents.listed(going_on)[0].id) == ("a.txt", "new")
        with pytest.raises(NotFoundError), store.tree(kept) as tree:
            tree.restore(secret.id)


def test_what_has_had_its_day_is_erased_while_the_server_runs(tmp_path, monkeypatch):
    with closing(ChatStore(tmp_path / "chats.db")) as store:
        store.delete(chat_with_picture(store, Image(b"picture")))
        later = time.time() + KEPT_SECONDS + 1
        monkeypatch.setattr("time.time", lambda: later)
        assert (recently_deleted(store.database), rows(store, "SELECT * FROM pictures")) == ([], [])
