"""Other apps' chats, imported once however often they are offered."""

import base64
import io
import json
import random
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime

import pytest

from loadstone.chat.exporters.chats import as_json, as_markdown
from loadstone.chat.importers.chats import ChatImport, import_chats
from loadstone.chat.importers.json_stream import JsonStream
from loadstone.chat.importers.sources import Source
from loadstone.chat.importers.uploading import UploadedImport
from loadstone.chat.store.chats import ChatStore
from loadstone.errors import BadFileError, LoadstoneError, TooLargeError
from loadstone.formats.archives import zipped
from loadstone.settings import Limits
from loadstone.tasks import Task
from loadstone.ui.transcript import message_html
from tests.support.chats import texts
from tests.support.exports import (
    CITATION,
    LM_STUDIO,
    SILLYTAVERN,
    TRIP,
    TRIP_NODES,
    chatgpt,
    lines,
    node,
    open_webui,
    png,
)

BERGEN = "<think>Look it up.</think>In Bergen. ([Guide](https://guide.test))"
DATA_URL = "data:image/png;base64," + base64.b64encode(png("red")).decode()


@pytest.fixture
def store(tmp_path):
    with closing(ChatStore(tmp_path / "chats.db")) as opened:
        yield opened


def as_file(value):
    return json.dumps(value).encode()


def export_of(*chats):
    files = {
        **{f"conversations-{number:03}.json": as_file([chat]) for number, chat in enumerate(chats)},
        "user.json": b'{"email": "a@b.test"}', "chat.html": b"<html>",
        "file-Map1-map.png": png("green"), "user-x/file_00ab.dat": png("blue"),
    }  # fmt: skip
    return {"export.zip": zipped(files)}


def only(store, files):
    outcome = import_chats(store, files)
    assert (len(outcome.keys), outcome.problems) == (1, [])
    return store.find(outcome.keys[0]), store.thread(outcome.keys[0]), outcome.notes


def files_of(store, message):
    return [
        (file["name"], file["text"], [store.pictures.get(digest).data for digest in file.get("pictures", ())])
        for file in message.details.get("attachments", ())
    ]


def versions(store, message):
    return [store.message(one).content for one in message.versions]


def calls_of(message):
    return [(one["name"], one["arguments"], one["result"], one["at"]) for one in message.details["tool_calls"]]


def count(store, table):
    with store.database.transaction() as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_chatgpts_zip_with_its_branches_and_pictures(store):
    chat, (asked, reply, draw, drawn), notes = only(store, export_of(TRIP))
    assert (chat.title, chat.updated, chat.settings.system_prompt) == ("A trip", 1_700_000_900.25, "Be brief.")
    assert (asked.content, versions(store, reply)) == ("Where is this café?", ["In Oslo.", BERGEN])
    assert (reply.content, reply.details["model"], versions(store, draw)) == (BERGEN, "o3", ["Draw it", "Sing it"])
    assert calls_of(reply) == [("web.run", '{"q": "fjord"}', "Bergen has fjords.", BERGEN.index("In Bergen"))]
    assert files_of(store, asked) == [("map.png", "", [png("green")]), ("plan.pdf", "", [])]
    assert files_of(store, drawn) == [("Picture", "", [png("blue")])]
    assert notes == ["Left out of 1 chat (“A trip”): pictures and files that are not in the export."]


def test_chatgpts_export_in_several_zips_or_unpacked_is_the_same(store):
    chats, picture = {"conversations-000.json": as_file([TRIP])}, {"file-Map1-map.png": png("green")}
    beside = {"user.json": b'{"id": "u"}', "chat.html": b"<html>", "group_chats.json": b'{"chats": []}'}
    files = picture | {"file-Gone-plan.md": b"Go west.", f"file-{'a' * 22}-data.json": b"[1]"}
    _, (asked, *_), _ = only(store, {"part-2.zip": zipped(files), "part-1.zip": zipped(chats | beside)})
    assert files_of(store, asked) == [("map.png", "", [png("green")]), ("plan.pdf", "Go west.", [])]
    again = import_chats(store, files | beside | {"conversations.json": as_file({"conversations": [TRIP]})})
    assert (again.known, again.problems) == (1, [f"No message that was read has these files: {[*files][-1]}."])
    groups = {"group_chats.json": as_file({"chats": [{"name": "Friends", "messages": [{"text": "Hi"}]}]})}
    assert "group chats" in import_chats(store, {"a.zip": zipped(chats | groups)}).problems[0]


