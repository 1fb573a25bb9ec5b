"""A project's documents in its chats, searched by a real embedding model."""

from contextlib import closing
from dataclasses import replace

import pytest

from loadstone.people import Person, acting_as
from loadstone.shared import SharedState
from tests.support.chats import answer, prompt_of, with_template
from tests.support.client import wait_until
from tests.support.encoders import MINILM, MINUTES, link_model, write_bert_gguf
from tests.support.warm_start import forking_children

KEY, TOMATOES = "The spare key is under the blue flowerpot.", "Water the tomatoes every morning in July."
LOCKED_OUT = "I am locked out. Where is the other key hidden?"


@pytest.fixture
def start(app_settings, tmp_path):
    with_template(tmp_path / "models" / "plain", ["Yes"])
    settings = replace(app_settings, stored={"documents-model": "org/embedder"}, spare_worker=False)
    with forking_children(), closing(SharedState(settings)) as shared:
        shared.models.load("plain", options={"context_length": 1024, "threads": 1})

        def project_with(documents):
            project = shared.chats.store.projects.create("House").id
            for name, text in documents.items():
                shared.chats.store.documents.add(project, name, text)
            return project

        yield shared, project_with


def test_short_documents_go_whole_and_long_ones_by_their_nearest_passages(start, tmp_path):
    shared, project_with = start
    chats, stored, project = shared.chats, shared.chats.store.documents, project_with({"garden.md": TOMATOES})
    chat = chats.send(None, "Sum it up", {"system_prompt": "Be brief."}, project_id=project)
    whole = f"[system]<file name='garden.md'>\n{TOMATOES}\n</file>\n\nBe brief.\n[user]Sum it up\n"
    assert whole in prompt_of(shared, chat)  # and there is no embedding model yet
    assert TOMATOES not in prompt_of(shared, chats.send(None, "Sum it up", {}))

    (folder := tmp_path / "models" / "org" / "embedder").mkdir(parents=True)
    write_bert_gguf(folder / "minilm.gguf", link_model(tmp_path, MINILM), "MEAN")
    stored.add(project, "minutes.txt", f"{MINUTES}\n\n{KEY}")

    def given(question):
        chats.send(chat, question, {})
        return answer(shared, chat).details["passages"]

    assert given(LOCKED_OUT)[0] == {"file": "minutes.txt", "text": KEY}
    assert f"[user][1] minutes.txt\n{KEY}\n" in prompt_of(shared, chat)
    assert given("And why?")[0]["text"] == KEY
    assert f"[user]{LOCKED_OUT}\n" in prompt_of(shared, chat)  # a passage is not kept in the chat
    assert shared.models.current.name == "plain"

    reading = shared.models.task
    fitted = given("When did the committee meet and adjourn?")
    facts = answer(shared, chat).details
    assert (0 < len(fitted) < 5, facts["prompt_tokens"] <= 768, facts["reason"]) == (True, True, "stop")
    assert shared.models.task is reading  # nothing was embedded again
    chats.send(chat, "Why did the committee adjourn? " * 45, {})
    assert "no room for the passages of minutes.txt" in answer(shared, chat).details["error"]
    chat = chats.send(None, "Who composed Carmen?", {}, project_id=project)
    assert answer(shared, chat).details["passages"] == []

    stored.add(project, "minutes.txt", MINUTES)
    assert KEY not in str(given(LOCKED_OUT))
    shared.models.unload("org/embedder/minilm.gguf")
    with acting_as(Person("bob", is_admin=False)):
        own = shared.chats.send(None, LOCKED_OUT, {}, project_id=project_with({"his.txt": f"{MINUTES}\n\n{KEY}"}))
        assert answer(shared, own).details["passages"][0] == {"file": "his.txt", "text": KEY}


def test_the_first_fetch_can_be_stopped_and_its_failure_is_explained(hub, start):
    shared, project_with = start
    chat = shared.chats.send(None, LOCKED_OUT, {}, project_id=project_with({"minutes.txt": MINUTES}))
    assert "org/embedder, which is not in the model folders" in answer(shared, chat).details["error"]
    hub.repositories["org/embedder"], hub.fault = {"model.gguf": bytes(200_000)}, "stall"
    shared.chats.regenerate(chat, {})
    wait_until(lambda: hub.fetched)
    shared.chats.stop(chat)
    assert (answer(shared, chat).status, shared.models.task.state) == ("stopped", "cancelled")
