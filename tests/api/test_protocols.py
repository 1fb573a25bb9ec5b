"""Tools, schemas and reasoning, through the official clients of OpenAI, Anthropic and Ollama; and our own routes."""

import json
import subprocess
import sys
from typing import Literal

import anthropic
import ollama
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from tests.api.test_bodies import RED_DATA, by_source
from tests.support import models
from tests.support.client import HELLO, chat, complete, error_of, say, wait_until
from tests.support.data import DATA, TINY_LLAMA, copy_model
from tests.support.lab import ENGLISH
from tests.support.models import GREETING
from tests.support.tools import CITY, CLOCK, SCHEMA, WEATHER, fits_schema, write_callers

pytestmark = pytest.mark.no_torch
CALLS = [("weather", {"city": "Oslo"}), ("clock", {})]
THEIR_TOOLS = [{"name": "weather", "input_schema": CITY}, {"name": "clock", "input_schema": {"type": "object"}}]


@pytest.fixture(scope="module", autouse=True)
def _callers(server):
    write_callers(server.models)
    models.with_sentencepiece(server.models / "pieces")


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


@pytest.fixture
def llama(server):
    return ollama.Client(server.url, trust_env=False)


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def test_tool_calls_whole_and_through_the_stream_helper(server):
    """One tool has no parameters, and a null description."""
    (whole,) = chat(server, model="caller", tools=[WEATHER, CLOCK]).choices
    assert (whole.message.content, calls_of(whole.message), whole.finish_reason) == (
        "Let me look.",
        CALLS,
        "tool_calls",
    )
    with server.client.chat.completions.stream(model="caller", messages=HELLO, tools=[WEATHER, CLOCK], n=2) as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        choices = stream.get_final_completion().choices
    assert [call.index for one in chunks if one.index == 1 for call in one.delta.tool_calls or ()] == [0, 1]
    assert [(calls_of(one.message), one.finish_reason) for one in choices] == [(CALLS, "tool_calls")] * 2
    assert len({call.id for one in choices for call in one.message.tool_calls}) == 4
    assert calls_of(chat(server, tools=[WEATHER, CLOCK], parallel_tool_calls=False).choices[0].message) == CALLS[:1]
    assert "<tool_call>" in say(server, tools=[WEATHER], tool_choice="none")

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Snow"} for call in whole.message.tool_calls]
    assert say(server, [*HELLO, whole.message, *results], model="greeter", tools=[WEATHER]) == GREETING


@pytest.mark.parametrize("model", ["llama-fp16", "llama.gguf", "pieces", "thinker"])
def test_a_schema_and_a_forced_call_hold_whatever_the_model_would_say(server, model):
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    loose = {"model": model, "temperature": 1.5, "n": 6, "seed": 0, "max_tokens": 200}
    replies = chat(server, response_format=wanted, **loose).choices
    assert all(fits_schema(json.loads(one.message.content)) and one.finish_reason == "stop" for one in replies)
    assert {getattr(one.message, "reasoning_content", None) for one in replies} == {
        "Hmm so." if model == "thinker" else None
    }
    for choice, names in (("required", {"weather", "clock"}), (WEATHER, {"weather"})):
        for one in chat(server, tools=[WEATHER, CLOCK], tool_choice=choice, **loose).choices:
            ((name, arguments),) = calls_of(one.message)
            assert (name in names, [*arguments], one.finish_reason) == (
                True,
                ["city"] * (name == "weather"),
                "tool_calls",
            )


