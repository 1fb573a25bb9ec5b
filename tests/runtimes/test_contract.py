"""What every runtime must do, on real tiny models, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.client import (
    HELLO,
    assert_matches,
    chat,
    complete,
    is_idle,
    is_running,
    pieces,
    prompt_logprobs,
    say,
    wait_until,
)
from tests.support.data import DATA, TINY_LLAMA, TOKENS, expected, mean_difference, read_json
from tests.support.models import GREETING, transformers_logprobs
from tests.support.soft_prompts import assert_rows_equal_their_tokens, embeddings, write_kobold
from tests.support.tools import assert_keeps_to_a_schema
from tests.support.warm_start import WarmServer

REFERENCE = expected("llama-fp16")
PROMPT, IDS = REFERENCE["prompt"], REFERENCE["prompt_ids"]
TOLERANCES = {"fp32": 0.01, "flexgen": 0.01, "llama.cpp": 0.015}
ROUTES = [
    pytest.param(("fp32", "cpu"), id="torch"),
    pytest.param(("llama.cpp", "cpu"), id="ggml"),
    pytest.param(("flexgen", "cpu", "0 30 0 0 0 0", "fp32"), id="flexgen"),
    pytest.param(("fp32", "gpu"), id="torch-gpu", marks=pytest.mark.gpu),
    pytest.param(("llama.cpp", "gpu"), id="ggml-gpu", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=ROUTES)
def route(request):
    return dict(zip(("loader", "device", "percent", "dtype"), request.param, strict=False))


@pytest.fixture
def tiny(server, route):
    info = server.load("llama-fp16", **route)
    assert info["device"].startswith("CPU") == (route["device"] == "cpu")
    return server


@pytest.fixture
def endless(server, route):
    server.load("endless", **route)
    return server


@pytest.fixture(scope="module")
def alone(tmp_path_factory, zoo):
    """A server with room for one model."""
    with WarmServer(
        tmp_path_factory.mktemp("alone"), f"--model-dir={zoo}", "--no-ui", "--limit=loaded_models=1"
    ) as running:
        yield running


def next_scores(server, prompt, **options):
    """The five best next tokens' scores, and how much of the prompt came from the cache."""
    reply = complete(server, prompt, max_tokens=1, logprobs=5, **options)
    scores = sorted(reply.choices[0].logprobs.top_logprobs[0].values(), reverse=True)
    return scores, reply.usage.prompt_tokens_details.cached_tokens


def best_five(reference):
    return sorted(reference["next_token_logprobs"], reverse=True)[:5]


def test_it_computes_what_transformers_did(tiny, route):
    assert_matches(tiny, REFERENCE, TOLERANCES[route["loader"]])


@pytest.mark.parametrize(("name", "rounding"), [("kobold-fp32", 0), ("kobold-bf16", 0.01), ("peft", 0)])
def test_a_soft_prompt_computes_what_peft_did(tiny, route, name, rounding):
    reference = read_json(DATA / "softprompts" / "expected.json")
    assert_matches(tiny, reference, TOLERANCES[route["loader"]] + rounding, soft_prompt=name)


def test_the_cache_never_mixes_prompts_with_and_without_a_soft_prompt(tiny):
    softened = read_json(DATA / "softprompts" / "expected.json")
    for _ in range(2):
        with_prompt, cached = next_scores(tiny, IDS, soft_prompt="kobold-fp32")
        assert mean_difference(with_prompt, best_five(softened)) < 0.015
        assert mean_difference(next_scores(tiny, IDS)[0], best_five(REFERENCE)) < 0.015
    assert cached > len(IDS)


def test_a_soft_prompt_of_embeddings_equals_their_tokens(tiny, route):
    # A GPU sums in half precision, and differently for each size of batch.
    assert_rows_equal_their_tokens(tiny, TINY_LLAMA, 0.003 if route["device"] == "cpu" else 0.01)


def test_two_users_with_different_soft_prompts_at_once(tiny):
    write_kobold(tiny.home / "softprompts" / "opening.zip", embeddings(TINY_LLAMA)[TOKENS[:9]])
    softened, worker = read_json(DATA / "softprompts" / "expected.json"), tiny.info()["worker_pid"]
    wanted = {
        "peft": softened["prompt_logprobs"],
        "opening": transformers_logprobs(TINY_LLAMA, TOKENS[:9] + IDS)[9:],
        None: REFERENCE["prompt_logprobs"],
    }
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda name: prompt_logprobs(tiny, IDS, soft_prompt=name), [*wanted] * 4))
    assert max(map(mean_difference, found, [*wanted.values()] * 4)) < 0.015
    assert tiny.info()["worker_pid"] == worker


