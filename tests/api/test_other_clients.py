"""Carrying a reply on, filling in, and the routes that only Ollama's and llama-server's clients call."""

import json
from datetime import UTC, datetime, timedelta

import anthropic
import ollama
import pytest
from transformers import AutoTokenizer

from loadstone.generation.infill import Infill
from loadstone.generation.request import GenerationRequest
from tests.support import models
from tests.support.client import HELLO, chat, complete, error_of, say, wait_until
from tests.support.data import edit_json, read_json
from tests.support.models import GREETING
from tests.support.tools import write_callers

pytestmark = pytest.mark.no_torch
QWEN = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"


@pytest.fixture
def llama(server):
    return ollama.Client(server.url, trust_env=False)


def write_coder(folder, *, as_controls):
    """After the last of Qwen's marks for filling in, it writes " b" and goes on to another file."""
    models.scripted(folder, ["Wrong", *QWEN[:3], " b", QWEN[3], "next.py"])
    tokens = read_json(folder / "tokenizer.json")["added_tokens"]
    tokens = [one | {"special": as_controls} if one["content"] in QWEN else one for one in tokens]
    edit_json(folder / "tokenizer.json", added_tokens=tokens)
    return folder


def test_a_last_reply_is_carried_on(server, llama):
    write_callers(server.models)
    begun, extra = [*HELLO, {"role": "assistant", "content": "Good morning"}], {"continue_final_message": True}
    assert llama.chat("greeter", begun).message.content == say(server, begun, extra_body=extra) == " to you!!"
    assert say(server, begun) == GREETING
    thinking = llama.chat("thinker", [*HELLO, {"role": "assistant", "thinking": "Hmm"}]).message
    assert (thinking.thinking, thinking.content) == (" so.", "Yes indeed.")
    rest = llama.chat("thinker", [*HELLO, {"role": "assistant", "thinking": "No.", "content": "Yes"}]).message
    assert (rest.thinking, rest.content) == (None, " indeed.")
    refused = server.http.post("/v1/chat/completions", json={"messages": HELLO, **extra})
    assert "needs the assistant's message at the end" in error_of(refused)


def test_claude_codes_system_prompt_comes_from_the_cache(server):
    claude = anthropic.Anthropic(base_url=server.url, api_key="none")

    def usage(stamp):
        header = f"x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch={stamp};"
        system = [{"type": "text", "text": text} for text in (header, "You write code, and test it well. " * 9)]
        return claude.messages.create(model="llama.gguf", system=system, messages=HELLO, max_tokens=1).usage

    first, second = usage("a5145"), usage("0be72")
    assert (first.input_tokens > 50, second.input_tokens) == (True, 1)


def test_the_first_chunk_the_fingerprint_and_a_ban_on_ending(server):
    first, second, *_ = chat(server, model="greeter", stream=True)
    assert [one.choices[0].delta.to_dict() for one in (first, second)] == [{"role": "assistant"}, {"content": "Good"}]
    for field in ("ban_eos_token", "ignore_eos"):
        reply = chat(server, max_tokens=20, extra_body={field: True})
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 20)
    assert reply.system_fingerprint == first.system_fingerprint
    assert chat(server, model="llama.gguf", max_tokens=1).system_fingerprint not in (None, first.system_fingerprint)
    refused = server.http.post("/v1/completions", json={"prompt": "a", "ignore_eos": True, "json_schema": {}})
    assert "must be able to end" in error_of(refused)


def test_filling_in(server, llama):
    write_coder(server.models / "coder", as_controls=False)
    assert complete(server, "a +", model="coder", suffix="\n").choices[0].text == " b"
    assert llama.generate("coder", "a +", suffix="\n").response == " b"
    body = {"input_prefix": "a", "prompt": " +", "input_suffix": ""}
    assert server.http.post("/infill", json=body).json()["content"] == " b"
    # As llama.vim asks. It looks for these very characters before it reads the JSON.
    answer = server.http.post(
        "/infill", json=body | {"n_cmpl": 2, "response_fields": ["content", "timings/predicted_n"]}
    )
    assert [one.keys() for one in answer.json()] == [{"content", "timings/predicted_n"}] * 2
    assert answer.text.count('"content":" b"') == 2
    assert "no marks for filling in" in error_of(server.http.post("/infill", json={"model": "greeter", **body}))


def test_the_prompt_for_filling_in_is_the_one_that_qwen_publishes(shared, tmp_path):
    theirs = AutoTokenizer.from_pretrained(write_coder(tmp_path / "models" / "coder", as_controls=True))
    model = shared.models.load("coder")

    def request(text, *infill):
        return shared.prompter.prompt(model, GenerationRequest(text=text, infill=Infill(*infill))).request

    wanted = "<|file_sep|>a.py\nx = 1\n<|file_sep|>file\n<|fim_prefix|>def f():\n  <|fim_suffix|>\n\nf()<|fim_middle|>"
    assert list(request("def f():\n  ", "\n\nf()", (("a.py", "x = 1\n"),)).tokens) == theirs.encode(wanted)
    quoting, (middle, next_file) = request(f"'{QWEN[2]}'", ""), theirs.convert_tokens_to_ids(QWEN[2:])
    assert (quoting.tokens.count(middle), next_file in quoting.end_tokens) == (1, True)


