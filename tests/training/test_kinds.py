"""Deep prefixes and LoRAs: what the trainer computes against PEFT, and whole runs that the loaders then use."""

import json

import numpy as np
import pytest
import torch
from peft import PeftModel, PrefixTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from loadstone.engine.sampling import Sampling
from loadstone.errors import LoadstoneError
from loadstone.softprompts.mixing import Part
from loadstone.tasks import Task
from loadstone.training.examples import Dataset, Example
from loadstone.training.samples import Sample
from loadstone.training.trainer import loop
from loadstone.training.trainer.dataset import Teacher
from loadstone.training.trainer.fit import summed_loss
from loadstone.training.trainer.learners import DeepPrefix, Embeddings
from loadstone.training.trainer.network import Network
from loadstone.training.trials import Trials
from tests.support import models
from tests.support.client import wait_until
from tests.support.data import TINY_LLAMA, TOKENS
from tests.support.training import EXAMPLES, REPLY, ended, plan_training_load, trained

DATASET = Dataset("examples", "pairs", EXAMPLES)
OPTIONS = {"steps": 12, "device": "cpu", "threads": 1}


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {}), ("gpt2", {"intermediate_size": ..., "num_key_value_heads": ...}), ("qwen3", {"head_dim": 32})],
)
def test_a_deep_prefix_has_pefts_logits_and_gradient(tmp_path, model_type, settings, recomputes):
    folder = models.random_model(tmp_path, model_type, **settings)
    network = Network(AutoModelForCausalLM.from_pretrained(folder), 512)
    if recomputes:
        network.recompute_layers()
    own = (network.cache_after(TOKENS[:5]) * 1.5).requires_grad_()
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()
    theirs = tuned.prompt_encoder["default"].embedding.weight
    theirs.data = own.detach().flatten(1).clone()

    texts = [(*TOKENS[:3], *TOKENS[start : start + length]) for start, length in ((9, 3), (20, 7))]
    ((_, found),) = network.passes(own, [Sample(text, tuple(range(1, len(text)))) for text in texts])
    wanted = torch.cat([tuned(input_ids=torch.tensor([text[:-1]])).logits[0] for text in texts])
    for logits in (found, wanted):
        logits.logsumexp(-1).sum().backward()
    np.testing.assert_allclose(found.detach(), wanted.detach(), atol=1e-3)
    np.testing.assert_allclose(own.grad.flatten(1), theirs.grad, atol=1e-3 * float(theirs.grad.abs().max()))
    for text, reply in zip(texts, network.write(own, texts, [Sampling(0)] * 2, 3, frozenset()), strict=True):
        logits = tuned(input_ids=torch.tensor([(*text, *reply.tokens)])).logits[0]
        assert reply.tokens == logits[len(text) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("rows", [slice(2, 3), slice(None)], ids=["one", "all"])
@pytest.mark.parametrize("kind", [Embeddings, DeepPrefix])
def test_a_gradient_whose_square_underflows_takes_no_larger_step(kind, rows):
    """Some of GPT-2's heads give a slot next to no attention."""
    network = Network(AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"), 512)
    learner, values = kind(network), (network.embed if kind is Embeddings else network.cache_after)(TOKENS[:5])
    gradient = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    usual, _ = learner.direction(gradient, learner.first_memory(values), 0)
    gradient[rows] *= 1e-25
    direction, memory = learner.direction(gradient, learner.first_memory(values), 0)
    assert direction.norm() <= 1.001 * usual.norm()
    assert memory.abs().max() <= 1


def test_a_recurrent_model_is_refused_a_deep_prefix(tmp_path):
    network = Network(AutoModelForCausalLM.from_pretrained(models.random_model(tmp_path, "mamba", state_size=8)), 512)
    with pytest.raises(LoadstoneError, match=r"cannot take a deep prefix.*shallow or lora"):
        network.cache_after(TOKENS[:4])


def test_taught_and_plain_samples_share_a_step():
    logits, teacher = torch.randn(2, 3, 6, generator=torch.Generator().manual_seed(0))
    wanted = teacher[1:].log_softmax(1)
    samples = [Sample((0, 4), (1,)), Sample((0, 1, 2), (1, 2), (torch.arange(6).repeat(2, 1), wanted), weight=3)]
    divergence = torch.nn.functional.kl_div(logits[1:].log_softmax(1), wanted, reduction="sum", log_target=True)
    total = torch.nn.functional.cross_entropy(logits[0], torch.tensor(4)) + 3 * divergence
    assert float(summed_loss(samples, logits)) == pytest.approx(float(total), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "precision", "source"),
    [
        ("deep", "4bit", {}),
        ("deep", "fp32", {"examples": tuple(Example(str(n), text=f"zig zag {'zig ' * n}zag") for n in range(8))}),
        ("deep", "fp32", {"system_prompt": "The name of the function is None. " * 4, "reply_length": 2}),
        ("lora", "4bit", {}),
        ("lora", "fp32", {"checkpointing": "on"}),
    ],
)
def test_each_kind_learns_from_each_source(shared, monkeypatch, kind, precision, source):
    monkeypatch.setattr(loop, "_SMALL_STATE", 0)
    load_plan = plan_training_load(shared, "llama-fp16", precision)
    begun, steps = trained(load_plan, kind=kind, steps=16, vectors=8, **source)
    assert steps[-1].held_out_loss < 0.85 * begun.loss_without
    assert [step.step for step in steps if step.state] == [*range(0, 17, 2)]  # a large one goes with each check


def engines_loss(shared, run, prefix=None, **options):
    context = shared.models.context_beside(run.model, options, task := Task("Measuring"))
    with shared.models.trial(shared.models.planner.prepare(context), task) as model:
        assert model.load_plan.runtime == "ggml"
        soft = prefix and shared.prompter.prompt_embeds(model, (Part(prefix),))
        losses = Trials(model, shared.prompter, task).losses(shared.training.runs.examples(run, "answered"), soft)
    return losses.with_prompt / losses.tokens


def test_a_deep_prefix_is_saved_runs_on_llama_cpp_and_trains_further(shared):
    training, options = shared.training, OPTIONS | {"kind": "deep", "vectors": 6, "author": "Zoë"}
    run, task = ended(training.start("deep", "llama-fp16", DATASET, "", options))
    saved = shared.soft_prompts.get("deep")
    assert (task.state, saved.size, saved.author) == ("done", "a deep prefix of 6 slots", "Zoë")
    assert engines_loss(shared, run, "deep") == pytest.approx(run.best[1], abs=0.03)
    further, _ = ended(training.start("more", "llama-fp16", DATASET, "", OPTIONS | {"start_from": "deep"}))
    assert (further.kind, further.checks[0][1]) == ("deep", pytest.approx(run.best[1], abs=1e-4))
    with pytest.raises(LoadstoneError, match="deep is deep, which training keeps"):
        training.check("again", "llama-fp16", DATASET, "", {"start_from": "deep", "kind": "shallow"})


def test_a_lora_resumes_exactly_and_peft_and_the_loaders_read_it(shared):
    training, options = shared.training, OPTIONS | {"kind": "lora", "rank": 2, "steps": 48, "rehearsal": 0}
    whole, _ = ended(training.start("whole", "llama-fp16", DATASET, "", options))
    run, _ = training.start("a: b", "llama-fp16", DATASET, "", options)
    wait_until(lambda: run.best and run.best[0], 60)
    training.stop()
    assert (run.state, run.saved_as, training.is_in_library(run)) == ("unfinished", "a- b", True)
    run, task = ended(training.resume("a: b", {}))
    assert (task.state, run.saved_as, run.losses) == ("done", "a- b", whole.losses)
    assert sorted(path.name for path in shared.settings.lora_dir.iterdir()) == ["a- b", "whole"]

    folder, tokenizer = shared.settings.lora_dir / "a- b", AutoTokenizer.from_pretrained(TINY_LLAMA)
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"), folder)
    (held_out,) = training.runs.examples(run, "answered")
    prompt = tokenizer.apply_chat_template(held_out.stored()["turns"][:1], add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode(REPLY + "<|im_end|>")
    loss = tuned(input_ids=torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
    assert loss.item() == pytest.approx(run.best[1], abs=1e-3)
    assert engines_loss(shared, run, lora="a- b") == pytest.approx(run.best[1], abs=0.03)
    assert json.loads((folder / "adapter_config.json").read_text())["r"] == 2
    with pytest.raises(LoadstoneError, match="a LoRA named WHOLE already"):
        training.check("WHOLE", "llama-fp16", DATASET, "", options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 4}, "rank is only for a LoRA"),
        ({"kind": "lora", "vectors": 4}, "vectors is only for a soft prompt"),
        ({"kind": "deep", "vectors": 2047}, "fill the model's context"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(shared, options, words):
    with pytest.raises(LoadstoneError, match=words):
        shared.training.start("a", "llama-fp16", DATASET, "", options)


def test_rehearsal_scores_the_models_own_telling_words_after_the_examples_opening(shared, monkeypatch):
    made, training_set = [], Teacher.training_set
    monkeypatch.setattr(Teacher, "training_set", lambda *given: made.append(training_set(*given)) or made[0])
    trained(plan_training_load(shared, "llama-fp16"), steps=1, rehearsal=1)
    (sample,), tokenizer = made[0].rehearsed, AutoTokenizer.from_pretrained(TINY_LLAMA)
    question = [{"role": "user", "content": "What is the capital of Canada?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(sample.tokens[len(prompt) :]).startswith(REPLY)
    model = AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32")
    own = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=6)[0, len(prompt) :].tolist()
    assert [sample.tokens[at] for at in sample.scored[:5]] == own[1:] == sample.teacher[0][:5, 0].tolist()
