"""The routes of the public contract, through the `openai` client."""

import shutil

import openai
import pytest

from tests.support.client import HELLO, chat, complete, error_of, say
from tests.support.data import copy_model, edit_json, expected
from tests.support.models import GREETING
from tests.support.soft_prompts import write_kobold


def test_health(server):
    assert server.http.get("/health").json() == {"status": "ok"}


def test_the_model_list_follows_the_disk(server):
    def names():
        return [model.id for model in server.client.models.list()]

    assert {"llama-fp16", "gpt2-fp16", "llama.gguf"} <= set(names())
    copy_model(server.models / "org" / "new")
    assert server.client.models.retrieve("org/new").id in names()
    shutil.rmtree(server.models / "org")
    assert "org/new" not in names()


def test_info_describes_the_loaded_model_and_then_none(server):
    server.load("llama.gguf")
    info = server.info()
    assert info.items() >= {"model_name": "llama.gguf", "loader": "auto", "runtime": "ggml"}.items()
    assert info["context_length"] == 2048
    other = server.http.post("/v1/internal/model/unload", json={"model_name": "greeter"})
    assert "The loaded model is llama.gguf" in error_of(other, 404)
    server.unload()
    assert (server.info()["model_name"], server.info()["worker_pid"]) == (None, None)
    with pytest.raises(openai.BadRequestError, match="No model is loaded"):
        chat(server)


def test_a_named_model_is_loaded_on_demand_and_becomes_the_current_one(server):
    for name in ("greeter", ""):
        reply = chat(server, model=name)
        assert (reply.model, reply.choices[0].message.content) == ("greeter", GREETING)


def test_a_whole_chat_reply(server):
    reply = chat(server, model="greeter", logprobs=True, top_logprobs=2)
    (choice,) = reply.choices
    assert (reply.object, choice.message.role, choice.finish_reason) == ("chat.completion", "assistant", "stop")
    assert [entry.token for entry in choice.logprobs.content] == ["Good", " morning", " to", " you", "!!"]
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 6


def test_the_clients_stream_helper_puts_a_reply_together(server):
    options = {"model": "greeter", "messages": HELLO, "stream_options": {"include_usage": True}, "n": 2}
    with server.client.chat.completions.stream(**options) as stream:
        reply = stream.get_final_completion()
    assert [(choice.message.content, choice.finish_reason) for choice in reply.choices] == [(GREETING, "stop")] * 2
    assert reply.usage.completion_tokens == 12


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_length_limit(server, field):
    choice = chat(server, model="greeter", **{field: 2}).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Good morning", "length")


def test_content_parts_and_the_developer_role(server):
    parts = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    plain = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    assert chat(server, parts, model="greeter").usage.prompt_tokens == chat(server, plain).usage.prompt_tokens


def test_echo_gives_each_token_its_place_in_the_text(server):
    prompt = expected("llama-fp16")["prompt"]
    choice = complete(server, prompt, model="llama-fp16", echo=True, logprobs=3, max_tokens=4).choices[0]
    scores = choice.logprobs
    assert choice.text.startswith(prompt + " assign")
    assert "".join(scores.tokens) == choice.text
    assert scores.text_offset == [len("".join(scores.tokens[:index])) for index in range(len(scores.tokens))]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)


def test_sampling_defaults_come_from_the_generation_config(server):
    edit_json(copy_model(server.models / "narrow") / "generation_config.json", do_sample=True, top_k=1)
    reference = expected("llama-fp16")

    def texts(**extra):
        reply = complete(server, reference["prompt"], model="narrow", temperature=2, max_tokens=6, n=4, **extra)
        return {choice.text for choice in reply.choices}

    (only,) = texts()
    assert reference["greedy_text"].startswith(only)
    assert len(texts(seed=1, extra_body={"top_k": 0})) > 1


def test_a_prompt_past_the_context_gets_both_counts(server):
    with pytest.raises(openai.BadRequestError, match=r"has 3000 tokens.*holds 2048") as refusal:
        complete(server, [5] * 3000, model="llama-fp16")
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match=r"has \d{4} tokens.*holds 2048"):
        chat(server, HELLO * 400, stream=True)


def test_a_soft_prompt_that_cannot_work_is_refused_before_the_reply(server):
    write_kobold(server.home / "softprompts" / "narrow.zip", [[0.5] * 64])
    for name, status, words in (("narrow", 400, "64 wide.*128 wide"), ("../narrow", 404, "Choose from kobold-bf16")):
        with pytest.raises(openai.APIStatusError, match=words) as refusal:
            chat(server, model="greeter", stream=True, extra_body={"soft_prompt": name})
        assert refusal.value.status_code == status


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("completions", b"{", "not valid JSON"),
        ("completions", b"[]", "JSON object"),
        ("completions", b"[" * 70 + b"]" * 70, "nested more than 64"),
        ("completions", b'{"prompt": "\\ud800"}', "surrogate"),
        ("completions", b"{}", "`prompt`"),
        ("completions", b'{"prompt": []}', "empty"),
        ("completions", b'{"prompt": [99999]}', "no token 99999"),
        ("completions", b'{"prompt": "a", "logit_bias": {"-1": 1}}', "no token -1"),
        ("completions", b'{"prompt": "a", "max_tokens": -2}', "max_tokens must be"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', "temperature must be"),
        ("chat/completions", b'{"messages": []}', "`messages`"),
        (
            "chat/completions",
            b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
            "Picture 1 has no data",
        ),
        ("chat/completions", b'{"messages": [{"role": "user", "content": "a"}], "tools": [{}]}', "`tools.0.function`"),
        ("internal/model/load", b'{"model_name": "greeter", "args": {"loader": "fp8"}}', "Choose from auto"),
        ("internal/model/load", b'{"model_name": "greeter", "args": {"thread": 1}}', "no option thread"),
        ("internal/model/load", b'{"model_name": "greeter", "args": {"threads": 1.5}}', "whole number"),
        ("internal/model/load", b'{"model_name": "greeter", "args": {"trust_remote_code": true}}', "command line"),
        ("internal/model/load", b'{"model_name": "greeter", "args": {"tokenizer": "/"}}', "no folder named"),
        ("internal/model/load", b'{"model_name": "llama.gguf", "args": {"loader": "fp16"}}', "does not open GGUF"),
    ],
)
def test_a_bad_request_names_its_fault_and_changes_nothing(server, route, body, words):
    pid = server.load("greeter")["worker_pid"]
    assert words in error_of(server.http.post(f"/v1/{route}", content=body))
    assert (server.info()["worker_pid"], say(server)) == (pid, GREETING)


def test_a_name_is_never_a_path(server, zoo):
    for name in (str(zoo / "greeter"), f"../../{zoo.name}/greeter"):
        assert "no model named" in error_of(server.try_load(name), 404)


def test_fields_of_other_servers_are_reported(server):
    response = server.http.post("/v1/completions", json={"model": "greeter", "prompt": "a", "tfs\r\nX": 1})
    assert response.headers["X-Loadstone-Ignored"] == "tfs%0D%0AX"


def test_limits_are_quick_refusals_that_name_the_setting(start_server):
    server = start_server("--limit", "request_bytes=1KiB", "--limit", "waiting_requests=2")
    assert "request_bytes" in error_of(server.http.post("/v1/completions", json={"prompt": "a" * 2000}), 413)
    assert "request_bytes" in error_of(server.http.post("/v1/completions", content=iter([b" " * 900] * 2)), 413)
    assert "waiting_requests" in error_of(server.http.post("/v1/completions", json={"prompt": "a", "n": 3}), 413)
    assert len(chat(server, model="greeter", n=2).choices) == 2