def test_streamed_equals_whole(tiny):
    options = {"temperature": 1.5, "seed": 7, "max_tokens": 120}
    complete(tiny, PROMPT, **options)  # so that both find the same cache, and round alike
    whole = complete(tiny, PROMPT, **options).choices[0].text
    chunks = list(pieces(complete(tiny, PROMPT, stream=True, **options)))
    assert len(chunks) > 5
    assert "".join(chunks) == whole
    assert complete(tiny, PROMPT, **options | {"seed": 8}).choices[0].text != whole


@pytest.mark.parametrize("earlier", [IDS[:12], IDS, IDS + IDS, IDS[:12] + IDS[::-1] * 3])
def test_cached_equals_cold(tiny, earlier):
    complete(tiny, [[first] * 5 for first in range(100, 170)], max_tokens=1)  # pushes all else out of the cache
    complete(tiny, earlier, max_tokens=1)
    scores, cached = next_scores(tiny, IDS)
    assert cached == (len(IDS) - 1 if earlier[: len(IDS)] == IDS else 12)
    assert mean_difference(scores, best_five(REFERENCE)) < 0.015


def test_batched_equals_alone(tiny):
    prompts = [(IDS[start:] * 20)[: 20 + 45 * start] for start in range(7)]
    alone = [prompt_logprobs(tiny, prompt) for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(lambda prompt: prompt_logprobs(tiny, prompt), prompts))
    assert max(map(mean_difference, alone, together)) < 0.005


def test_a_second_turn_reuses_the_first(tiny):
    first = chat(tiny, max_tokens=8)
    messages = [*HELLO, {"role": "assistant", "content": first.choices[0].message.content}, *HELLO]
    assert chat(tiny, messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_one_request_may_fill_the_context(tiny):
    reply = complete(tiny, (IDS * 100)[:2040], max_tokens=500, logit_bias={0: -100, 2: -100})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")


def test_requests_that_outgrow_the_context_together_all_finish(tiny):
    reply = complete(tiny, [[first] * 600 for first in (50, 60, 70)], max_tokens=200, logit_bias={0: -100, 2: -100})
    assert reply.usage.completion_tokens == 600


@pytest.mark.parametrize("phase", ["prefill", "reply"])
def test_a_disconnect_cancels_that_request_alone(endless, phase):
    other = pieces(chat(endless, stream=True, max_tokens=60))
    first = next(other)
    leaving = complete(endless, [9] * (8000 if phase == "prefill" else 3), stream=True, max_tokens=8000)
    if phase == "reply":
        next(pieces(leaving))
    leaving.close()
    assert first + "".join(other) == " tick tock" * 30
    wait_until(lambda: is_idle(endless.info()["worker_pid"]), 4)
    again = complete(endless, [9] * 300, max_tokens=2)
    assert again.choices[0].text == " tick tock"


def test_a_client_that_gives_up_on_a_whole_reply_cancels_it(endless):
    with pytest.raises(openai.APITimeoutError):
        chat(endless, timeout=0.5)
    wait_until(lambda: is_idle(endless.info()["worker_pid"]), 4)


def test_a_killed_worker_costs_one_reply(endless):
    stream, pid = pieces(chat(endless, stream=True)), endless.info()["worker_pid"]
    assert next(stream) == " tick"
    psutil.Process(pid).kill()
    with pytest.raises(openai.APIError, match=r"model process (was killed|failed).*next message starts it again"):
        list(stream)
    assert say(endless, max_tokens=2) == " tick tock"
    assert endless.info()["worker_pid"] not in (pid, None)


def test_a_switch_mid_stream_ends_the_reply_with_its_reason(route, alone):
    endless = alone
    endless.load("endless", **route)
    stream, pid = pieces(chat(endless, stream=True)), endless.info()["worker_pid"]
    next(stream)
    with ThreadPoolExecutor() as pool:
        switch = pool.submit(endless.load, "greeter")
        with pytest.raises(openai.APIError, match="cut short to load greeter"):
            list(stream)
        assert switch.result()["model_name"] == "greeter"
    assert not is_running(pid)
    assert say(endless) == GREETING


def test_a_schema_holds(tiny):
    assert_keeps_to_a_schema(tiny)
