"""Chats in and out of files, the search, and attachments."""

import io
import json
import random
import shutil
import sqlite3
import sys
from contextlib import closing

import docx
import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from loadstone.chat.documents import read_document
from loadstone.chat.exporters.chats import as_json, as_markdown
from loadstone.chat.importers.chats import import_chats
from loadstone.chat.notebook.store import Notebooks
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import Chat, ChatSettings, StoredMessage
from loadstone.chat.store.search import search
from loadstone.chat.store.titles import title_of
from loadstone.errors import BadFileError
from loadstone.settings import Limits
from tests.support.chats import pdf, picture, texts
from tests.support.data import DATA

OPENAI = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "x"}}]},
    {"role": "assistant", "content": "Hello"},
]
OLD_LOG = {
    "data": [["<|BEGIN-VISIBLE-CHAT|>", "Welcome"], ["Hi", "Hello"]],
    "data_visible": [["", "Welcome"], ["Hi", "Hallo"]],
}
NEW_LOG = {
    "internal": [["a < b?", "Second"]],
    "visible": [["a &lt; b?", "Second"]],
    "metadata": {
        "user_0": {"attachments": [{"name": "n.txt", "type": "text/plain", "content": "Notes"}]},
        "assistant_0": {
            "model_name": "m", "current_version_index": 1.0,
            "versions": [{"content": "First", "visible_content": "First"}, {"content": "Second"}],
        },
    },
}  # fmt: skip
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "assistant", "loadstone-chats", "", "\ud800", 1.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(
        ["role", "content", "messages", "internal", "visible", "data", "metadata", "user_0", "versions", "attachments"]
    ), inner, max_size=4),
)  # fmt: skip


@pytest.fixture
def store(tmp_path):
    with closing(ChatStore(tmp_path / "chats.db")) as opened:
        yield opened


def imported(store, value):
    outcome = import_chats(store, {"log.json": json.dumps(value).encode()})
    assert outcome.problems == []
    return outcome.keys[0]


def chat_of(store, *messages):
    return imported(store, [{"role": ("user", "assistant")[at % 2], "content": one} for at, one in enumerate(messages)])


def test_a_good_log_imports_beside_bad_ones_which_are_named(store):
    files = {"empty.json": b"", "null.json": b"null", "good.json": json.dumps(OPENAI).encode(), "cut.json": b'[{"ro'}
    outcome = import_chats(store, files)
    assert [problem.split()[0] for problem in outcome.problems] == ["empty.json", "null.json", "cut.json"]
    (chat,) = store.recent(9)
    assert (chat.settings.system_prompt, texts(store, chat.id)) == ("Be brief.", ["Hi", "Hello"])
    assert "pictures" in outcome.notes[0]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on the size of files")
def test_a_chat_that_does_not_reach_the_disk_is_not_counted(store, tmp_path):
    import resource

    log = json.dumps([{"role": "user", "content": "word " * 40_000}]).encode()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(path.stat().st_size for path in tmp_path.iterdir()), limits[1]))
    try:
        outcome = import_chats(store, {"log.json": log})  # SQLite notices only as it commits
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (outcome.keys, len(outcome.problems), store.recent(9)) == ([], 1, [])


def test_a_system_prompt_beside_the_messages_is_kept_and_unused_keys_are_named(store):
    request = {
        "model": "m", "System": [{"type": "text", "text": "You are a lawyer"}],
        "messages": [{"role": "user", "content": "hi", "name": "Sam"}, {"role": "assistant", "content": 42}],
    }  # fmt: skip
    files = {"a.json": (DATA / "inputs" / "chat-with-system.json").read_bytes(), "b.json": json.dumps(request).encode()}
    outcome = import_chats(store, files)
    assert [store.find(key).settings.system_prompt for key in outcome.keys] == ["You are a lawyer"] * 2
    assert [texts(store, key) for key in outcome.keys] == [["hi", "yo"], ["hi", "42"]]
    assert outcome.notes == ["These keys of b.json have no effect here: model, name."]


