"""Control vectors, against a plain forward hook on transformers' model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from peft import PeftModel

from loadstone.engine.control_vector import ControlVector
from loadstone.engine.soft_input import Steered
from loadstone.errors import LoadstoneError
from loadstone.lab.scoring import score_window
from loadstone.tasks import Task
from loadstone.training.control_vectors import ControlVectorMaker
from tests.runtimes.test_prefixes import load, on_ggml
from tests.support import models
from tests.support.adapters import IDS, hooked, with_prefix
from tests.support.client import chat, complete, prompt_logprobs
from tests.support.data import mean_difference
from tests.support.runtimes import opened
from tests.support.soft_prompts import write_control_vector, write_kobold


def random_directions(seed, layers=(1, 2, 3), width=128):
    return {layer: np.random.default_rng([seed, layer]).normal(0, 1, width) for layer in layers}


def save(server, name, directions):
    tensors = {f"direction.{layer}": values for layer, values in directions.items()}
    write_control_vector(server.home / "softprompts" / f"{name}.gguf", tensors)
    return directions


def wanted_under(model, directions, strength=1):
    with hooked(model, {layer: strength * values for layer, values in directions.items()}):
        return models.transformers_logprobs(model, IDS)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])  # the first runs in a pool
def test_each_runtime_steers_and_shows_its_layers(shared, family):
    settings = {"head_dim": 32} if family == "qwen3" else {"num_key_value_heads": ..., "intermediate_size": ...}
    model = load(models.random_model(shared.settings.model_dirs[0] / "m", family, num_hidden_layers=4, **settings))
    directions = random_directions(0)
    plain, wanted = wanted_under(model, {}), wanted_under(model, directions)
    assert mean_difference(plain, wanted) > 0.1
    with torch.no_grad():
        outputs = torch.cat(model(torch.tensor([IDS]), output_hidden_states=True).hidden_states[1:-1]).numpy()
    for runtime in (opened(shared, "m"), on_ggml(shared, "m")):
        vector = Steered(ControlVector(np.array([*directions.values()], np.float32)))
        for chosen, logprobs in ((vector, wanted), (None, plain)):  # as the lab scores a text
            assert mean_difference(-np.array(score_window(IDS, 0, chosen, None, runtime).losses), logprobs) < 0.005
        whole, start = runtime.layer_outputs([IDS, IDS[:3]])
        assert np.abs(whole - outputs).mean() < 0.01 * outputs.std()
        assert np.abs(start - outputs[:, :3]).mean() < 0.01 * outputs.std()


@pytest.mark.parametrize("loader", ["llama.cpp", "fp32", "flexgen"])
def test_requests_with_different_vectors_run_at_once_and_never_share_a_cache(server, tmp_path, loader):
    folder, library = (
        models.random_model(server.models / "four", "llama", num_hidden_layers=4),
        server.home / "softprompts",
    )
    model, up, late = (
        load(folder),
        save(server, "up", random_directions(1)),
        save(server, "late", random_directions(2, [2])),
    )
    with_prefix(load(folder), library / "deep")
    write_kobold(library / "start.zip", model.get_input_embeddings().weight[IDS[:4]].detach().numpy())
    with hooked(behind := load(folder), up):
        behind_prefix = models.transformers_logprobs(PeftModel.from_pretrained(behind, library / "deep"), IDS)
    with hooked(model, up):
        behind_embeds = models.transformers_logprobs(model, IDS[:4] + IDS)[4:]
    cases = [
        (None, wanted_under(model, {})),
        ("up", wanted_under(model, up)),
        ({"name": "up", "strength": -0.5}, wanted_under(model, up, -0.5)),
        (["up", "late"], wanted_under(model, up | {2: up[2] + late[2]})),
        (["deep", "up"], behind_prefix),
        (["up", "start"], behind_embeds),
    ]
    server.load("four", loader=loader, threads=1)
    with ThreadPoolExecutor(len(cases)) as pool:
        found = pool.map(lambda case: prompt_logprobs(server, IDS, soft_prompt=case[0]), cases)
    for own, (_, wanted) in zip(found, cases, strict=True):
        assert mean_difference(own, wanted) < 0.005

    def reply(chosen):
        answer = complete(server, IDS[5:15] * 3, chosen, max_tokens=12)  # a text that repeats invites drafts
        return answer.choices[0].text, answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens

    chosen = [case[0] for case in cases[:4]]
    alone = [*map(reply, chosen)]
    assert [usage for _, *usage in alone] == [[30, 0]] * 4
    assert len({text for text, *_ in alone}) > 2
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(reply, chosen)] == [(text, 30, 29) for text, *_ in alone]


def test_what_cannot_work_is_refused_by_its_cause(server):
    save(server, "fine", random_directions(0, [1]))
    save(server, "narrow", random_directions(0, [1], 64))
    save(server, "deeper", random_directions(0, [3]))
    server.load("llama-fp16", loader="llama.cpp")
    for chosen, words in (
        ("narrow", "64 wide and reaches layer 1, and llama-fp16 is 128 wide with 2 layers"),
        ("deeper", "reaches layer 3"),
        ({"name": "fine", "strength": -3}, "from -2 to 2"),
        ({"name": "peft", "strength": -1}, "from 0 to 2"),
        ({"name": "fine", "blend_with": "peft"}, "cannot be blended. Stack them"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            chat(server, extra_body={"soft_prompt": chosen})
    listed = {one["id"]: one.get("kind") for one in server.http.get("/v1/internal/soft-prompts").json()["data"]}
    assert (listed["fine"], listed["peft"]) == ("control_vector", "soft_prompt")


def test_bad_descriptions_are_refused_before_a_model_is_started(shared):
    maker = ControlVectorMaker(shared.models, shared.soft_prompts, shared.prompter)
    for name, toward, away_from, words in (
        ("", "glad", "sad", "a name"),
        ("a", " ", "sad", "two different"),
        ("a", "Sad.", "sad", "two different"),
        ("a", "very " * 100, "sad", "the most is 300"),
    ):
        with pytest.raises(LoadstoneError, match=words):
            maker.make(name, "no such model", toward, away_from, Task(""))
