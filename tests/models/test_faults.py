"""A hung worker, a damaged database, a full disk and a second server. benchmarks/ has the soak and the kills."""

import os
import signal
import socket
from contextlib import closing

import openai
import pytest

from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.database import DamagedError
from loadstone.chat.store.records import ChatSettings
from loadstone.chat.store.recovery import open_mended
from loadstone.chat.store.search import search
from loadstone.errors import LoadstoneError
from scripts.harness import add_exchange, run_command
from tests.support import models
from tests.support.chats import answer, texts
from tests.support.client import chat, is_running, pieces, say, wait_until

pytestmark = pytest.mark.no_torch


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
@pytest.mark.ui
def test_a_hung_worker_is_ended_and_a_second_server_is_turned_away(start_server, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "chats.db").write_bytes(b"Not a database, but somebody's all the same." * 99)
    server = start_server("--limit=stall_seconds=20")
    assert "is kept as chats.damaged-" in server.http.get("/ui/status").json()["html"]["model-line"]
    pid, stream = server.load("endless")["worker_pid"], pieces(chat(server, stream=True))
    next(stream)
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(openai.APIError, match=r"hung for \d s.*starts it again"):
        list(stream)
    assert (is_running(pid), say(server, max_tokens=1)) == (False, " tick")
    assert "Another Loadstone is serving from" in run_command(tmp_path, "--no-install", "--listen-port=0").stderr


def test_a_client_that_leaves_in_the_middle_of_its_request_is_no_fault(start_server):
    server = start_server()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        server.http.get("/health").raise_for_status()
    server.stop()
    assert "Traceback" not in server.log.read_text()


def test_a_damaged_database_is_kept_aside_and_what_can_be_read_is_saved(tmp_path):
    with closing(ChatStore(path := tmp_path / "chats.db")) as store:
        ids = [store.create(f"Chat {number}", ChatSettings()).id for number in range(6)]
        for number, chat_id in enumerate(ids):
            for turn in range(10):
                store.save_reply(
                    add_exchange(store, chat_id, f"Ask {number} {turn}"), f"word{number}x{turn} " * 60, "done", {}
                )
        before = [texts(store, chat_id) for chat_id in ids]
    data = bytearray(path.read_bytes())
    page = data.rindex(b"word3x5 word3x5") // 4096 * 4096
    lost = {text for thread in before for text in thread if text.encode() in data[page : page + 4096]}
    data[page : page + 4096] = bytes(4096)
    path.write_bytes(data)
    with closing(ChatStore(path)) as store, pytest.raises(DamagedError, match="Start Loadstone's server again"):
        texts(store, ids[3])

    store, notice = open_mended(path)
    assert ("6 chats could be read" in notice, 0 < len(lost) < 20) == (True, True)
    assert [texts(store, chat_id) for chat_id in ids] == [
        [text for text in thread if text not in lost] for thread in before
    ]
    assert [hit.chat_id for hit in search(store.database, "word5x9", 9)] == ids[5:]
    assert [one.read_bytes() for one in tmp_path.glob("chats.damaged-*.db")] == [data]
    store.close()
    assert open_mended(path)[1] == ""


def test_on_a_full_disk_a_message_is_refused_and_a_reply_stays_on_screen(shared):
    models.scripted(shared.settings.model_dirs[0] / "wordy", [" tick", " tock" + "k" * 500], endless=True, slow=True)
    shared.models.load("wordy")
    chat_id = shared.chats.send(None, "First", {})
    reply = shared.chats.reply_in(chat_id)
    wait_until(lambda: reply.text)

    def allow_pages(count):
        with shared.chats.store.database.transaction() as db:
            db.execute(f"PRAGMA max_page_count={count}")  # past it, SQLite answers as it does to a full disk

    allow_pages(1)
    with pytest.raises(LoadstoneError, match="disk is full"):
        shared.chats.send(None, "Long " * 9999, {})
    wait_until(lambda: "unsaved" in reply.details, 200)
    assert shared.chats.as_it_stands(shared.chats.store.thread(chat_id)[-1]).content.startswith(" tick tock")
    allow_pages(10**6)
    shared.chats.stop(chat_id)
    assert answer(shared, chat_id).content == reply.text
