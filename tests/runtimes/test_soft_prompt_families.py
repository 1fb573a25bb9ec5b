"""Soft prompts on the families that treat embedding rows in a way of their own, against transformers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from openai import BadRequestError

from loadstone.training.samples import Sample
from loadstone.training.trainer.network import Network
from tests.support import embedding_families as families
from tests.support.client import prompt_logprobs
from tests.support.data import mean_difference, read_json
from tests.support.embedding_families import GGUFS, PROMPT, some_rows
from tests.support.models import transformers_logprobs
from tests.support.soft_prompts import write_kobold

EXPECTED = read_json(GGUFS / "expected.json")


@pytest.fixture(scope="module", autouse=True)
def rows(server):
    write_kobold(server.home / "softprompts" / "rows.zip", some_rows())


def load_gguf(server, name):
    shutil.copy(GGUFS / f"{name}.gguf", server.models)
    # llama.cpp takes no long step in a Qwen3-VL so shallow that its last layer takes a picture's features.
    server.load(f"{name}.gguf", cpu_memory="1" if name == "qwen3vl" else None)
    assert mean_difference(prompt_logprobs(server, PROMPT), EXPECTED[name]["alone"]) < 0.005


@pytest.mark.parametrize("name", ["qwen35", "qwen3vl", "gemma4", "minicpm3"])
def test_llama_cpp_computes_what_transformers_does(server, name):
    load_gguf(server, name)
    assert mean_difference(prompt_logprobs(server, PROMPT, soft_prompt="rows"), EXPECTED[name]["after_rows"]) < 0.005


def test_where_llama_cpp_would_abort_it_is_refused_and_the_model_goes_on(server):
    load_gguf(server, "glm4")
    with pytest.raises(BadRequestError, match=r"cannot give glm4\.gguf a soft prompt"):
        prompt_logprobs(server, PROMPT, soft_prompt="rows")
    assert mean_difference(prompt_logprobs(server, PROMPT), EXPECTED["glm4"]["alone"]) < 0.005


@pytest.mark.parametrize(("family", "loader"), [("gemma4_text", "flexgen"), ("falcon_h1", "fp32")])
def test_pytorch_computes_what_transformers_does(server, family, loader):
    folder = families.build(server.models / family, family)
    server.load(family, loader=loader, device="cpu")
    model = families.load(folder)
    wanted = {"rows": families.logprobs_after(model, some_rows()), None: transformers_logprobs(model, PROMPT)}
    with ThreadPoolExecutor() as pool:  # when layers are streamed, passes with rows and without take turns
        found = pool.map(lambda name: prompt_logprobs(server, PROMPT, soft_prompt=name), wanted)
    assert max(map(mean_difference, found, wanted.values())) < 0.005


@pytest.mark.parametrize(
    ("family", "recomputes"), [("gemma4_text", True), ("gemma3n_text", False), ("falcon_h1", False)]
)
def test_training_has_transformers_logits_and_gradient(tmp_path, family, recomputes):
    folder = families.build(tmp_path, family)
    own, theirs = (torch.tensor(some_rows(4), requires_grad=True) for _ in range(2))
    network, model = Network(families.load(folder), 512), families.load(folder)
    if recomputes:
        network.recompute_layers()
    samples = [Sample(tuple(tokens), tuple(range(1, len(tokens)))) for tokens in (PROMPT[:9], PROMPT[9:])]
    found = torch.cat([logits for _, logits in network.passes(own, samples)])
    wanted = torch.cat([families.logits_after(model, theirs, sample.tokens[:-1]) for sample in samples])
    for logits in (found, wanted):
        logits.logsumexp(-1).mean().backward()
    np.testing.assert_allclose(found.detach(), wanted.detach(), atol=1e-3)
    np.testing.assert_allclose(own.grad, theirs.grad, atol=1e-3 * float(theirs.grad.abs().max()))