def test_the_sdks_own_parser_a_completion_and_a_strict_tool(server):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        tame: bool

    parsed = server.client.chat.completions.parse(model="llama-fp16", messages=HELLO, response_format=Pet)
    assert isinstance(parsed.choices[0].message.parsed, Pet)
    extra = {"response_format": {"type": "json_object", "schema": SCHEMA}}
    assert fits_schema(json.loads(complete(server, "A", max_tokens=99, extra_body=extra).choices[0].text))
    models.scripted(server.models / "sloppy", ["Well.", "<tool_call>", "weather(Oslo)"])
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    assert say(server, model="sloppy", tools=[WEATHER]) == "Well.<tool_call>weather(Oslo)"
    assert calls_of(chat(server, tools=[strict], max_tokens=80).choices[0].message)[0][0] == "weather"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "null"}}}}},
            "cannot be enforced",
        ),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "not among the tools"),
        ({"tool_choice": "required"}, "there are no `tools`"),
        ({"tools": [WEATHER, WEATHER]}, "the same name"),
    ],
)
def test_what_cannot_be_kept_is_refused(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(server, **fields)


def test_reasoning_is_apart_from_the_answer_in_every_protocol(server, claude, llama):
    deltas = [chunk.choices[0].delta for chunk in chat(server, model="thinker", stream=True)]
    streamed = [
        "".join(getattr(delta, part, None) or "" for delta in deltas) for part in ("reasoning_content", "content")
    ]
    with claude.stream(model="thinker", messages=HELLO, max_tokens=50) as stream:
        thought, answer = stream.get_final_message().content
    message = llama.chat("thinker", HELLO).message
    assert (
        streamed == [thought.thinking, answer.text] == [message.thinking, message.content] == ["Hmm so.", "Yes indeed."]
    )


def test_anthropics_client(server, claude):
    asked = {"model": "greeter", "messages": HELLO, "system": [{"type": "text", "text": "Be kind."}]}
    whole = claude.create(**asked, max_tokens=50)
    assert (whole.content[0].text, whole.stop_reason, whole.usage.output_tokens) == (
        GREETING,
        "end_turn",
        6,
    )
    assert whole.usage.input_tokens + whole.usage.cache_read_input_tokens == claude.count_tokens(**asked).input_tokens
    stopped = claude.create(**asked, max_tokens=50, stop_sequences=["g t"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Good mornin",
        "stop_sequence",
        "g t",
    )
    begun = claude.create(
        model="greeter:latest", messages=[*HELLO, {"role": "assistant", "content": "Good"}], max_tokens=2
    )
    assert (begun.content[0].text, begun.stop_reason, begun.model) == (" morning to", "max_tokens", "greeter")

    with claude.stream(model="caller", messages=HELLO, tools=THEIR_TOOLS, max_tokens=50) as stream:
        text, *uses = (message := stream.get_final_message()).content
    assert (text.text, [(use.name, use.input) for use in uses], message.stop_reason) == (
        "Let me look.",
        CALLS,
        "tool_use",
    )
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Snow"}]} for use in uses
    ]
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    choice = {"type": "tool", "name": "weather"}
    (forced,) = claude.create(
        model="llama-fp16", messages=history, tools=THEIR_TOOLS, tool_choice=choice, max_tokens=99
    ).content
    assert (forced.name, [*forced.input]) == ("weather", ["city"])
    with pytest.raises(anthropic.BadRequestError, match="cannot take pictures") as caught:
        claude.create(model="", messages=[{"role": "user", "content": [by_source(RED_DATA)]}], max_tokens=1)
    assert caught.value.body["type"] == "error"


def test_clients_are_told_the_context_that_they_get_and_ollamas_can_ask_for_more(server, llama):
    def told():
        listed = server.http.get("/v1/models/long").json()
        assert listed["max_context_length"] == 40000
        assert llama.show("long").modelinfo["llama.context_length"] == listed["context_length"]
        return listed["context_length"]

    def ask(num_ctx):
        body = {"model": "long", "prompt": "Hi", "stream": False, "options": {"num_ctx": num_ctx, "num_predict": 1}}
        return server.http.post("/api/generate", json=body).raise_for_status().headers

    copy_model(server.models / "long", max_position_embeddings=40000)
    assert told() == 32768
    assert not {"x-loadstone-ignored", "x-loadstone-warning"} & {*ask(2048)}
    assert told() == server.info()["context_length"] == 32768
    llama.generate("long", options={"num_ctx": 36000})
    assert told() == {model.model: model.context_length for model in llama.ps().models}["long"] == 36000
    assert ask(50000)["X-Loadstone-Warning"] == "The context is 40,000 tokens, not 50,000."


def test_ollamas_client(server, llama):
    listed = {model.model: model for model in llama.list().models}
    assert listed["llama.gguf"].details.format == "gguf"
    assert llama.show("llama-fp16:latest").modelinfo["llama.context_length"] == 2048
    *parts, last = llama.generate("greeter", "Hello", system="Be kind.", stream=True, options={"num_predict": 3})
    assert ("".join(part.response for part in parts), last.done_reason, last.eval_count) == (
        "Good morning to",
        "length",
        3,
    )
    assert llama.generate("greeter", "Good morning", raw=True).response == " to you!!"
    assert fits_schema(json.loads(llama.chat("llama-fp16", HELLO, format=SCHEMA).message.content))

    def weather(city: str):
        """Today's."""

    message = llama.chat("caller", HELLO, tools=[weather, CLOCK]).message
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
    history = [*HELLO, message, {"role": "tool", "tool_name": "weather", "content": "Snow"}]
    assert llama.chat("greeter", history, tools=[weather]).message.content == GREETING
    assert "greeter" in [model.model for model in llama.ps().models]
    assert llama.generate("greeter", keep_alive=0).done_reason == "unload"
    assert "greeter" not in [model.model for model in llama.ps().models]
    with pytest.raises(ollama.ResponseError, match="no model named") as caught:
        llama.chat("nothing", HELLO)
    assert caught.value.status_code == 404


@pytest.mark.parametrize("model", ["llama-fp16", "pieces"])
def test_text_to_tokens_and_back(server, model):
    text, folder = "Naïve words, 你好.", TINY_LLAMA if model == "llama-fp16" else server.models / model
    tokens = server.http.post("/v1/internal/encode", json={"model": model, "text": text}).json()["tokens"]
    assert tokens == AutoTokenizer.from_pretrained(folder).encode(text)
    assert server.http.post("/v1/internal/decode", json={"tokens": tokens}).json()["text"] == text
    assert "no token -1" in error_of(server.http.post("/v1/internal/decode", json={"tokens": [-1]}))


def test_soft_prompts_come_and_go(server):
    route, data = "/v1/internal/soft-prompts", (DATA / "softprompts" / "kobold-fp32.zip").read_bytes()
    added = server.http.post(route, params={"file_name": "../new.zip"}, content=data).json()
    assert (added["id"], added["width"], added in server.http.get(route).json()["data"]) == ("new", 128, True)
    assert server.http.post(
        route, params={"file_name": "b.zip"}, content=server.http.get(f"{route}/new").content
    ).is_success
    replies = [complete(server, "A", name, "llama-fp16").choices[0].text for name in ("kobold-fp32", "new", "b", None)]
    assert replies[0] == replies[1] == replies[2] != replies[3]
    assert server.http.delete(f"{route}/new").json()["deleted"]
    assert "no soft prompt named" in error_of(server.http.get(f"{route}/new"), 404)
    assert "bad.zip" in error_of(server.http.post(route, params={"file_name": "bad.zip"}, content=b"text"))


def test_jobs_run_fail_and_are_cancelled(server):
    def start(**order):
        return f"/v1/internal/jobs/{server.http.post('/v1/internal/jobs', json=order).raise_for_status().json()['id']}"

    def ended(route):
        return wait_until(lambda: (job := server.http.get(route).json())["state"] != "running" and job, 120)

    made = ended(start(kind="quantize", model="llama-fp16", method="gguf", options={"type": "Q8_0"}))["result"]["model"]
    measuring = start(kind="measure", model=made, reference="llama-fp16", text=ENGLISH, options={"window": 32})
    assert 0 < ended(measuring)["result"]["measurements"][1]["mean_kl"] < 0.01
    assert "quantized already" in ended(start(kind="quantize", model=made, method="gguf"))["detail"]
    training = start(kind="train", name="x", model="llama-fp16", data=ENGLISH, options={"steps": 10**5})
    assert server.http.delete(training).json()["state"] == "cancelled"
    assert len(server.http.get("/v1/internal/jobs").json()["data"]) >= 4


def test_prometheus_reads_the_metrics(server):
    def read():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    say(server, model="greeter")
    before, _, after = read(), chat(server, n=3), read()
    keys = ("loadstone_replies_total", "greeter", "stop"), ("loadstone_tokens_total", "reply", "greeter")
    assert [after[key] - before[key] for key in keys] == [3, 18]
    assert (after["loadstone_open_replies",], after["loadstone_model_bytes", "auto", "greeter", "cpu"] > 10**7) == (
        0,
        True,
    )


def test_schemathesis_finds_no_server_error(start_server, tmp_path, hub):
    """Any download that it asks for goes to the stand-in for the hub."""
    models.scripted(tmp_path / "models" / "brief", ["Hi"])
    server = start_server("--model=brief", "--context-length=512", zoo=None)
    arguments = ["run", f"{server.url}/openapi.json", "--checks=not_a_server_error", "--phases=fuzzing", "--seed=0"]
    arguments += ["--max-examples=12", "--exclude-path=/v1/internal/model/unload", "--generation-database=none"]
    run = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert (run.returncode, "Traceback" in server.log.read_text()) == (0, False), run.stdout
    assert server.http.get("/metrics").text.count('loadstone_replies_total{model="brief"')
