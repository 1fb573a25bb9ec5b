"""Recurrent and windowed models go back by state checkpoints, and then compute what they would have from the start."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from loadstone.engine.runtime import Span
from loadstone.engine.speculative.proposer import Proposer
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.runtimes.opening import open_runtime
from tests.support import models
from tests.support.client import complete
from tests.support.data import DATA, TOKENS, copy_model, edit_json, mean_difference
from tests.support.reuse import assert_reads_little_again
from tests.support.runtimes import opened
from tests.support.soft_prompts import write_kobold
from tests.support.traffic import assert_drafts_change_nothing, run_traffic

# As Qwen3.5's does, it opens the reasoning itself, and leaves that of earlier turns out.
REASONING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture(scope="module")
def reasoning_tokenizer(server):
    folder = copy_model(server.models / "reasoning")
    edit_json(folder / "tokenizer_config.json", chat_template=REASONING_TEMPLATE)
    return folder.name


@pytest.mark.parametrize("name", ["qwen35.gguf", "gemma4.gguf", "qwen3_5_text", "gemma4_text"])
def test_a_next_turn_a_regenerate_an_edit_and_a_new_chat_read_little(server, families, reasoning_tokenizer, name):
    if is_gguf := name.endswith(".gguf"):
        shutil.copy(DATA / "gguf" / name, server.models)
    else:
        copy_model(server.models / name, families[name])
    server.load(name, loader="auto" if is_gguf else "fp32", device="cpu", tokenizer=reasoning_tokenizer)
    rows = np.random.default_rng(0).normal(size=(40, 32 if is_gguf else 128))
    write_kobold(server.home / "softprompts" / f"{name}.zip", rows)
    assert_reads_little_again(server)
    assert_reads_little_again(server, name)

    # From disk, an edit near the end needs a checkpoint too.
    def edited(ending):
        reply = complete(server, [*TOKENS[:100] * 3, ending], max_tokens=4, logprobs=0, logit_bias={0: -100, 2: -100})
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].logprobs.token_logprobs

    _, cold = edited(7)
    server.unload()
    server.load(name)
    cached, restored = edited(7)
    assert (cached >= 295, mean_difference(restored, cold) < 0.002) == (True, True)


def read_whole(runtime, tokens):
    """The log-probability of each token after the first, in a sequence that is never cut."""
    runtime.truncate(0, 0)
    parts = [(at, tokens[at : at + 128]) for at in range(0, len(tokens), 128)]
    logits = np.concatenate([runtime.run([Span(0, at, part, len(part))])[0] for at, part in parts])[:-1]
    return (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(len(logits)), tokens[1:]]


def assert_traffic_is_right(runtime, logprobs_of=None, rounds=6, **options):
    sizes, take = [], runtime.checkpoint
    runtime.checkpoint = lambda sequence: sizes.append((state := take(sequence)).nbytes) or state
    results = run_traffic(runtime, rounds, **options)
    for sequence in range(runtime.facts.sequences):
        runtime.truncate(sequence, 0)
    for prompt, reply, found, _ in results:
        wanted = logprobs_of(prompt + reply) if logprobs_of else read_whole(runtime, prompt + reply)
        assert mean_difference(found, wanted[-len(reply) :]) < 0.002
    assert sum(cached for *_, cached in results) > 0.4 * sum(len(prompt) for prompt, *_ in results)
    assert 0.9 * runtime.facts.checkpoint_bytes <= max(sizes) <= runtime.facts.checkpoint_bytes


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "gpt_oss", "lfm2", "granitemoehybrid"])
def test_pytorch_computes_what_transformers_does_whatever_was_cached(shared, families, family):
    copy_model(shared.settings.model_dirs[0] / family, families[family])
    model = AutoModelForCausalLM.from_pretrained(families[family], dtype="float32", attn_implementation="eager")
    runtime = opened(shared, family, context_length=256)
    assert_traffic_is_right(runtime, lambda tokens: models.transformers_logprobs(model, tokens))


def test_a_cache_that_flexgen_keeps_on_disk(shared):
    """Its window is longer than some of the checkpoints."""
    models.random_model(shared.settings.model_dirs[0] / "gemma2", "gemma2", head_dim=32, sliding_window=64)
    assert_traffic_is_right(opened(shared, "gemma2", "flexgen", percent="0 100 0 0 0 100"), rounds=8)


def on_llama_cpp(name, context, swa_full=False):
    """The context may be longer than a loader would allow."""
    config = LlamaCppConfig(DATA / "gguf" / name, None, context, 1, gpu_layers=0, device="CPU", copy_weights=False)
    return open_runtime(replace(config, swa_full=swa_full, sequences=4), lambda *_: None)[0]


@pytest.mark.parametrize(("name", "swa_full"), [("qwen35.gguf", False), ("gemma4.gguf", False), ("gemma4.gguf", True)])
@pytest.mark.parametrize("context", [256, 4096])
def test_llama_cpp_computes_the_same_whatever_was_cached(name, swa_full, context):
    runtime = on_llama_cpp(name, context, swa_full)
    assert_traffic_is_right(runtime, rounds=20, longest_turn=60 if context == 256 else 200, proposer=Proposer(runtime))


@pytest.mark.parametrize("name", ["qwen35.gguf", "qwen3_5_text", "gemma4_text", "lfm2"])
def test_a_draft_that_breaks_off_is_taken_back_by_a_checkpoint(shared, families, name):
    if name.endswith(".gguf"):
        runtime = on_llama_cpp(name, 256)
    else:
        copy_model(shared.settings.model_dirs[0] / name, families[name])
        runtime = opened(shared, name, context_length=256)
    assert runtime.facts.takes_back == 0
    assert_drafts_change_nothing(runtime)


def test_a_copy_goes_on_when_its_source_has_filled_the_window_cache():
    runtime, tokens = on_llama_cpp("gemma4.gguf", 4096), TOKENS[:128]
    for position in range(0, 640, 128):
        runtime.run([Span(0, position, tokens, 0)])
    assert not runtime.can_truncate(0, 100)
    runtime.copy(0, 1)
    runtime.copy(0, 2)
    first, *others = (runtime.run([Span(sequence, 640, tokens, 1)])[0] for sequence in range(3))
    np.testing.assert_allclose(others, [first, first], atol=0.01)
