"""A server with a key and several users: the doors, what is each one's own, and what is for administrators."""

import base64
import hashlib
import json
import logging
import re
from contextlib import ExitStack

import anthropic
import httpx2
import ollama
import pytest

from loadstone import main
from loadstone.cli import web
from scripts.page_events import fire
from tests.support.client import HELLO, error_of, import_files
from tests.support.data import DATA
from tests.support.exports import png
from tests.support.warm_start import WarmServer

DOORS = (
    "/v1/models", "/", "/config", "/ui/status", "/ui/replies/1", "/gradio_api/info", "/api/tags", "/metrics", "/docs",
    "/openapi.json", "/theme.css",
)  # fmt: skip


@pytest.fixture(scope="module")
def house(tmp_path_factory, zoo):
    (users := (home := tmp_path_factory.mktemp("house")) / "users.txt").write_text("ada:lovelace\nbob:b\nBob:c\n")
    flags = "--api-key=sesame", f"--gradio-auth-path={users}", "--allow-origin=http://a.test", "--no-spare-worker"
    with WarmServer(home, f"--model-dir={zoo}", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def people(house):
    pairs = {"ada": "lovelace", "bob": "b", "Bob": "c", "key": "sesame"}
    return [httpx2.Client(base_url=house.url, auth=pair, trust_env=False, timeout=120) for pair in pairs.items()]


def test_a_key_or_a_password_guards_every_door(house):
    key = {"Authorization": "Bearer sesame"}
    for path in DOORS:
        for wrong in ({}, {"headers": {"Authorization": "Bearer lovelace"}}, {"auth": ("bob", "lovelace")}):
            assert house.http.get(path, **wrong).status_code == 401
        assert house.http.options(path, headers={"Access-Control-Request-Method": "GET"}).status_code == 401
        for right in ({"headers": key}, {"auth": ("ada", "lovelace")}, {"auth": ("anyone", "sesame")}):
            assert house.http.get(path, **right).status_code == 200
    assert house.client.with_options(api_key="sesame").models.list().data
    assert ollama.Client(house.url, auth=("bob", "b"), trust_env=False).list().models
    asked = {"model": "greeter", "messages": HELLO, "max_tokens": 1}
    assert anthropic.Anthropic(base_url=house.url, api_key="sesame").messages.create(**asked).content[0].text == "Good"
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=house.url, api_key="wrong").messages.create(**asked)
    assert house.http.get("/v1/models", headers=key | {"Origin": "http://b.test"}).status_code == 403
    allowed = house.http.get("/v1/models", headers=key | {"Origin": "http://a.test"})
    assert allowed.headers["Access-Control-Allow-Origin"] == "http://a.test"


def test_chats_notebooks_and_uploads_are_each_persons_own(people):
    owner, others = people[1], [people[0], *people[2:]]
    asked = {"role": "user", "content": "zebrafish", "images": [base64.b64encode(picture := png()).decode()]}
    log = json.dumps([asked, {"role": "assistant", "content": "secret"}]).encode()
    upload = owner.post("/ui/uploads", files={"file": ("log.json", log)}).json()["id"]
    assert "Imported 1 chat" in import_files(owner, {"log.json": log})
    address, import_id = f"/ui/pictures/{hashlib.sha256(picture).hexdigest()}", owner.get("/ui/import").json()["id"]
    served = owner.get(address)
    assert (served.content, served.headers["Content-Type"]) == (picture, "image/png")
    assert ("sandbox" in served.headers["Content-Security-Policy"], owner.get(f"{address}?small=1").is_success) == (
        True, True,
    )  # fmt: skip
    for other in others:
        assert "no longer kept" in error_of(other.post(f"/ui/attachments/{upload}"))
        refused = [other.get(address), other.get(f"{address}?small=1"), other.post(f"/ui/import/{import_id}/dismiss")]
        assert ([one.status_code for one in refused], other.get("/ui/import").json()) == ([404] * 3, {"html": ""})
    owner.post("/ui/notebook/save", json={"text": "secret"}).raise_for_status()
    chat_id = re.search("[0-9a-f]{32}", owner.get("/ui/search?q=zebra").text)[0]
    for path in ("/ui/export", f"/ui/export?chat={chat_id}", "/ui/search?q=secret", "/ui/replies/2", "/ui/notebook"):
        assert ["secret" in one.get(path).text for one in (owner, *others)] == [True, False, False, False], path
    assert ["secret" in fire(one, "chat", chat=chat_id).text for one in (owner, *others)] == [
        True,
        False,
        False,
        False,
    ]


def test_a_user_chooses_among_the_loaded_models_for_themselves_alone(people):
    ada, bob, other, _ = people

    def answering(client, model=None):
        return client.post("/v1/chat/completions", json={"model": model, "messages": HELLO, "max_tokens": 1})

    for name in ("llama.gguf", "greeter"):
        ada.post("/v1/internal/model/load", json={"model_name": name}).raise_for_status()
    assert "Choose from" in error_of(answering(bob, "endless"), 403)
    assert answering(bob, "llama.gguf").json()["model"] == "llama.gguf"
    assert [answering(one).json()["model"] for one in (ada, bob, other)] == ["greeter", "llama.gguf", "greeter"]
    ada.post("/v1/internal/model/unload", json={"model_name": "llama.gguf"}).raise_for_status()
    assert answering(bob).json()["model"] == "greeter"


def test_a_persons_cached_prompts_serve_nobody_else(people):
    def cached(client, code):
        asked = {"model": "llama.gguf", "prompt": f"The code of the safe is {code}", "max_tokens": 1}
        return client.post("/v1/completions", json=asked).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(one, 481516) for one in people] == [0] * 4
    assert all(cached(one, 481516) > 5 for one in people)


