"""Batching, the prefix cache and speculation leave a reply as it is. On real tiny models, over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest

from loadstone.engine.runtime import Span
from loadstone.runtimes.opening import open_runtime
from loadstone.tasks import Task
from tests.support import models
from tests.support.client import complete, error_of, pieces
from tests.support.data import TOKENS, mean_difference
from tests.support.planning import plan
from tests.support.runtimes import scores as scores_of
from tests.support.soft_prompts import embeddings, write_kobold

ROUTES = [
    pytest.param(("fp32", "cpu"), id="torch"),
    pytest.param(("llama.cpp", "cpu"), id="ggml"),
    pytest.param(("flexgen", "cpu", "0 100 0 100 0 100", "fp32"), id="flexgen"),
    pytest.param(("fp32", "gpu"), id="torch-gpu", marks=pytest.mark.gpu),
    pytest.param(("llama.cpp", "gpu"), id="ggml-gpu", marks=pytest.mark.gpu),
]
NO_END = {"logit_bias": {0: -100, 2: -100}}
# It leaves so few tokens that a random model repeats itself, though not always in the same way.
NARROW = {"logit_bias": {40: 30, 41: 28}}


def passage(number, length):
    return [3 + (number * 131 + at * (7 + number)) % 500 for at in range(length)]


@pytest.fixture(scope="module")
def folder(server):
    made = models.random_model(server.models / "exact", "llama")
    write_kobold(server.home / "softprompts" / "opening.zip", embeddings(made)[TOKENS[:9]])
    return made


@pytest.fixture(scope="module", params=ROUTES)
def route(request):
    return dict(zip(("loader", "device", "percent", "dtype"), request.param, strict=False))


@pytest.fixture
def exact(server, folder, route):
    server.load("exact", **route, draft_model=None)
    return server


@cache
def greedy(folder, tokens, count):
    """What transformers writes with no cache: the tokens' log-probabilities, up to the first near tie."""
    import torch
    from transformers import AutoModelForCausalLM

    model, tokens, scores = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), [*tokens], []
    for _ in range(count):
        with torch.no_grad():
            logprobs = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
        logprobs[[0, 2]] = -100
        best = logprobs.topk(2)
        if best.values[0] - best.values[1] < 0.01:
            break
        tokens.append(int(best.indices[0]))
        scores.append(float(best.values[0]))
    return scores


def written(server, prompt, count, **options):
    reply = complete(server, prompt, max_tokens=count, logprobs=0, **NO_END | options)
    return reply.choices[0].logprobs.token_logprobs, reply.usage


def assert_greedy(found, wanted):
    assert found[: len(wanted)] == pytest.approx(wanted, abs=0.01)


def test_a_batch_with_soft_prompts_in_it_writes_what_transformers_does(exact, folder):
    cases = [(passage(number, 5 + 9 * number), "opening" if number % 3 == 0 else None) for number in range(9)]
    wanted = [greedy(folder, (*TOKENS[: 9 if soft else 0], *prompt), 20) for prompt, soft in cases]
    with ThreadPoolExecutor(len(cases)) as pool:
        found = list(pool.map(lambda case: written(exact, case[0], 20, soft_prompt=case[1])[0], cases))
    assert sum(map(len, wanted)) > 100
    for own, scores in zip(found, wanted, strict=True):
        assert_greedy(own, scores)


def test_chats_that_outgrow_the_context_together_all_come_back_from_the_cache(exact, folder):
    chats = [passage(20 + number, 300) for number in range(4)]
    for chat in chats:
        written(exact, chat, 1, soft_prompt="opening")
    for chat in chats:
        scores, usage = written(exact, [*chat, 7, 8], 6, soft_prompt="opening")
        assert usage.prompt_tokens_details.cached_tokens == 309
        assert_greedy(scores, greedy(folder, (*TOKENS[:9], *chat, 7, 8), 6))


def test_an_earlier_branch_comes_back_from_the_cache(exact, folder):
    first, second = ([*passage(30, 200), *passage(number, 60)] for number in (31, 32))
    assert written(exact, first, 1)[1].prompt_tokens_details.cached_tokens < 3
    assert written(exact, second, 1)[1].prompt_tokens_details.cached_tokens == 200
    scores, usage = written(exact, [*first, 7], 6)
    assert usage.prompt_tokens_details.cached_tokens == 260
    assert_greedy(scores, greedy(folder, (*first, 7), 6))