def test_chatgpts_citations_of_every_age_become_links(store):
    page = {"title": "A [fjord]", "url": "https://a.test/Fjord_(Norway)"}
    link = r"[A \[fjord\]](https://a.test/Fjord_%28Norway%29)"
    old = node("root", "assistant", "\U0001f600 Deep【3†source】.", citations=[{"start_ix": 7, "metadata": page}])
    new = node(
        "old", "assistant", f"Cold. {CITATION} \ue200url\ue202Map\ue202https://m.test\ue201\ue200map\ue202x\ue201",
        content_references=[{"matched_text": CITATION, "alt": None, "items": [page]}],
    )  # fmt: skip
    _, (reply,), notes = only(store, {"a.json": as_file([chatgpt("c", "new", old=old, new=new)])})
    assert reply.content == f"\U0001f600 Deep ({link}).\n\nCold. ({link}) [Map](https://m.test)"
    assert notes == ["Left out of 1 chat (“A trip”): citations and widgets that have no link."]


def test_a_later_export_adds_what_is_new_and_undoes_nothing(store):
    chat, (asked, *_), _ = only(store, {"conversations.json": as_file([TRIP])})
    again = import_chats(store, {"conversations.json": as_file([TRIP])})
    assert (again.keys, again.grown, again.known, again.notes, count(store, "messages")) == ([], [], 1, [], 6)

    assert import_chats(store, export_of(TRIP)).grown == [chat.id]  # the zip has the pictures
    assert files_of(store, store.message(asked.id))[0] == ("map.png", "", [png("green")])

    store.rename(chat.id, "Mine")
    with store.tree(chat.id) as tree:
        tree.delete(tree.path(tree.head)[2])  # "Draw it", and the picture after it
    more = {"sung": node("edited", "assistant", "La la")}
    later = import_chats(
        store, export_of(chatgpt("trip", "sung", **TRIP_NODES, **more), chatgpt("b", "ask", **TRIP_NODES))
    )
    assert (len(later.keys), later.grown, store.find(chat.id).title) == (1, [chat.id], "Mine")
    assert texts(store, chat.id) == ["Where is this café?", BERGEN, "Sing it", "La la"]
    assert versions(store, store.thread(chat.id)[2]) == ["Sing it"]

    with store.tree(chat.id) as tree:
        tree.move_head(tree.add(tree.head, "user", "Written here"))
    more["thanks"] = node("sung", "user", "Thanks")
    import_chats(store, export_of(chatgpt("trip", "thanks", **TRIP_NODES, **more)))
    last = store.thread(chat.id)[-1]
    assert (last.content, versions(store, last)) == ("Written here", ["Written here", "Thanks"])


def test_sillytaverns_swipes(store):
    backup = {"chats/Ada/Ada - 2023-6-19@14h20m00s.jsonl": lines(SILLYTAVERN), "user/images/Ada/cup.png": png()}
    backup |= {"settings.json": b"{}", "backups/chat_ada.jsonl": b"old", "user/images/Bo/cup.png": png("red")}
    files = [Source.of("backup.zip", zipped(backup))]
    outcome = ChatImport(store, Limits(), Task(""), {"Ada": "ada-2"}.get).run(files)
    (chat,), (_, asked, reply, _) = store.recent(9), store.thread(outcome.keys[0])
    assert (chat.title, chat.settings.character, chat.settings.system_prompt) == ("Ada", "ada-2", "Rain.")
    assert texts(store, chat.id) == ["Hello.", "Café?", "<think>Hm.</think>Yes, edited.", "Good."]
    assert versions(store, reply) == ["No.", reply.content, "Maybe."]
    assert [store.message(one).details.get("model") for one in reply.versions] == ["first", "second", None]
    assert (files_of(store, asked), outcome.problems) == ([("cup.png", "", [png()])], [])
    assert outcome.notes == ["Left out of 1 chat (“Ada”): the chat's own lorebook."]
    times = [one["created"] for one in json.loads("".join(as_json(store, [chat])))["chats"][0]["messages"]]
    local = [datetime(2023, 6, 19, 14, 20).timestamp(), datetime(2023, 6, 19, 14, 21, 5, 682000).timestamp()]
    assert times[:4] == [*local, 1687184500, 1687184520]

    longer = [*SILLYTAVERN, {"name": "Ada", "is_user": False, "mes": "Bye."}]
    assert import_chats(store, {"renamed.jsonl": lines(longer)}).grown == [chat.id]
    assert (texts(store, chat.id)[-2:], count(store, "messages")) == (["Good.", "Bye."], 7)