def test_a_kept_response_is_its_owners_alone(people):
    ada, owner, *others = people
    ada.post("/v1/internal/model/load", json={"model_name": "greeter"}).raise_for_status()
    kept = owner.post("/v1/responses", json={"model": "greeter", "input": "A secret"}).json()
    path, reference = f"/v1/responses/{kept['id']}", {"type": "item_reference", "id": kept["output"][0]["id"]}

    def statuses(client):
        goes_on = {"previous_response_id": kept["id"], "input": "And?"}, {"input": [reference, *HELLO]}
        answers = [client.post("/v1/responses", json=body) for body in goes_on]
        answers += client.get(path), client.get(f"{path}/input_items"), client.delete(path)
        return {answer.status_code for answer in answers}

    assert [statuses(one) for one in (ada, *others, owner)] == [{404}, {404}, {404}, {200}]


def test_ollamas_changes_to_models_are_for_administrators(people):
    ada, bob = people[:2]
    ada.post("/api/generate", json={"model": "greeter"}).raise_for_status()
    refused = [
        bob.post("/api/pull", json={"model": "hf.co/org/tiny"}),
        bob.post("/api/copy", json={"source": "greeter", "destination": "mine"}),
        bob.request("DELETE", "/api/delete", json={"model": "greeter"}),
        bob.post("/api/generate", json={"model": "greeter", "keep_alive": 0}),
    ]
    assert [answer.status_code for answer in refused] == [403] * 4
    answer = bob.post("/api/chat", json={"model": "greeter", "messages": HELLO, "keep_alive": 0})
    assert answer.headers["X-Loadstone-Ignored"] == "keep_alive"
    assert "greeter" in [model["name"] for model in bob.get("/api/ps").json()["models"]]


def test_a_persons_place_in_the_queue_is_their_own(people):
    ada, bob = people[:2]
    asked = {"model": "endless", "prompt": "a", "n": 128, "max_tokens": 4000, "stream": True}
    with ExitStack() as held:
        answers = [held.enter_context(ada.stream("POST", "/v1/completions", json=asked)) for _ in range(9)]
        assert [one.status_code for one in answers] == [200] * 8 + [429]
        assert bob.post("/v1/completions", json=asked | {"n": 1, "max_tokens": 1}).is_success
    ada.post("/v1/internal/model/unload").raise_for_status()


def test_only_an_administrator_changes_anything_that_is_shared(people, house):
    ada, bob = people[:2]
    ada.post("/v1/internal/model/load", json={"model_name": "greeter"}).raise_for_status()
    zipped = (DATA / "softprompts" / "kobold-fp32.zip").read_bytes()
    for method, path, options in [
        ("POST", "/v1/internal/model/load", {"json": {"model_name": "endless"}}),
        ("POST", "/v1/internal/model/load", {"json": {"model_name": "greeter", "args": {"threads": 1}}}),
        ("POST", "/v1/internal/model/unload", {}),
        ("POST", "/api/generate", {"json": {"model": "greeter", "keep_alive": 0}}),
        ("POST", "/api/chat", {"json": {"model": "endless"}}),
        ("POST", "/v1/internal/encode", {"json": {"model": "endless", "text": "a"}}),
        ("POST", "/v1/internal/jobs", {"json": {"kind": "calibrate", "model": "greeter"}}),
        ("POST", "/v1/internal/soft-prompts?file_name=a.zip", {"content": zipped}),
        ("DELETE", "/v1/internal/soft-prompts/a", {}),
        ("GET", "/ui/status?tab=studio", {}),
        ("GET", "/ui/lab/calibration?model=greeter", {}),
        ("GET", "/metrics", {}),
        ("POST", "/gradio_api/queue/join", {"json": {}}),
        ("GET", "/gradio_api/file=a", {}),
    ]:
        assert bob.request(method, path, **options).status_code == 403, path
    for signal, value in {
        "command": "unload",
        "library-remove": "a",
        "run": "stop",
        "lab-forget": "a",
        "cancel-job": "a",
    }.items():
        assert fire(bob, signal, **{signal: value}).status_code == 403, signal
    assert "Only you have this preset" in fire(bob, "preset", preset=json.dumps({"do": "save", "text": "Bobs"})).text
    assert ["Bobs" in one.get("/ui/variants").text for one in (ada, bob)] == [False, True]
    assert bob.get("/v1/internal/model/info").json()["model_name"] == "greeter"
    assert fire(ada, "command", command="unload").is_success
    assert bob.get("/v1/internal/model/info").json()["model_name"] is None
    assert "Traceback" not in house.log.read_text()


def test_share_lets_its_link_in_with_a_password_that_it_prints(tmp_path, monkeypatch, caplog):
    """No tunnel is opened: Gradio's function for that is replaced."""
    served = []
    monkeypatch.setattr(web, "serve_until_stopped", lambda _, access, *__, **___: served.append(access))
    monkeypatch.setattr(logging.getLogger("loadstone"), "propagate", True)
    folders = [f"--{name}-dir={tmp_path}" for name in ("model", "data")]
    words = ["serve", "--share", "--listen-port=0", "--no-install", "--no-starter", *folders]
    monkeypatch.setattr("loadstone.cli.start_logging", lambda _: None)
    monkeypatch.setattr("gradio.networking.setup_tunnel", lambda *_: "http://abc.share.test")
    assert main(words) == 0
    served[0].check_host("abc.share.test")
    assert (served[0].api_key in caplog.text, "https://abc.share.test" in caplog.text) == (True, True)
    monkeypatch.setattr("gradio.networking.setup_tunnel", lambda *_: 1 / 0)
    assert (main(words), len(served)) == (1, 1)