def test_a_text_comes_back_from_disk_after_an_unload_unless_its_file_is_damaged(server, folder, route):
    def cached_after_a_load(*ending, **options):
        server.unload()
        server.load("exact", **route, draft_model=None)
        scores, usage = written(server, [*text, *ending], 6, soft_prompt="opening", **options)
        assert_greedy(scores, greedy(folder, (*TOKENS[:9], *text, *ending), 6))
        return usage.prompt_tokens_details.cached_tokens

    text = passage(50, 300)
    assert [cached_after_a_load(7), cached_after_a_load(8), cached_after_a_load(9, extra_body={"store": False})] == [
        0,
        309,
        0,
    ]
    for path in (server.home / "data" / "cache" / "prefixes").rglob("*.zip"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    assert [cached_after_a_load(7), cached_after_a_load(8)] == [0, 309]


def test_what_is_on_disk_outlasts_a_restart_but_serves_no_other_weights_or_cache_type(start_server):
    def cached(**options):
        server.load("own", **{"cache_type": None} | options)
        return written(server, passage(51, 300), 1)[1].prompt_tokens_details.cached_tokens

    server = start_server("--no-spare-worker")
    models.random_model(server.models / "own", "llama")
    assert cached() == 0
    server.stop()
    server.start()
    assert [cached(), cached(cache_type="q8_0"), cached()] == [299, 0, 299]
    server.unload()
    models.random_model(server.models / "own", "llama", noise=0.07)
    assert cached() == 0


def test_replies_that_are_drafted_for_together_are_those_of_plain_decoding(server, folder, route):
    models.scripted(
        server.models / f"ring-{route['loader']}", [f" {word}" for word in "abcdefgh"], endless=True, slow=True
    )
    server.load(f"ring-{route['loader']}", **route)
    ring = " a b c d e f g h"
    reply = complete(server, [ring * 2, f"{ring} a b d c{ring} a", f"{ring} a b c"], max_tokens=40)
    assert [choice.text for choice in reply.choices] == [(ring * 6)[skipped:][:80] for skipped in (0, 2, 6)]
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 40


def test_a_system_prompt_that_arrives_several_times_at_once_is_read_once(exact):
    reply = complete(exact, [[*passage(40, 100), number] for number in range(10, 14)], max_tokens=1)
    assert reply.usage.prompt_tokens_details.cached_tokens >= 3 * 100


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3}, {"temperature": 1, "seed": 3, "top_p": 0.9}])
@pytest.mark.parametrize("soft_prompt", [None, "opening"])
def test_speculation_writes_what_plain_decoding_does(server, folder, route, sampling, soft_prompt):
    server.unload()  # a worker that has timed its steps on a busy machine may decide against drafts
    server.load("exact", **route, draft_model=None)
    # Whichever token comes first, the first draft repeats it and then has a 77, which cannot be written.
    prompt = [*passage(1, 20), 40, 40, 77, *passage(1, 20), 41, 41, 77, *passage(1, 20)]
    options = NARROW | sampling | {"max_tokens": 200, "logprobs": 0, "soft_prompt": soft_prompt}
    plain = complete(server, prompt, extra_body={"speculation": False}, **options)
    fast = complete(server, prompt, **options)
    found, wanted = (one.choices[0].logprobs for one in (fast, plain))
    same = next((at for at, token in enumerate(found.tokens) if token != wanted.tokens[at]), 200)
    if same < 200:  # a GPU's kernels round a batch differently from one token, which can tip a near tie
        assert (route["device"], sampling) == ("gpu", {})
        assert abs(found.token_logprobs[same] - wanted.token_logprobs[same]) == pytest.approx(
            2, abs=0.02
        )  # NARROW's gap
    assert mean_difference(found.token_logprobs[:same], wanted.token_logprobs[:same]) < 0.003
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0
    drafted = fast.usage.completion_tokens_details
    assert drafted.accepted_prediction_tokens > 0
    assert drafted.rejected_prediction_tokens > 0
    assert not sampling or len({*fast.choices[0].logprobs.tokens}) > 1


def test_a_stop_string_inside_an_accepted_guess_ends_the_reply_there(server, route):
    models.scripted(server.models / f"counter-{route['loader']}", [f" {word}" for word in "abcdefgh"], endless=True)
    server.load(f"counter-{route['loader']}", **route)
    reply = complete(server, " a b c d e f g h" * 4, max_tokens=99, stop=" e f")
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (" a b c d", 6)
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_a_draft_model_leaves_the_reply_as_it_is(server, folder, route):
    info = server.load("exact", **route, draft_model="llama-fp16")  # its guesses are nearly all wrong
    assert "llama-fp16 drafts for it" in " ".join(info["notes"])
    scores, usage = written(server, passage(2, 30), 60, soft_prompt="opening")
    assert_greedy(scores, greedy(folder, (*TOKENS[:9], *passage(2, 30)), 60))
    assert 0 < usage.completion_tokens_details.rejected_prediction_tokens < 40


def test_a_good_draft_model_is_followed(server, route):
    script, name = [f" w{number}" for number in range(100)], route["loader"] + route["device"]
    models.scripted(server.models / f"large-{name}", script, slow=True)
    models.scripted(server.models / f"small-{name}", script)
    server.load(f"large-{name}", **route, draft_model=f"small-{name}")
    reply = complete(server, "Go", max_tokens=100)
    assert reply.choices[0].text == "".join(script)
    details = reply.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens > 0, details.rejected_prediction_tokens) == (True, 0)


