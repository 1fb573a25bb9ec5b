"""The remote loader, in front of real servers, and of one that misbehaves."""

import json
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import openai
import pytest

from loadstone.cli.remotes import read_remotes
from loadstone.engine.events import Delta
from loadstone.engine.forwarded import Forwarded
from loadstone.engine.request import Request
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import ParsedDelta
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Function, Toolbox
from loadstone.message import Message, Text, ToolCall, ToolResult
from loadstone.settings import Limits, Remote
from loadstone.shared import SharedState
from scripts.harness import free_port
from tests.api.test_bodies import RED, RED_URL, by_url, user
from tests.support.client import chat, complete, error_of, is_idle, pieces, say, wait_until
from tests.support.data import DATA, expected, mean_difference
from tests.support.tools import CITY, CLOCK, SCHEMA, WEATHER, fits_schema
from tests.support.warm_start import WarmServer

REFERENCE = expected("llama-fp16")


@contextmanager
def in_front_of(url, home):
    shutil.copytree(DATA / "softprompts", home / "softprompts")
    with WarmServer(home, "--no-starter", "--no-ui", f"--remote=box={url}") as front:
        yield front


def assert_relays_the_tiny_llama(front, name):
    assert front.load(name)["runtime"] == "remote"
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    assert fits_schema(json.loads(say(front, response_format=wanted, max_tokens=200)))
    reply = complete(front, REFERENCE["prompt"], max_tokens=4)
    assert reply.choices[0].text
    assert REFERENCE["greedy_text"].startswith(reply.choices[0].text)
    assert (reply.model, reply.usage.completion_tokens, reply.choices[0].finish_reason) == (name, 4, "length")
    assert "".join(pieces(chat(front, max_tokens=12, stream=True))) == say(front, max_tokens=12) != ""
    with pytest.raises(openai.BadRequestError, match="box cannot take soft prompts"):
        complete(front, "Hi", soft_prompt="peft")


def assert_relays_scores(front):
    scores = complete(front, REFERENCE["prompt_ids"], max_tokens=1, logprobs=5).choices[0].logprobs.top_logprobs[0]
    assert mean_difference(sorted(scores.values()), sorted(REFERENCE["next_token_logprobs"])[-5:]) < 0.02


def test_in_front_of_another_loadstone(start_server, tmp_path):
    back = start_server()
    with in_front_of(back.url, tmp_path / "front") as front:
        assert_relays_the_tiny_llama(front, "box/llama-fp16")
        assert_relays_scores(front)
        assert_relays_constraints(front)
        (forced,) = chat(front, tools=[CLOCK, WEATHER], tool_choice=WEATHER).choices[0].message.tool_calls
        assert (forced.function.name, [*json.loads(forced.function.arguments)]) == ("weather", ["city"])
        with pytest.raises(openai.BadRequestError, match="llama-fp16 cannot take pictures"):
            chat(front, user(by_url(RED_URL)))
        with pytest.raises(openai.BadRequestError, match=r"context of llama-fp16 holds 2048") as caught:
            complete(front, [5] * 3000)
        assert caught.value.code == "context_length_exceeded"
        assert "only on the command line" in error_of(front.try_load("box/greeter", url=back.url))

        next(pieces(stream := chat(front, model="box/endless", stream=True)))
        stream.close()
        wait_until(lambda: is_idle(back.info()["worker_pid"]), 5)
        next(stream := pieces(chat(front, stream=True)))
        back.kill()
        with pytest.raises(openai.APIError, match="broke"):
            list(stream)
        assert "cannot be reached" in error_of(front.try_load("box/greeter"))