def test_a_group_chat_says_who_speaks(store):
    said = [{"name": name, "is_user": name == "Sam", "mes": "Hi"} for name in ("Ada", "Sam", "Bo")]
    chat, _, _ = only(store, {"2024-7-12@01h31m37s.jsonl": lines(said)})
    assert (chat.title, texts(store, chat.id)) == ("Ada, Bo", ["Ada: Hi", "Hi", "Bo: Hi"])


def test_lm_studios_versions_tools_and_settings(store):
    files = {"1750000000000.conversation.json": as_file(LM_STUDIO), "1750000001000 - 185.png": png()}
    chat, (asked, reply), notes = only(store, files)
    assert (chat.title, chat.pinned, chat.updated) == ("Weather", True, 1750000000)
    assert (chat.settings.system_prompt, chat.settings.sampling) == (
        "Be brief.", {"temperature": 0.6, "top_k": 0, "top_p": 0.8},
    )  # fmt: skip
    assert (asked.content, files_of(store, asked)[0][2]) == ("Rain at the café?", [png()])
    assert versions(store, reply) == [said := "<think>Ask the tool.</think>Looking.\n\nYes.", "No."]
    assert (reply.content, reply.details["model"]) == (said, "qwen/qwen3-8b")
    assert calls_of(reply) == [("weather", '{"in": "Oslo"}', "wet", said.index("\n"))]
    assert notes == ["Left out of 1 chat (“Weather”): the setting contextOverflowPolicy."]
    assert import_chats(store, files).known == 1


def test_open_webuis_tree_reasoning_and_files(store):
    chat, (asked, reply), notes = only(store, {"chat-export.json": as_file(open_webui(DATA_URL))})
    assert (chat.settings.system_prompt, chat.settings.sampling) == ("Be exact.", {"repetition_penalty": 1.1})
    assert files_of(store, asked) == [("Picture", "", [png("red")]), ("n.txt", "Notes", [])]
    assert versions(store, reply) == [said := "<think>Is a < b?\nCheck.</think>Three.", "<think>Add.</think>It is 3."]
    assert (reply.content, calls_of(reply)) == (said, [("sum", '{"a": 1}', "3", said.index("Three"))])
    assert notes == ["Left out of 1 chat (“Sums”): the setting num_ctx."]


def test_an_export_carries_pictures_and_sources_to_another_store_and_adds_nothing_to_its_own(store, tmp_path):
    chat, thread, _ = only(store, export_of(TRIP))
    branch = store.branch(chat.id, thread[1].id)
    exported = {"all.json": "".join(as_json(store, store.recent(9))).encode()}
    assert (import_chats(store, exported).known, count(store, "chats")) == (2, 2)
    with closing(ChatStore(tmp_path / "other.db")) as other:
        copies = import_chats(other, exported).keys
        assert [texts(other, key) for key in copies] == [texts(store, key) for key in (branch, chat.id)]
        assert files_of(other, other.thread(copies[1])[-1]) == [("Picture", "", [png("blue")])]
        assert (import_chats(other, exported | export_of(TRIP)).known, count(other, "pictures")) == (3, 2)
    assert base64.b64encode(png("green")).decode() in as_markdown(chat, thread, "", store.pictures.get)


def test_what_is_bad_is_named_and_the_rest_comes_in(store):
    ring = open_webui("https://pictures.test/a.png")
    ring[0]["chat"]["history"]["messages"]["a"]["parentId"] = "b"
    files = {
        "conversations.json": as_file([chatgpt("empty", "root"), TRIP, {"mapping": {}, "id": "none"}, 7]),
        "file-Map1.png": png()[:50], "stray.png": png(), "ring.json": as_file(ring),
        "cut.zip": export_of(TRIP)["export.zip"][:-30], "outer.zip": zipped({"inner.zip": b""}),
        "cut.jsonl": lines(SILLYTAVERN)[:-9],
    }  # fmt: skip
    outcome = import_chats(store, files)
    expected = [
        "cut.zip cannot be read", "conversations.json holds something that is no chat",
        "“Sums” in ring.json do not join up", "line 6", "choose the zips inside", "stray.png",
    ]  # fmt: skip
    assert [words in said for words, said in zip(expected, outcome.problems, strict=True)] == [True] * 6
    assert ([chat.title for chat in store.recent(9)], count(store, "pictures")) == (["A trip"], 0)
    assert ["damaged" in outcome.notes[0], outcome.notes[-1]] == [True, "Left out: 2 chats with no messages."]