def test_both_of_text_generation_webuis_logs(store):
    old = store.thread(imported(store, OLD_LOG))
    assert [(one.role, one.content, one.for_model) for one in old] == [
        ("assistant", "Welcome", "Welcome"), ("user", "Hi", "Hi"), ("assistant", "Hallo", "Hello"),
    ]  # fmt: skip
    asked, reply = store.thread(imported(store, NEW_LOG))
    assert (asked.content, asked.details["attachments"]) == ("a < b?", [{"name": "n.txt", "text": "Notes"}])
    assert ([store.message(one).content for one in reply.versions], reply.details["model"]) == (
        ["First", "Second"],
        "m",
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_as_windows_saves_it(store, encoding):
    data = json.dumps({"Messages": OPENAI}, indent=1).replace("\n", "\r\n").encode(encoding)
    assert texts(store, import_chats(store, {"a.JSON": data}).keys[0]) == ["Hi", "Hello"]


@given(JSON)
def test_any_json_imports_or_is_named(value):
    with closing(ChatStore(":memory:")) as store:
        outcome = import_chats(store, {"log.json": json.dumps(value).encode()})
        assert store.recent(9) or any("log.json" in problem for problem in outcome.problems)


def test_an_export_comes_back_with_every_version(store, tmp_path):
    chat_id = imported(store, NEW_LOG)
    with store.tree(chat_id) as tree:
        tree.rewrite(tree.path(tree.head)[0], "Edited", {})
    store.pin(chat_id, True)
    store.change_settings(chat_id, {"seed": 7})

    def described(store, key):
        chat, thread = store.find(key), store.thread(key)
        versions = [[(m.content, m.details) for m in map(store.message, one.versions)] for one in thread]
        return chat.title, chat.pinned, chat.settings, chat.updated, texts(store, key), versions

    with closing(ChatStore(tmp_path / "other.db")) as other:
        copy = imported(other, json.loads("".join(as_json(store, [store.find(chat_id)]))))
        assert (described(other, copy), texts(other, copy)) == (described(store, chat_id), ["Edited", "Second"])


def test_markdown(store):
    chat_id = chat_of(store, "Why?", "<think>Hm.</think>Because.")
    assert as_markdown(store.find(chat_id), store.thread(chat_id)) == (
        "# Why?\n\n## You\n\nWhy?\n\n## Assistant\n\n> Hm.\n\nBecause.\n"
    )


def exported(*contents, title="Chat"):
    """As a program that allows HTML reads it: its turns' headings, and every kind of part."""
    messages = [StoredMessage(0, "", None, "assistant", content, "done", {}) for content in contents]
    text = as_markdown(Chat("", title, ChatSettings(), 0), messages)
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    turns = [t.tag for t in tokens if t.type == "heading_open" and t.level == 0 and t.tag in ("h1", "h2")]
    return text, turns, {part.type for token in tokens for part in (token, *(token.children or ()))}


@pytest.mark.parametrize(
    ("content", "written"),
    [
        ("Use <script>f()</script> or `<b>`", "Use &lt;script>f()&lt;/script> or `<b>`"),
        ("```html\n<p>cut sho", "```html\n<p>cut sho\n```"),
        ("## You\n\nI agree", "#### You\n\nI agree"),
        ("![a](http://a.test/p.png)", "\\![a](http://a.test/p.png)"),
        ("    if a < b:\n        <c>", "    if a < b:\n        <c>"),
        ("- **a** and $a<b$\n\n~~~\n<i>\n~~~", "- **a** and $a<b$\n\n~~~\n<i>\n~~~"),
    ],
)
def test_an_exported_message_keeps_its_formatting_and_stays_text(content, written):
    assert exported(content)[0] == f"# Chat\n\n## Assistant\n\n{written}\n"


def test_no_message_or_title_leaves_its_turn_in_an_export():
    parts = ["\n", "\n\n", "\r", "\t", "    ", "- ", "> ", "# ", "```", "~~~", "`", "\\", "---", "=", "<script>",
             "<!--", "<div ", "![a](b)", "[a]: b", "|a|b|\n|-|-|\n", "|", "<think>", "</think>", "word"]  # fmt: skip
    chance = random.Random(0)
    for _ in range(400):
        content = "".join(chance.choices(parts, k=chance.randint(1, 12)))
        text, turns, kinds = exported(content, "The end", title=content)
        assert (turns, kinds & {"html_block", "html_inline", "image"}) == (["h1", "h2", "h2"], set()), content
        assert text.count("word") == 2 * content.count("word")


@pytest.mark.parametrize(
    ("message", "title"),
    [
        ("## Plan a **trip**\n\nto Oslo", "Plan a trip to Oslo"),
        ("How do I sort a list in Python? " + "It has numbers in it. " * 4, "How do I sort a list in Python?"),
        ("word " * 30, "word " * 11 + "word…"),
    ],
)
def test_titles(message, title):
    assert title_of(message) == title


def test_search(store):
    cafe, tokyo = (
        chat_of(store, "Paris", 'The Café "de Flore" AND more'),
        chat_of(store, "Japan", "私は東京に住む🙂 हिन्दी"),
    )

    def found(query):
        return [hit.chat_id for hit in search(store.database, query, 9)]

    assert [found(query) for query in ("CAFE flo", '"de" AND (', "par", "東京", "afé", "*", "")] == [
        [cafe], [cafe], [cafe], [tokyo], [], [], [],
    ]  # fmt: skip
    assert search(store.database, "cafe", 9)[0].excerpt == ("The ", "Café", ' "de Flore" AND more')
    assert [found(query) for query in ("京東", "🙂", "む🙂", "हिन्दी", "住 私")] == [
        [],
        [tokyo],
        [tokyo],
        [tokyo],
        [tokyo],
    ]
    store.rename(tokyo, "Travel")
    store.delete(cafe)
    assert (found("travel"), found("cafe")) == ([tokyo], [])
    store.restore(cafe)
    assert found("cafe") == [cafe]


def test_a_deleted_chat_is_erased_after_a_day(store, monkeypatch):
    store.delete(chat_of(store, "secret", "reply"))
    monkeypatch.setattr("time.time", lambda: 2.0**40)
    store.mark_interrupted()
    with store.database.transaction() as db:
        assert db.execute("SELECT count(*) FROM messages").fetchone() == (0,)
        assert db.execute("SELECT * FROM message_words('secret')").fetchall() == []


@pytest.mark.parametrize("version", [1, 2])
def test_older_chats_can_be_searched(tmp_path, version):
    with closing(sqlite3.connect(tmp_path / "chats.db")) as database:
        database.executescript((DATA / "stored" / f"chats-v{version}.sql").read_text("utf-8"))
    with closing(ChatStore(tmp_path / "chats.db")) as store:
        store.mark_interrupted()
        assert [hit.excerpt[1] for hit in search(store.database, "ahoy", 9)] == ["Ahoy"]


def test_version_3_of_the_chats_and_version_1_of_an_export_open_whole(tmp_path):
    with closing(ChatStore(shutil.copy(DATA / "stored" / "chats-v3.db", tmp_path / "chats.db"))) as store:
        (chat,) = store.pinned()
        reply = store.thread(chat.id)[-1]
        assert (store.trace(reply.id).up_to(0, 1), Notebooks(store.database).page().text) == ("Hello", "Once upon")
        export = {"export.json": (DATA / "stored" / "export-v1.json").read_bytes()}
        for key in (chat.id, *import_chats(store, export).keys):
            assert store.find(key).settings == ChatSettings(character="Ada", reply_start="So", thinking=False)
            assert [one.for_model for one in store.thread(key)] == ["<file name='n.txt'>\nNotes\n</file>\n\nHi", "Ahoy"]
        assert len(store.recent(9)) == 2


def test_a_word_document_with_a_table():
    document = docx.Document()
    document.add_paragraph("Café ").add_run("menu").bold = True
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Tea", "£2"), strict=True):
        cell.text = text
    document.save(written := io.BytesIO())
    assert read_document("menu.DOCX", written.getvalue(), Limits()) == ("Café menu\nTea | £2", "")


def locked(password):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf("Locked")))
    writer.encrypt(password, "owner", algorithm="AES-256")
    writer.write(written := io.BytesIO())
    return written.getvalue()


def test_a_pdf_names_the_pages_that_it_leaves_out():
    text, remark = read_document("a.pdf", pdf("One", picture(), "", "Three"), Limits())
    assert (text, remark.endswith("left out: 2.")) == ("One\n\nThree", True)
    assert read_document("a.pdf", locked(""), Limits())[0] == "Locked"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_as_people_save_it(encoding):
    code = '  name = "Café de la Paix"\nprint(name)'
    assert read_document("a.py", f"{code}\n".replace("\n", "\r\n").encode(encoding), Limits())[0] == code


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pdf(""), "OCR"),
        (lambda: locked("secret"), "needs a password"),
        (lambda: pdf("One")[:200], "damaged"),
        (lambda: b"\x7fELF\0\0", "not a kind of file"),
        (lambda: b" \n", "no text"),
    ],
)
def test_a_file_that_cannot_be_attached_says_why(make, words):
    with pytest.raises(BadFileError, match=f"^file .*{words}"):
        read_document("file", make(), Limits())
