"""A chat is read while its next message is written, is kept on disk, and is erased from there with the chat."""

import pytest

from loadstone.chat.store.records import Attachment, ChatSettings
from tests.support import models
from tests.support.chats import answer, write_extension
from tests.support.client import is_idle, wait_until
from tests.support.data import copy_model
from tests.support.soft_prompts import embeddings, write_kobold

LOG = Attachment("log.txt", "High water was at noon, and the ferry came late. " * 10)
SHORT = {"max_tokens": 4, "sampling": {"temperature": 0}, "system_prompt": "You keep the harbour's log."}


def read_ahead(shared, chat_id, settings, text="", files=()):
    tokens = shared.workspaces.own().read_ahead.start(chat_id, None, ChatSettings(**settings), text, files)
    wait_until(lambda: is_idle(shared.selection.current.pid))
    return tokens


@pytest.mark.parametrize(("family", "loader"), [("llama", "llama.cpp"), ("llama", "fp32"), ("lfm2", "fp32")])
def test_an_attachment_and_a_draft_are_read_before_they_are_sent_and_the_reply_is_the_same(
    shared, families, family, loader
):
    folder = copy_model(shared.settings.model_dirs[0] / family, families[family])
    write_kobold(shared.settings.softprompt_dir / "own.zip", embeddings(folder)[3:12])
    settings = SHORT | {"soft_prompt": "own"}

    def send():
        reply = answer(shared, shared.chats.send(None, "When did the ferry come?", settings, [LOG]))
        return reply.details, shared.chats.store.trace(reply.id).tokens

    shared.models.load(family, loader, {"device": "cpu"})
    cold, wanted = send()
    shared.prefix_folders.erase_owner("")
    shared.models.unload()
    shared.models.load(family)
    counts = [read_ahead(shared, None, settings, text, [LOG]) for text in ("", "When did th", "When did the ferry co")]
    warm, tokens = send()
    assert (cold["cached_tokens"], warm["cached_tokens"], sorted({*counts})) == (0, counts[-1], counts)
    assert warm["prompt_tokens"] - counts[-1] < 25
    assert [one[0][0] for one in tokens] == [one[0][0] for one in wanted]
    assert [one[0][1] for one in tokens] == pytest.approx([one[0][1] for one in wanted], abs=0.005)


def test_a_chat_comes_back_from_disk_until_it_or_one_of_its_messages_is_deleted(shared):
    def files_after_a_switch():
        shared.models.unload()
        shared.models.load("long", "llama.cpp")
        return len([*shared.settings.prefix_dir.rglob("*.zip")])

    models.random_model(shared.settings.model_dirs[0] / "long", "llama", max_position_embeddings=2048)
    assert files_after_a_switch() == 0
    first = answer(shared, chat_id := shared.chats.send(None, "Hello", SHORT, [LOG] * 2))
    assert files_after_a_switch() == 1
    second = answer(shared, shared.chats.send(chat_id, "And then?", {}))
    assert second.details["cached_tokens"] >= first.details["prompt_tokens"] > 256
    shared.chats.delete_message(chat_id, second.id)
    assert files_after_a_switch() == 0
    assert read_ahead(shared, chat_id, SHORT) > first.details["prompt_tokens"]
    assert files_after_a_switch() == 1
    read_ahead(shared, chat_id, SHORT, files=[LOG] * 2)
    shared.chats.delete(chat_id)
    assert files_after_a_switch() == 0


def test_reading_ahead_loads_no_model_and_runs_no_hook(shared, tmp_path):
    start = shared.workspaces.own().read_ahead.start
    assert start(None, None, ChatSettings(model="llama-fp16"), "", [LOG]) == 0
    assert shared.models.residents == []
    shared.models.load("llama-fp16", "llama.cpp")
    assert start(None, None, ChatSettings(), "", [LOG]) > 0
    assert start(None, None, ChatSettings(), "", [LOG] * 20) == 0  # Send says that it is too long
    source = f"@extension.messages\ndef note(messages, reply):\n    open({str(tmp_path / 'ran')!r}, 'w')"
    write_extension(tmp_path, "noting", source)
    shared.switch_extension("noting", on=True)
    assert (start(None, None, ChatSettings(), "", [LOG]), (tmp_path / "ran").exists()) == (0, False)