@pytest.mark.parametrize("program", ["llama-server", "ollama"])
def test_in_front_of_a_real_server(tmp_path, zoo, program):
    if not (path := shutil.which(program)):
        pytest.skip(f"needs {program} on the PATH")
    port, environment = free_port(), {"HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    environment["OLLAMA_HOST"] = url = f"http://127.0.0.1:{port}"
    flags = (
        ["serve"] if program == "ollama" else ["-m", zoo / "llama.gguf", "--port", str(port), "--alias", "tiny:latest"]
    )

    def is_up():
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/v1/models", trust_env=False).is_success

    process = subprocess.Popen([path, *flags], env=environment)
    try:
        wait_until(is_up)
        if program == "ollama":
            (tmp_path / "Modelfile").write_text(f'FROM {zoo / "llama.gguf"}\nTEMPLATE "{{{{ .Prompt }}}}"')
            subprocess.run([path, "create", "tiny"], cwd=tmp_path, env=environment, check=True)
        with in_front_of(url, tmp_path / "front") as front:
            assert_relays_the_tiny_llama(front, "box/tiny:latest")
            if program == "ollama":
                with pytest.raises(openai.BadRequestError, match="cannot take top_k or min_p"):
                    say(front, extra_body={"top_k": 3, "min_p": 0.1})
            else:
                assert_relays_scores(front)
                assert_relays_constraints(front)
                assert say(front, max_tokens=9, temperature=5, extra_body={"top_k": 1}) == say(front, max_tokens=9)
                assert front.info()["context_length"] == 2048
    finally:
        process.terminate()
        process.wait()


def assert_relays_constraints(front):
    assert fits_schema(
        json.loads(complete(front, "A", max_tokens=200, extra_body={"json_schema": SCHEMA}).choices[0].text)
    )
    assert say(front, extra_body={"grammar": 'root ::= "ok"'}) == "ok"


def event(finish=None, **delta):
    return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]}, ensure_ascii=False)}\r\n\r\n"