def test_whatever_is_changed_in_an_export_it_imports_and_shows_or_is_named():
    chance, odd = random.Random(0), [None, 0, -1, 1e300, 10**400, True, "", "\ud800", "user", "a", [], [None], {}, [{}]]

    def changed(value):
        if chance.random() < 0.04:
            return chance.choice(odd)
        if isinstance(value, dict):
            return {key: changed(one) for key, one in value.items() if chance.random() > 0.02}
        return [*map(changed, value)] if isinstance(value, list) else value

    with closing(ChatStore(":memory:")) as store:
        import_chats(store, export_of(TRIP))
        own = json.loads("".join(as_json(store, store.recent(1))))
        for sample in [[TRIP], SILLYTAVERN, LM_STUDIO, open_webui(DATA_URL), own] * 60:
            outcome = import_chats(store, {"a.json": as_file(changed(sample))})
            assert outcome.keys or outcome.grown or outcome.known or outcome.problems
            for chat_id in outcome.keys + outcome.grown:
                thread = store.thread(chat_id)
                "".join([*map(message_html, thread), as_markdown(store.find(chat_id), thread)]).encode()


def streamed(text, piece, most=10**6):
    def whole(value):
        if isinstance(value, dict) and isinstance(value.get("chats"), Iterator):
            return value | {"chats": [*value["chats"]]}
        return [*value] if isinstance(value, Iterator) else value

    return [whole(value) for value in JsonStream(io.StringIO(text).read, "a.json", most, piece).values()]


def test_json_is_read_alike_wherever_the_pieces_end():
    items = [TRIP, -12.5e30, 10**25, "half \ud83d an emoji \\ \U0001f600" * 30, None, True, [], {"chats": [1]}]
    values = [items, {"format": "x", "version": 2, "chats": items}, LM_STUDIO, 12345]
    for piece in (1, 2, 3, 7, 64, 1000):
        assert streamed("\r\n".join(json.dumps(one, indent=piece % 2 or None) for one in values), piece) == values
    with pytest.raises(BadFileError, match="in line 502"):
        streamed("[\n" + "{},\n" * 500 + "{oops}]", 16)
    with pytest.raises(BadFileError, match="ends too soon"):
        streamed("[{}, {},", 16)
    assert len(streamed(json.dumps(["x" * 400] * 50), 64, most=1000)[0]) == 50
    with pytest.raises(TooLargeError, match="archive_member_bytes"):
        streamed(json.dumps(["x" * 4000]), 64, most=1000)


@pytest.mark.parametrize("padding", [4_000, 20_000])  # a small file is decoded whole, and a large one in pieces
def test_a_large_import_stores_as_it_reads_and_goes_on_where_it_was_cancelled(store, padding):
    said = {"a": node("root", "user", "Hi"), "b": node("a", "assistant", "Hello")}
    chats = [chatgpt(str(number), "b", **said) | {"unused": "x" * padding} for number in range(300)]
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("conversations.json", as_file(chats))
    files = [Source.of("export.zip", packed.getvalue())]

    class CancelledAtFirstChats(Task):
        def report(self, detail, fraction=None):
            super().report(detail, fraction)
            if detail:
                self.cancel()

    outcome = ChatImport(store, Limits(), task := CancelledAtFirstChats("")).run(files)
    assert (outcome.cancelled, len(outcome.keys), count(store, "chats")) == (True, 100, 100)
    assert 0.2 < task.fraction < 0.4
    outcome = ChatImport(store, Limits(), Task("")).run(files)
    assert (len(outcome.keys), outcome.known, count(store, "messages")) == (200, 100, 600)
    refused = ChatImport(store, replace(Limits(), import_bytes=10**6), Task("")).run(files)
    assert "import_bytes" in refused.problems[0]


def test_files_arrive_in_pieces_and_leave_nothing_on_the_disk(store, tmp_path):
    files = {"C:\\fakepath\\a.jsonl": lines(SILLYTAVERN), **export_of(TRIP), "w.json": as_file(open_webui(""))}
    whole, before = b"".join(files.values()), {*tmp_path.iterdir()}
    task = UploadedImport([(name, len(data)) for name, data in files.items()], tmp_path, Limits())
    task.begin(lambda task: ChatImport(store, Limits(), task))
    with pytest.raises(LoadstoneError, match="Choose the files again"):
        task.add(1, whole[1:9])
    for at in range(0, len(whole), 1000):
        task.add(at, whole[at : at + 1000])
    assert task.ended.wait(60)
    assert [store.find(key).title for key in task.outcome.keys] == ["a", "A trip", "Sums"]
    assert {*tmp_path.iterdir()} == before
    with pytest.raises(TooLargeError, match="import_bytes"):
        UploadedImport([("a.zip", 2**40)], tmp_path, Limits())
