"""One request must not hold up the rest, nor ask for more than it is given."""

import json
import re
import socket
from contextlib import contextmanager

import psutil
import pytest

from loadstone.api.pacing import BodyPacer
from loadstone.chat.attachments import read_attachment
from loadstone.errors import LoadstoneError
from loadstone.people import Person, acting_as
from loadstone.settings import Limits
from loadstone.ui.transfers import Uploads
from loadstone.units import MIB
from tests.support.client import HELLO, chat, complete, error_of, say, wait_until
from tests.support.models import GREETING
from tests.support.warm_start import WarmServer

pytestmark = pytest.mark.no_torch
FLOOD = {"model": "llama.gguf", "prompt": [[5] * 100] * 2, "n": 128, "logprobs": 100, "max_tokens": 150}
FLOOD |= {"stream": True, "logit_bias": {"5": 100}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, zoo):
    flags = "--no-spare-worker", "--no-ui", "--limit=loaded_models=1", "--limit=reply_logprobs=50000"
    with WarmServer(tmp_path_factory.mktemp("shared"), f"--model-dir={zoo}", *flags) as running:
        yield running


@contextmanager
def stalled_reader(server, body):
    """Asks, and reads nothing. Yields a function that reads the rest."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", server.port))
        data = json.dumps(body).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
        client.sendall(f"{head}\r\n\r\n".encode() + data)
        assert client.recv(12) == b"HTTP/1.1 200"
        yield lambda: client.makefile("rb").read()


def test_a_reader_that_has_stalled_holds_up_no_switch_and_is_told(server):
    with stalled_reader(server, FLOOD) as read_the_rest:
        assert say(server, model="greeter") == GREETING
        assert b"the client had stopped reading" in read_the_rest()[-500:]


def test_what_is_kept_for_a_reader_that_has_stalled_is_bounded(start_server):
    server = start_server("--limit=unread_bytes=1MiB")
    with stalled_reader(server, FLOOD) as read_the_rest:
        wait_until(lambda: "cancelled" in server.http.get("/metrics").text, 120)
        assert b"unread_bytes" in read_the_rest()[-500:]


def test_a_client_is_answered_long_before_a_greedy_one_with_the_same_key(server):
    def finished():
        counts = re.findall(r'^loadstone_replies_total\{.*"endless".*\} (\S+)', server.http.get("/metrics").text, re.M)
        return sum(map(float, counts))

    with stalled_reader(server, {"model": "endless", "prompt": ["a"] * 256, "max_tokens": 2000, "stream": True}):
        assert chat(server, model="endless", max_tokens=2).choices[0].message.content == " tick tock"
        assert finished() == 1


def test_every_reply_of_a_large_request_comes_and_a_larger_one_is_not_told_to_try_again(server):
    choices = complete(server, ["a", "b"], model="greeter", n=40, max_tokens=1).choices
    assert [one.index for one in choices if one.finish_reason] == [*range(80)]
    refusal = error_of(server.http.post("/v1/completions", json={"prompt": ["a"] * 257}), 413)
    assert ("257 replies" in refusal, "Split it up" in refusal, "Try again" in refusal) == (True, True, False)


def test_an_answer_holds_a_bounded_number_of_logprobs(server):
    asked = {"model": "llama.gguf", "prompt": [5] * 100, "echo": True, "logprobs": 100, "max_tokens": 0}
    for stream in (False, True):
        refused = server.http.post("/v1/completions", json=asked | {"n": 8, "stream": stream})
        assert "reply_logprobs" in error_of(refused, 413)
    assert "reply_logprobs" in error_of(server.http.post("/v1/completions", json=FLOOD | {"stream": False}), 413)
    scores = server.http.post("/v1/completions", json=asked).json()["choices"][0]["logprobs"]
    streamed = next(iter(complete(server, **asked, stream=True))).choices[0].logprobs
    assert (len(scores["top_logprobs"]), streamed.tokens) == (100, scores["tokens"])


@pytest.mark.parametrize("model", ["greeter", "llama.gguf"])
def test_a_huge_message_costs_no_more_than_the_context(server, model):
    worker, text = psutil.Process(server.load(model)["worker_pid"]), "Some words, and more. " * (10 * MIB // 22)
    before = worker.memory_info().rss
    for route, body in [
        ("chat/completions", {"messages": [{"role": "user", "content": text}]}),
        ("chat/completions", {"messages": [{"role": "assistant", "content": text[:MIB]}, *HELLO]}),
        ("messages/count_tokens", {"messages": [{"role": "user", "content": text[:MIB]}]}),
        ("completions", {"prompt": text[:MIB]}),
    ]:
        assert "The prompt has more than" in error_of(server.http.post(f"/v1/{route}", json=body))
    assert worker.memory_info().rss - before < 64 * MIB


def test_an_attachment_that_no_model_could_be_sent_is_refused_when_it_is_attached():
    with pytest.raises(LoadstoneError, match="Attach a part of it"):
        read_attachment("log.txt", b"line\n" * 300, Limits(template_bytes=1000), sees=False)


def test_a_run_of_huge_requests_is_paced_and_nothing_else_is():
    pacer = BodyPacer(lambda: 0.0)
    assert [pacer.delay("ada", 9 * MIB) for _ in range(5)] == [0, 0, 0, 2, 4]  # 8 MiB at 4 a second, after 4 s
    assert (pacer.delay("ada", MIB), pacer.delay("bob", 9 * MIB)) == (0, 0)


def test_nobodys_uploads_push_out_anothers():
    uploads = Uploads(most_bytes=100)
    own = uploads.keep({"a": b"mine"})
    with acting_as(Person("bob", is_admin=False)):
        first, last = (uploads.keep({"b": bytes(100)}) for _ in range(2))
        assert uploads.one(last) == ("b", bytes(100))
        with pytest.raises(LoadstoneError, match="no longer kept"):
            uploads.one(first)
    assert uploads.one(own) == ("a", b"mine")