def test_a_draft_model_that_cannot_work_is_refused(server, folder):
    models.with_sentencepiece(server.models / "foreign")
    plain = {"loader": "auto", "device": None, "speculation": None}
    assert "another vocabulary" in error_of(server.try_load("exact", **plain, draft_model="foreign"))
    assert "nothing cannot be the draft model" in error_of(server.try_load("exact", **plain, draft_model="nothing"))
    assert "which is off" in error_of(server.try_load("exact", draft_model="greeter", speculation="off"))


def test_a_draft_model_counts_in_the_plan(server, folder):
    def weights(name, **args):
        body = {"model_name": name, "args": {"loader": "fp32", "device": "cpu", "draft_model": None, **args}}
        return sum(share["weights"] for share in server.http.post("/v1/internal/model/plan", json=body).json()["plan"])

    assert weights("exact", draft_model="llama-fp16") == weights("exact") + weights("llama-fp16")


def test_a_waiting_request_is_told_its_place(server):
    server.load("endless", loader="llama.cpp", context_length=8192)
    hog = complete(server, [9] * 3, stream=True, max_tokens=8000)
    next(pieces(hog))
    options = {"stream": True, "max_tokens": 1, "stream_options": {"include_progress": True}}
    bodies = [{"prompt": [token] * 8150, **options} for token in (10, 11)]
    with server.http.stream("POST", "/v1/completions", json=bodies[0]) as first:
        early = first.iter_lines()
        assert next(early) == ": queue_position 1"
        with server.http.stream("POST", "/v1/completions", json=bodies[1]) as second:
            lines = filter(None, second.iter_lines())
            assert next(lines) == ": queue_position 2"
            early.close()
            first.close()
            assert next(lines) == ": queue_position 1"
            hog.close()
            assert next(lines) == ": prompt_read 0.00"


def test_a_stream_holds_only_data_unless_it_asks_for_progress(server):
    body = {"model": "llama.gguf", "prompt": passage(5, 600), "stream": True, "max_tokens": 2}
    lines = server.http.post("/v1/completions", json=body).text.split("\n\n")[:-1]
    assert {line[:6] for line in lines} == {"data: "}


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"flash_attention": "off"}, 0.005), ({"flash_attention": "on"}, 0.005), ({"cache_type": "q8_0"}, 0.03),
     ({"cache_type": "q8_0", "flash_attention": "off"}, 0.03), ({"cache_type": "q4_0"}, 0.4)],
    ids=json.dumps,
)  # fmt: skip
def test_llama_cpps_attention_options(server, folder, options, tolerance):
    unset = {"loader": "llama.cpp", "flash_attention": None, "cache_type": None, "draft_model": None, "device": "cpu"}
    info = server.load("exact", **unset | options)
    tokens, wanted = passage(3, 200), models.transformers_logprobs(folder, passage(3, 200))
    found = complete(server, tokens, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs[1:]
    assert ("cache_type" in options) * 0.001 < mean_difference(found, wanted) < tolerance
    assert ("cache_type" in options) == ("cache is rounded" in " ".join(info["notes"]))


def test_a_long_step_that_is_given_up_leaves_no_trace(shared):
    folder = models.random_model(shared.settings.model_dirs[0] / "own", "llama")
    runtime, tokens, asked = opened_on_llama_cpp(shared, "own"), passage(6, 400), []
    runtime.run([Span(0, 0, tokens[:100], 0)])
    assert runtime.run_unless([Span(0, 100, passage(7, 300), 1)], lambda: asked.append(1) or len(asked) > 20) is None
    assert runtime.run_unless([Span(0, 100, tokens[100:390], 1)], lambda: False)[0].shape == (1, 512)
    assert (
        mean_difference(scores_of(runtime, tokens, start=390), models.transformers_logprobs(folder, tokens)[390:])
        < 0.005
    )


def test_flash_attention_is_timed_and_the_next_load_goes_by_that(shared):
    models.random_model(shared.settings.model_dirs[0] / "own", "llama", max_position_embeddings=4096)
    runtime, planned = opened_on_llama_cpp(shared, "own"), partial(plan, shared, "own", "llama.cpp")
    choice = planned(options={"device": "cpu"}).tuning.attention
    choice.measure_if_due(runtime, lambda: True)
    assert not shared.settings.measurement_dir.exists()
    seconds = runtime.time_attention(lambda: False)
    assert ([*seconds], all(0 < one < 1 for one in seconds.values())) == (["auto", "off"], True)
    runtime.time_attention = lambda _: {"auto": 2.0, "off": 1.0}
    choice.measure_if_due(runtime, lambda: False)
    plans = [
        planned(options={"device": "cpu", **own}) for own in ({}, {"flash_attention": "on"}, {"cache_type": "q8_0"})
    ]
    assert [one.runtime_config.flash_attention for one in plans] == ["off", "on", "auto"]


def opened_on_llama_cpp(shared, name):
    config = shared.models.prepare(name, "llama.cpp", {"device": "cpu"}, Task("Repacking")).runtime_config
    return open_runtime(config, lambda *_: None)[0]
