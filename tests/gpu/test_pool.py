"""The torch runtime's shared pass, against transformers' own, for every architecture that takes it."""

import random
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from loadstone.engine.runtime import Span
from loadstone.runtimes.configs import POOLED_TYPES
from loadstone.runtimes.torch.fusing import fuse_small_steps
from loadstone.runtimes.torch.graphs import Graphs
from loadstone.runtimes.torch.pool import Pool, can_pool
from tests.support.models import random_model

WINDOWED = {"sliding_window": 12}
MIXED = WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS = {
    "gemma": {"head_dim": 32}, "gemma3_text": {"head_dim": 32, **MIXED}, "glm4": {"head_dim": 32}, "mistral": WINDOWED,
    "mixtral": {"num_local_experts": 4, **WINDOWED}, "opt": {"ffn_dim": 64}, "phi3": WINDOWED, "starcoder2": WINDOWED,
    "qwen2": {"use_sliding_window": True, **MIXED}, "qwen3": {"use_sliding_window": True, **MIXED},
    "qwen2_moe": {"shared_expert_intermediate_size": 32, **EXPERTS}, "qwen3_moe": EXPERTS,
    "smollm3": {"no_rope_layer_interval": 2}, "granite": {"attention_multiplier": 0.1, "embedding_multiplier": 3.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "glm4_moe": {"head_dim": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    # Its queries grow with their position, past the original length.
    "ministral3": {"head_dim": 32, "rope_parameters": {
        "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5}},
}  # fmt: skip


def pooled(folder, device="cpu", dtype=torch.float32, context=400):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    assert can_pool(model)
    source = sys.modules[type(model).__module__]

    def rotation(function):
        return mock.patch.object(source, "apply_rotary_pos_emb", function, create=True)

    # The expected values must come from transformers' own function.
    with rotation(getattr(source, "apply_rotary_pos_emb", None)):
        fuse_small_steps(model)
        fused = rotation(source.apply_rotary_pos_emb)
    return Pool(model, fused(partial(model)), torch.device(device), dtype, context, graphs=device == "cuda")


@pytest.mark.parametrize(
    ("model_type", "device"),
    [*((name, "cpu") for name in sorted(POOLED_TYPES)),
     *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("llama", "gemma3_text", "gpt2"))],
)  # fmt: skip
@torch.inference_mode()
def test_any_mix_of_steps_cuts_copies_and_snapshots_gives_transformers_logits(tmp_path, model_type, device):
    folder = random_model(tmp_path, model_type, **SETTINGS.get(model_type, {}))
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    pool, held, chance = pooled(folder, device), {number: [] for number in range(4)}, random.Random(model_type)
    for _ in range(60 if device == "cuda" else 24):
        one, other = chance.sample(range(4), 2)
        if (action := chance.random()) < 0.2:
            pool.truncate(other, 0)
            pool.copy(one, other) if action < 0.1 else pool.restore(other, pool.snapshot(one))
            held[other] = list(held[one])
        spans = []
        for number in chance.sample(range(4), chance.choice([1, 1, 4])):
            if len(held[number]) > 55 or chance.random() < 0.1:
                del held[number][pool.truncate(number, chance.randrange(min(55, len(held[number])) + 1)) :]
            tokens = [chance.randrange(3, 512) for _ in range(chance.choice([1, 1, 1, 4, 40]))]
            as_rows = chance.random() < 0.2
            content = plain.get_input_embeddings()(torch.tensor(tokens)).numpy() if as_rows else tokens
            spans.append(Span(number, len(held[number]), content, chance.choice([0, 1, 1, len(tokens)])))
            held[number] += tokens
        for span, logits in zip(spans, pool.run(spans), strict=True):
            wanted = plain(torch.tensor([held[span.sequence]])).logits[0].numpy()
            np.testing.assert_allclose(logits, wanted[len(wanted) - span.logits :], atol=2e-3)
    assert device == "cpu" or (pool.graphs and len(pool.graphs))


@torch.inference_mode()
def test_the_fixed_shapes_that_cuda_graphs_need_give_the_same_logits(tmp_path):
    folder, shapes = random_model(tmp_path, "mistral", **WINDOWED), set()
    pool, tokens = pooled(folder), list(range(10, 290))

    def run(inputs, layout):
        shapes.add((inputs["input_ids"].shape, layout.seen.stop, layout.masks[12].shape))
        return pool._pass(inputs, layout)

    pool.graphs = SimpleNamespace(takes=Graphs.takes, padded=Graphs.padded, run=run)
    pool.run([Span(0, 0, tokens[:240], 0)])
    found = np.concatenate([pool.run([Span(0, at, tokens[at : at + 1], 1)])[0] for at in range(240, 280)])
    wanted = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0, 240:].numpy()
    np.testing.assert_allclose(found, wanted, atol=2e-3)
    assert shapes == {((1, 1), 256, (1, 256)), ((1, 1), 400, (1, 400))}


@torch.inference_mode()
def test_a_chat_that_goes_on_alone_is_gathered_into_one_piece_and_the_others_stay_whole(tmp_path):
    folder, texts = random_model(tmp_path, "llama"), [list(range(10, 70)), list(range(100, 160))]
    pool, plain = pooled(folder), AutoModelForCausalLM.from_pretrained(folder)
    for at in (0, 20):
        pool.run([Span(number, at, text[at : at + 20], 0) for number, text in enumerate(texts)])
    pool.copy(1, 2)
    for number, text in [*enumerate(texts), (2, texts[1])]:
        found = np.concatenate([pool.run([Span(number, at, text[at : at + 1], 1)])[0] for at in range(40, 60)])
        np.testing.assert_allclose(found, plain(torch.tensor([text])).logits[0, 40:].numpy(), atol=2e-3)
        assert pool._cells.is_in_one_piece(number)


@torch.inference_mode()
def test_a_text_that_overflows_spoils_no_other(tmp_path):
    folder = random_model(tmp_path, "llama")
    pool, tokens = pooled(folder), list(range(10, 20))
    wanted = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0].numpy()
    pool.run([Span(0, 0, tokens[:8], 0), Span(1, 0, np.full((3, 128), np.inf, np.float32), 0)][::-1])
    pool.run([Span(2, 0, tokens[:8], 0)])
    pool.run([Span(1, 3, [5], 0)])
    good, bad = pool.run([Span(2, 8, tokens[8:9], 1), Span(1, 4, [5], 1)])
    assert np.isnan(bad).all()
    np.testing.assert_allclose(good[0], wanted[8], atol=2e-3)
    np.testing.assert_allclose(pool.run([Span(0, 8, tokens[8:], 2)])[0], wanted[8:], atol=2e-3)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma2", {"head_dim": 32}), ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}})],
)
def test_other_attention_is_left_to_transformers(tmp_path, model_type, settings):
    assert not can_pool(AutoModelForCausalLM.from_pretrained(random_model(tmp_path, model_type, **settings)))
