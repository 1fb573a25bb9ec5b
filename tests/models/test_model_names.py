"""The model that answers is the one that was named, as its files are now."""

import shutil
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from loadstone.errors import CancelledError
from loadstone.people import Person, acting_as
from loadstone.settings import Limits
from loadstone.shared import SharedState
from tests.support import models
from tests.support.client import HELLO, chat, error_of, say
from tests.support.models import GREETING

pytestmark = pytest.mark.no_torch
ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/api/chat")


def test_an_unknown_name_is_a_404_with_a_suggestion_and_no_name_is_the_current_model(server):
    server.load("llama.gguf")
    for route in ROUTES:
        refused = server.http.post(route, json={"model": "greter", "messages": HELLO})
        assert (refused.status_code, "Try greeter" in refused.text) == (404, True), route
    assert "Try greeter" in error_of(server.http.post("/v1/internal/encode", json={"model": "greter", "text": ""}), 404)
    assert chat(server, max_tokens=1).model == "llama.gguf"
    assert chat(server, model="greeter:latest").model == "greeter"


def test_aliases_give_clients_with_fixed_names_a_model(start_server, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "settings.json").write_text(
        '{"alias": {"claude-*[1m]": "greeter", "old": "gone", "*": "@current"}}'
    )
    server = start_server("--model=llama.gguf")
    names = ["gpt-4o", "Claude-Opus[1m]", "anything", "llama.gguf"]
    assert [chat(server, model=name, max_tokens=1).model for name in names] == [
        "llama.gguf",
        *["greeter"] * 2,
        names[3],
    ]
    assert server.client.models.retrieve("claude-3[1m]").id == "greeter"
    asked = {"model": "claude-3[1m]:latest", "messages": HELLO, "stream": False}
    assert server.http.post("/api/chat", json=asked).json()["message"]["content"] == GREETING
    assert "alias old leads nowhere" in error_of(server.http.post(ROUTES[0], json=asked | {"model": "old"}), 404)


def test_a_loaded_model_keeps_its_name_when_its_folder_moves_or_gains_a_link(server):
    models.scripted(folder := server.models / "mover", ["Moved"])
    worker = server.load("mover")["worker_pid"]
    for change in (lambda: (server.models / "a-link").symlink_to(folder), lambda: folder.rename(server.home / "away")):
        server.load("greeter")
        change()
        assert (say(server, model="mover"), server.info()["worker_pid"]) == ("Moved", worker)


@pytest.mark.parametrize("named", ["", "changing"])
def test_after_its_files_are_replaced_the_new_weights_answer(server, named):
    def is_listed_as_loaded():
        in_ollama = [one["name"] for one in server.http.get("/api/ps").json()["models"]]
        return server.client.models.retrieve("changing").loaded, "changing" in in_ollama

    shutil.rmtree(folder := server.models / "changing", ignore_errors=True)
    models.scripted(folder, ["Old"])
    worker = server.load("changing")["worker_pid"]
    (folder / "README.md").write_text("No part of the model")
    assert (say(server, model=named), server.info()["worker_pid"]) == ("Old", worker)
    shutil.rmtree(folder)
    models.scripted(folder, ["New"])
    assert is_listed_as_loaded() == (False, False)
    assert (say(server, model=named), is_listed_as_loaded()) == ("New", (True, True))


@pytest.mark.parametrize("room", [1, 3])
def test_a_comparisons_loads_change_nobodys_model_or_loader(app_settings, room):
    def answering():
        with shared.selection.lease() as model:
            return model.name, model.load_plan.loader

    with closing(SharedState(replace(app_settings, limits=Limits(loaded_models=room)))) as shared:
        shared.models.load("greeter")
        for side in (("llama.gguf", "auto"), ("greeter", "llama.cpp")):
            with shared.models.lease_as(*side) as model:
                assert (model.name, model.load_plan.loader) == side
                assert (shared.models.current.name, shared.models.current.load_plan.loader) == ("greeter", "auto")
            with acting_as(Person("bob", is_admin=False)):
                assert answering() == ("greeter", "auto")
        (stopped := threading.Event()).set()
        with pytest.raises(CancelledError):
            shared.models.lease_as("endless", "auto", stopped)
        assert (answering(), shared.models.remembered.last_model) == (("greeter", "auto"), "greeter")
        assert "endless" not in [model.name for model in shared.models.residents]
