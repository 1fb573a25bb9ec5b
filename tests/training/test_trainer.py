"""What the trainer computes, against PEFT and plain transformers."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from loadstone.engine.sampling import Sampling
from loadstone.errors import DivergedError, LoadError, LoadstoneError
from loadstone.hardware import Gpu, Hardware
from loadstone.training.examples import Example
from loadstone.training.options import TrainingOptions
from loadstone.training.samples import Sample
from loadstone.training.trainer.fit import mean_loss
from loadstone.training.trainer.learners import whitened_step
from loadstone.training.trainer.loading import open_model
from loadstone.training.trainer.loop import batch_indexes
from loadstone.training.trainer.network import Network
from loadstone.units import GIB
from tests.support import models
from tests.support.data import DEVICES, TINY_LLAMA, TOKENS
from tests.support.training import EXAMPLES, REPLY, plan_training_load, trained

START = np.random.default_rng(0).normal(0, 0.05, (4, 128)).astype(np.float32)
TOKENIZER = AutoTokenizer.from_pretrained(TINY_LLAMA)


def chat_tokens(turns):
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def logprobs_after(model, rows, tokens):
    inputs = torch.cat([rows, model.get_input_embeddings()(torch.tensor(tokens))])
    return model(inputs_embeds=inputs[None]).logits[0, len(rows) :].log_softmax(-1)


def test_a_step_has_pefts_loss_and_gradient(shared):
    _, steps = trained(plan_training_load(shared, "llama-fp16"), rows=START, steps=1, batch_size=6)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    )
    rows = model.prompt_encoder["default"].embedding.weight
    rows.data = torch.tensor(START)
    reply, losses = TOKENIZER.encode(REPLY + "<|im_end|>"), []
    for example in EXAMPLES[2:]:
        prompt = chat_tokens(example.turns[:1])
        losses.append(
            model(input_ids=torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
        )
    (loss := torch.stack(losses).mean()).backward()
    assert steps[1].loss == pytest.approx(loss.item(), abs=1e-4)
    np.testing.assert_allclose(steps[1].state.memory[-4:], rows.grad / rows.grad.norm(dim=1)[:, None], atol=1e-4)


def test_the_optimizer_whitens_its_momentum_against_the_gradients_so_far():
    gradients, memory = torch.randn(3, 2, 5, generator=torch.Generator().manual_seed(0)), torch.zeros(2, 5)
    for gradient in gradients:
        direction, memory = whitened_step(gradient * 1e-9, memory)
    units = gradients / gradients.norm(dim=2, keepdim=True)
    seen = units.reshape(6, 5)
    wanted = (0.64 * units[0] + 0.8 * units[1] + units[2]) @ torch.inverse(torch.eye(5) + seen.T @ seen)
    np.testing.assert_allclose(direction, wanted / wanted.square().mean(1, keepdim=True).sqrt(), atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "settings", "packs"),
    [
        ("llama", {}, True),
        ("gpt2", {"intermediate_size": ..., "num_key_value_heads": ...}, True),
        ("gemma2", {"head_dim": 32, "sliding_window": 24}, True),
        ("opt", {"ffn_dim": 64}, True),
        ("bloom", {"intermediate_size": ..., "num_key_value_heads": ...}, False),
        ("mamba", {"state_size": 8}, False),
    ],
)
def test_packed_samples_compute_what_each_would_alone(tmp_path, model_type, settings, packs):
    model = AutoModelForCausalLM.from_pretrained(models.random_model(tmp_path, model_type, **settings))
    network, rows = Network(model, 512), torch.tensor(START, requires_grad=True)
    assert network.packs == packs
    texts = [(*TOKENS[:5], *TOKENS[start : start + length]) for start, length in ((9, 3), (20, 4), (30, 40), (80, 6))]
    samples = [Sample(text, tuple(range(4, len(text)))) for text in texts]
    alone = [-logprobs_after(model, rows, text)[range(3, len(text) - 1), text[4:]] for text in texts]
    assert mean_loss(network, rows, samples) == pytest.approx(torch.cat(alone).mean().item(), abs=1e-4)

    written = network.write(rows, texts, [Sampling(0)] * 4, 4, frozenset())
    for text, reply in zip(texts, written, strict=True):
        wanted = logprobs_after(model, rows, (*text, *reply.tokens))[len(text) - 1 : -1].max(-1)
        assert reply.tokens == wanted.indices.tolist()
        assert [float(best[0]) for best in reply.logprobs] == pytest.approx(wanted.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", ["llama-fp16", "gpt2-fp16"])
def test_accumulation_and_checkpointing_change_only_the_memory(shared, name):
    def run(**options):
        kept, most = [], [0]

        def keep(tensor):
            kept.append(tensor.nbytes * tensor.requires_grad)
            return tensor

        def use(tensor):
            most[0] = max(most[0], sum(kept))
            kept.clear()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, use):
            return trained(load_plan, steps=3, **options)[1], most[0]

    load_plan = plan_training_load(shared, name)
    whole, memory = run()
    for options in ({"pass_tokens": 1}, {"checkpointing": "on"}):
        steps, less = run(**options)
        assert [step.loss for step in steps[1:]] == pytest.approx([step.loss for step in whole[1:]], abs=1e-3)
        assert less < 0.6 * memory
    assert "Gradient checkpointing is on." in trained(replace(load_plan, free_memory=0), steps=1)[0].notes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "precision", "words"),
    [
        ("llama-fp16", "fp32", "float32"),
        ("llama-fp16", "fp16", "float16"),
        ("llama-fp16", "bf16", "bfloat16"),
        ("llama-fp16", "8bit", "8-bit"),
        ("llama-fp16", "4bit", "NF4"),
        ("llama-gptq-4bit-g32", "auto", "unpacked to"),
        ("llama-awq-gemm", "auto", "unpacked to"),
        ("llama-awq-gemm", "packed", "a layer at a time"),
        ("llama.gguf", "auto", "GGUF reader"),
    ],
)
def test_every_kind_of_checkpoint_learns(shared, name, precision, words, device):
    load_plan = plan_training_load(shared, name, precision, device)
    begun, steps = trained(load_plan, steps=20, vectors=8)
    assert (words in load_plan.summary, begun.device == "CPU") == (True, device == "cpu")
    assert steps[-1].held_out_loss < begun.loss_without - 1
    # What it learnt holds on the float model that the checkpoint was made from.
    model, prompt = (
        AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"),
        chat_tokens(EXAMPLES[0].turns[:1]),
    )
    reply = TOKENIZER.encode(REPLY + "<|im_end|>")
    without, with_prompt = (
        -logprobs_after(model, rows, prompt + reply)[range(len(prompt) - 1, len(prompt + reply) - 1), reply].mean()
        for rows in (torch.empty(0, 128), torch.tensor(steps[-1].state.values))
    )
    assert with_prompt < without - 1


@pytest.mark.parametrize(
    "name",
    ["llama-gptq-3bit-g64", "llama-gptq-4bit-g64-actorder-asym", "llama-gptq-8bit-nogroup-bin", "gpt2-gptq-4bit-g64"],
)
def test_packed_layers_give_the_gradient_of_their_unpacked_weights(shared, name):
    load_plans = [plan_training_load(shared, name, precision) for precision in ("packed", "fp32")]
    packed, unpacked = (trained(load_plan, steps=1)[1][1].state.memory for load_plan in load_plans)
    np.testing.assert_allclose(packed, unpacked, atol=1e-4)
    small, large = (
        sum(t.nbytes for n, t in open_model(r, lambda *_: None)[0].state_dict().items() if ".mlp." in n)
        for r in load_plans
    )
    assert small < 0.4 * large


def test_a_gguf_that_transformers_would_misread_is_refused(shared, monkeypatch):
    finish = models.finish_gguf

    def with_rope_factors(writer, path):
        writer.add_tensor("rope_freqs.weight", np.full(16, 50, np.float32))
        return finish(writer, path)

    monkeypatch.setattr(models, "finish_gguf", with_rope_factors)
    models.write_gguf(shared.settings.model_dirs[0] / "odd.gguf", kind=gguf.GGMLQuantizationType.Q8_0)
    with pytest.raises(LoadError, match="Train on the transformers folder"):
        trained(plan_training_load(shared, "odd.gguf"))


@pytest.mark.parametrize("device", DEVICES)
def test_a_system_prompt_is_distilled(shared, device, monkeypatch):
    system = "The class statement is used to create a new object, and the name of the function is None. " * 3
    questions = tuple(replace(example, turns=example.turns[:1]) for example in EXAMPLES)
    load_plan = plan_training_load(shared, "llama-fp16", "fp32", device)
    begun, steps = trained(load_plan, examples=questions, system_prompt=system, steps=40, vectors=8, reply_length=2)
    assert min(step.held_out_loss or 9 for step in steps) < 0.5 * begun.loss_without
    assert begun.prompt_tokens == len(TOKENIZER.encode(system))

    model, none, divergences = (
        AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"),
        torch.empty(0, 128),
        [],
    )
    for question in questions[:2]:
        full, own = (
            chat_tokens([replace(question.turns[0], role="system", content=system), *question.turns]),
            chat_tokens(question.turns),
        )
        teacher, student = logprobs_after(model, none, full)[-1], logprobs_after(model, none, own)[-1]
        divergences.append((teacher.exp() * (teacher - student)).sum().item())
    monkeypatch.setattr(TrainingOptions, "reply_length", property(lambda _: 1))  # fewer than a user may ask for
    first_tokens, _ = trained(load_plan, examples=questions, system_prompt=system, steps=1)
    assert first_tokens.loss_without == pytest.approx(np.mean(divergences), rel=0.02)


def test_plain_text_is_learnt_and_a_start_text_gives_its_own_embeddings(shared):
    passages = tuple(Example(str(n), text=f"zig zag {'zig ' * n}zag") for n in range(8))
    begun, steps = trained(
        plan_training_load(shared, "llama-fp16"), examples=passages, start_text="a new class of its own", steps=40
    )
    assert steps[-1].held_out_loss < begun.loss_without - 1
    table = AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32").get_input_embeddings().weight
    assert steps[0].state.values.tolist() == table[TOKENIZER.encode("a new class of its own")[:4]].tolist()
    assert "The 4 vectors start from its first ones" in begun.notes[0]


def test_the_seed_decides(shared):
    load_plan = plan_training_load(shared, "llama-fp16")
    first, again, other = (
        trained(load_plan, steps=2, seed=seed, start="vocabulary")[1][-1].state.values.tolist() for seed in (1, 1, 2)
    )
    assert first == again != other
    assert sorted(index for step in range(5) for index in batch_indexes(10, 4, step, 0)) == sorted([*range(10)] * 2)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"learning_rate": 1e5}, DivergedError, "diverged at step 1.*learning_rate below 100000"),
        ({"rows": START[:, :64]}, LoadstoneError, "64 wide.*128 wide"),
        ({"vectors": 2047}, LoadstoneError, "fill the model's context"),
        ({"max_length": 3}, LoadstoneError, "No reply starts within the first 3 tokens"),
    ],
)
def test_a_run_that_cannot_work_says_why(shared, options, error, words):
    with pytest.raises(error, match=words):
        trained(plan_training_load(shared, "llama-fp16"), **options)


@pytest.mark.parametrize(
    ("name", "gpu", "memory", "words"),
    [
        ("llama-fp16", 24, 64, "PyTorch, float16"),
        ("llama-fp16", 8, 64, "NF4"),
        ("llama-fp16", 0, 64, "float32"),
        ("llama-fp16", 0, 24, "bfloat16"),
        ("llama-gptq-4bit-g32", 24, 64, "unpacked to float16"),
        ("llama-gptq-4bit-g32", 8, 64, "a layer at a time"),
    ],
)
def test_a_7b_model_is_held_in_the_best_way_that_fits(shared, name, gpu, memory, words):
    def plan(gpu, memory):
        hardware = Hardware(8, memory * GIB, memory * GIB, (Gpu("cuda", "Card", gpu * GIB, gpu * GIB),) * bool(gpu))
        entry = replace(shared.catalog.get(name), parameters=7 * 10**9)
        return plan_training_load(shared, name, device="auto", hardware=hardware, entry=entry)

    assert words in plan(gpu, memory).summary
    with pytest.raises(LoadError, match=r"is free on the Card\. Unload the chat's model, or set device to cpu"):
        plan(3, memory)


def test_routes_with_no_backward_pass_are_named(shared):
    with pytest.raises(LoadError, match="no backward pass"):
        plan_training_load(shared, "rwkv/v4.pth")
    with pytest.raises(LoadError, match="cannot be held as 4bit"):
        plan_training_load(shared, "llama.gguf", "4bit")