@pytest.fixture
def scripted(app_settings):
    """A state with a remote model, whose server answers with `script`: a status, and the parts of a body."""
    script, seen = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, '{"data": [{"id": "m", "owned_by": "library"}]}')

        def do_POST(self):
            seen.append(
                (self.headers["Authorization"], json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            status, *parts = script
            if status == "no tools":
                status, parts = (
                    (400, ['{"error": "m does not support tools"}']) if "tools" in seen[-1][1] else (200, parts)
                )
            self.answer(status, *parts)

        def answer(self, status, *parts):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            for part in parts:
                time.sleep(part) if isinstance(part, float) else self.wfile.write(part.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=(0.02,), daemon=True).start()
        remote = Remote("box", f"http://127.0.0.1:{other.server_port}/v1", "secret")
        shared = SharedState(replace(app_settings, remotes=(remote,), limits=Limits(remote_seconds=1)))
        shared.models.load("box")
        yield shared, script, seen
        shared.close()
        other.shutdown()


def test_a_chat_is_stored_with_its_reasoning(scripted):
    shared, script, seen = scripted
    script += 200, ": ping\n\n", event(reasoning="Hm"), event(content="a\u2028b"), event("stop"), "data: [DONE]\n\n"
    chat_id = shared.chats.send(None, "Hello", {})
    wait_until(lambda: shared.chats.store.thread(chat_id)[-1].status == "done")
    assert shared.chats.store.thread(chat_id)[-1].content == "<think>Hm</think>a\u2028b"
    assert (seen[0][0], seen[0][1]["messages"]) == ("Bearer secret", [{"role": "user", "content": "Hello"}])
    with pytest.raises(LoadstoneError, match="cannot take min_p"):
        shared.chats.send(chat_id, "Again", {"sampling": {"min_p": 0.1}})


def answered(shared, **fields):
    events, found = [], ParsedDelta()
    shared.pipeline(shared.models.current, GenerationRequest(**fields)).start(events.append, hold=False)
    wait_until(lambda: events and not isinstance(events[-1], ParsedDelta))
    for one in events[:-1]:
        found.add(one)
    return found.answer, [(call.name, call.arguments) for call in found.calls], events[-1].reason


def call_piece(index, arguments, name=None):
    return event(tool_calls=[{"index": index, "id": name, "function": {"name": name, "arguments": arguments}}])


TOOLS = Toolbox((Function("weather", "", CITY), Function("clock", "", {})))


def test_tools_and_pictures_go_in_openais_own_form(scripted):
    shared, script, seen = scripted
    script += 200, event(content="Well."), call_piece(0, '{"city":', "weather"), call_piece(1, "", "clock")
    script += event(content="\n"), call_piece(0, ' "Oslo"}'), event("tool_calls")
    messages = [
        Message("user", parts=[RED, Text("Where?")]),
        Message("assistant", "", [ToolCall("a", "clock", {}), ToolCall("b", "clock", {})]),
        Message("user", parts=[ToolResult("a", "Noon"), RED]),
        Message("user", parts=[ToolResult("b", "Still")]),
    ]
    calls = [("weather", {"city": "Oslo"}), ("clock", {})]
    assert answered(shared, messages=messages, tools=TOOLS) == ("Well.", calls, "stop")
    (_, body), picture = seen[0], {"type": "image_url", "image_url": {"url": RED_URL}}
    assert ([tool["function"]["name"] for tool in body["tools"]], "stop" in body) == (["weather", "clock"], False)
    asked, calling, *results = body["messages"]
    assert asked["content"] == [picture, {"type": "text", "text": "Where?"}]
    assert calling["tool_calls"][1] == {"id": "b", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    assert results == [
        {"role": "tool", "tool_call_id": "a", "content": "Noon"},
        {"role": "tool", "tool_call_id": "b", "content": "Still"},
        {"role": "user", "content": [picture]},
    ]


def test_a_server_that_takes_no_tools_is_told_of_them_in_the_messages(scripted):
    shared, script, seen = scripted
    script += "no tools", event("stop", content='<tool_call>{"name": "clock", "arguments": {}}</tool_call>')
    assert answered(shared, messages=[Message("user", "When?")], tools=TOOLS) == ("", [("clock", {})], "stop")
    assert '"name": "clock"' in seen[1][1]["messages"][0]["content"]
    with pytest.raises(LoadstoneError, match="cannot take a forced tool call"):  # Ollama would ignore that
        answered(shared, messages=[Message("user", "When?")], tools=replace(TOOLS, forced=("clock",)))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, '{"error": {"message": "Bad key."}}'), "answered 401: Bad key. Check its api_key"),
        ((307, ""), "sends requests elsewhere"),
        ((502, "<html>Bad gateway</html>"), "answered 502."),
        ((200, event(content="a"), 1.5), "sent nothing for 1 s"),
        ((200, event(content="a")), "broke off"),
        ((200, 'data: {"error": "no memory"}\n\n'), "failed: no memory"),
        ((200, "data: [1]\n\n"), "not OpenAI's format"),
        ((200, event(content=5)), "not OpenAI's format"),
        ((200, event("content_filter")), "for 'content_filter'"),
    ],
)
def test_a_server_that_fails(scripted, answer, words):
    shared, script, seen = scripted
    script += answer
    events = []
    shared.models.current.generate(Request((), source=Forwarded({"prompt": "Hi"}, 1)), events.append)
    wait_until(lambda: events and not isinstance(events[-1], Delta))
    assert words in str(events[-1].error)
    assert len(seen) == 1


def test_addresses_from_flags_and_the_settings_file(tmp_path):
    file = tmp_path / "settings.json"
    stored = {"Remotes": {"a": {"URL": " https://a/api/v1/ ", "api_key": "k"}, "b": "b:1"}, "dark": True}
    file.write_bytes(json.dumps(stored, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_remotes(["b=http://c:2/v1/chat/completions", "d:3"], file, must_exist=True) == (
        Remote("a", "https://a/api/v1", "k"), Remote("b", "http://c:2/v1"), Remote("remote", "http://d:3/v1"),
    )  # fmt: skip
    for flag in ("file:///etc/passwd", "http://", "http://a:port", "../a=http://a", "http://user:word@a"):
        with pytest.raises(LoadstoneError, match="--remote"):
            read_remotes([flag], file, must_exist=True)
    file.write_text('{"version": 2}')
    with pytest.raises(LoadstoneError, match="another version"):
        read_remotes([], file, must_exist=False)