def test_llama_servers_routes(server, zoo):
    def post(path, **body):
        return server.http.post(path, json=body).raise_for_status().json()

    # As SillyTavern sends it, with each server's name for a field.
    body = {"model": "greeter", "prompt": "Good", "n_predict": 9, "max_new_tokens": 9, "logit_bias": [[5, False]]}
    body |= {"stop": [" you"], "stopping_strings": [" you"], "repeat_penalty": 1, "cache_prompt": True, "n_probs": 2}
    body |= {"max_tokens": 9, "repetition_penalty": 1, "mirostat": 0, "mirostat_mode": 0, "custom_token_bans": "5"}
    whole = post("/completion", **body)
    assert (whole["content"], whole["stop_type"], whole["stopping_word"]) == (" morning to", "word", " you")
    assert len(whole["completion_probabilities"][0]["top_logprobs"]) == 2
    streamed = server.http.post("/completion", json=body | {"stream": True})
    *parts, last = (json.loads(line[6:]) for line in streamed.text.split("\n\n")[:-1])
    assert ("".join(part["content"] for part in parts), last["stop"]) == (" morning to", True)
    assert (last["timings"]["predicted_n"], "x-loadstone-ignored" in streamed.headers) == (3, False)
    assert post("/completion", **body, grammar='root ::= "ok"', grammar_string='root ::= "ok"')["content"] == "ok"
    assert "would constrain" in error_of(server.http.post("/completion", json=body | {"custom_token_bans": "5,6"}))

    theirs = AutoTokenizer.from_pretrained(models.with_sentencepiece(server.models / "pieces"))
    tokens = post("/tokenize", model="pieces", content="A class")["tokens"]
    assert tokens == theirs.encode("A class", add_special_tokens=False)
    assert post("/tokenize", content="A class", add_special=True)["tokens"] == theirs.encode("A class") != tokens
    assert post("/detokenize", tokens=tokens) == {"content": "A class"}

    theirs = AutoTokenizer.from_pretrained(zoo / "greeter")
    prompt = theirs.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    assert post("/apply-template", model="greeter", messages=HELLO) == {"prompt": prompt}
    assert post("/chat/completions/input_tokens", messages=HELLO) == {"input_tokens": len(theirs.encode(prompt))}
    properties = server.http.get("/props").json()
    assert properties["default_generation_settings"]["n_ctx"] == 8192
    assert (properties["chat_template"], server.http.head("/").status_code) == (theirs.chat_template, 200)


def test_llama_servers_prompts_biases_and_token_ids(server, zoo):
    theirs = AutoTokenizer.from_pretrained(zoo / "greeter")

    def post(prompt, **body):
        return server.http.post("/completion", json={"model": "greeter", "prompt": prompt, **body}).json()

    start, (to,) = theirs.encode("Well. Good"), theirs.encode(" to")
    replies = post(["Good", [*start, " morning"], {"prompt_string": " to"}], return_tokens=True, n_probs=1)
    assert [one["content"] for one in replies] == [" morning to you!!", " to you!!", " you!!"]
    assert [one["tokens"] for one in replies] == [theirs.encode(one["content"]) for one in replies]
    first = replies[1]["completion_probabilities"][0]
    assert (replies[1]["tokens_evaluated"], first["id"], first["top_logprobs"][0]["id"]) == (len(start) + 1, to, to)
    for bias in ([[" to", False]], {" to": -100}, {str(to): False}):
        assert not post(" morning", logit_bias=bias, n_predict=1)["content"].startswith(" to")
    drawn = post("Once", model="llama.gguf", n_predict=8, temperature=5)
    again = post("Once", model="llama.gguf", n_predict=8, temperature=5, seed=drawn["generation_settings"]["seed"])
    assert (again["content"], again["stop_type"], again["truncated"]) == (drawn["content"], "limit", False)
    full = post([5] * 2045, model="llama.gguf", n_predict=-1, ignore_eos=True)
    assert (full["tokens_predicted"], full["truncated"]) == (2048 - 2045, True)


def test_keep_alive(server, llama):
    def stays():
        return {model.model: model.expires_at - datetime.now(UTC) for model in llama.ps().models}

    llama.generate("greeter", keep_alive="2h")
    assert timedelta(hours=1) < stays()["greeter"] <= timedelta(hours=2)
    llama.chat("greeter", HELLO, keep_alive=-1)
    assert stays()["greeter"].days > 1000
    assert llama.chat("greeter", HELLO, keep_alive=0).message.content == GREETING
    wait_until(lambda: "greeter" not in stays())


def test_pull_copy_and_delete(hub, start_server, zoo):
    hub.repositories["org/tiny-GGUF"] = {
        f"tiny-{tag}.gguf": (zoo / "llama.gguf").read_bytes() for tag in ("F16", "Q8_0")
    }
    server = start_server("--alias=gpt-*=@current", zoo=None)
    llama, name = ollama.Client(server.url, trust_env=False), "hf.co/org/tiny-GGUF:f16"

    def names():
        return {model.model for model in llama.list().models}

    *_, done, last = llama.pull(name, stream=True)
    assert (done.completed, done.total, last.status) == (*[(zoo / "llama.gguf").stat().st_size] * 2, "success")
    assert names() == {name, "org/tiny-GGUF/tiny-F16.gguf"}
    assert say(server, model=name, max_tokens=2)
    assert server.http.post("/api/show", json={"model": "", "name": name}).is_success  # as the command sends it
    asked = len(hub.asked)
    assert (llama.pull(name).status, len(hub.asked)) == ("success", asked)
    for wrong, words in ("llama3.2:1b", "does not pull from Ollama's registry"), ("org/none", "was not found"):
        for streams in (False, True):
            with pytest.raises(ollama.ResponseError, match=words):
                list(llama.pull(wrong, stream=streams))

    with pytest.raises(ollama.ResponseError, match="no model named"):
        llama.delete("gpt-4")
    llama.copy(name, "mine:v1")
    llama.delete(name)
    assert (names(), [*server.models.rglob("*.gguf")]) == ({"mine:v1"}, [])
    assert say(server, model="mine:v1", max_tokens=2)
    llama.delete("mine:v1")
    assert (names(), llama.ps().models) == (set(), [])
