"""The start of a document's prefix, judged by the attention weights that transformers itself reports."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from loadstone.settings import Limits
from loadstone.training.document.text import read_text_document
from loadstone.training.samples import Sample
from loadstone.training.trainer.deep import cache_of
from loadstone.training.trainer.keys import aimed_prefix, shows_queries
from loadstone.training.trainer.learners import AimedPrefix
from loadstone.training.trainer.network import Network
from loadstone.training.trainer.queries import watching_attention
from tests.support import models
from tests.support.client import wait_until
from tests.support.data import TINY_LLAMA, TOKENS
from tests.support.training import ended

NO_GROUPS = {"intermediate_size": ..., "num_key_value_heads": ...}
DOCUMENT = read_text_document("notes.txt", b"The value is None for a list. The value is True for a class.", Limits())
OPTIONS = {"steps": 64, "vectors": 8, "rehearsal": 0, "device": "cpu", "threads": 1}


def opened(folder, attention=None):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation=attention)


def readings(rng, count):
    """One reply of five tokens, after as many different questions."""
    reply = rng.sample(range(300, 500), 5)
    return [Sample((1, *rng.sample(range(300, 500), 4), *reply), tuple(range(5, 10))) for _ in range(count)]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("gpt2", NO_GROUPS),
        ("granite", {"attention_multiplier": 0.05}),
        ("gpt_oss", {"head_dim": 32, "num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_the_queries_that_are_seen_give_the_models_own_attention(tmp_path, model_type, settings):
    folder, tokens = models.random_model(tmp_path, model_type, **settings), torch.tensor([TOKENS[:9]])
    wanted, model = opened(folder, "eager")(tokens, output_attentions=True), opened(folder)
    cache = model(tokens[:, :1]).past_key_values
    with watching_attention() as seen:
        found = model(tokens[:, 1:], past_key_values=cache)
    model(tokens)
    torch.testing.assert_close(found.logits, wanted.logits[:, 1:], atol=1e-3, rtol=0)
    for (queries, logsumexp), layer, weights in zip(seen, cache.layers, wanted.attentions, strict=True):
        own = (queries @ layer.keys[0, :, None].mT - logsumexp[..., None]).exp().flatten(0, 1).tril(1)
        torch.testing.assert_close(own, weights[0, :, 1:], atol=1e-4, rtol=0)


def test_a_statement_draws_on_slots_of_its_own_and_other_text_on_few(tmp_path):
    folder = models.random_model(tmp_path, "gpt2", noise=0.01, num_hidden_layers=4, hidden_size=256, **NO_GROUPS)
    model, rng = opened(folder, "eager"), random.Random(0)
    for block in model.transformer.h:  # as in a trained model, a head's queries have a large part in common
        block.attn.c_attn.bias.data[:256] += 1
    statements, general = [readings(rng, 7) for _ in range(12)], [readings(rng, 1)[0] for _ in range(40)]
    prefix = aimed_prefix(Network(model, 512), [some[1:] for some in statements], general[8:], 49, 0)

    def attention(samples):
        """[samples, layers, heads, slots], from within each reply."""
        tokens = torch.tensor([sample.tokens[:-1] for sample in samples])
        cache = cache_of(prefix, torch.float32, grows=True)
        cache.batch_repeat_interleave(len(tokens))
        weights = model(tokens, past_key_values=cache, output_attentions=True).attentions
        return torch.stack(weights, 1)[..., 5:, 1:49].mean(3)

    unseen, again = (attention(some[at] for some in statements) for at in (0, 1))
    other = attention(general[:8])
    assert unseen[:, 0].sum(-1).max() < 0.01  # this layer is not trained
    assert unseen[:, 1:].sum(-1).mean() > 2 * other[:, 1:].sum(-1).mean()
    assert (unseen.flatten(1) @ again.flatten(1).T).argmax(1).tolist() == list(range(12))
    # The statements that were read last have their share too.
    assert (totals := unseen.flatten(1).sum(1)).min() > totals.max() / 4


@pytest.mark.parametrize(("statements", "slots", "scale"), [(1, 1, 1), (1, 2, 1), (2, 200, 1), (3, 8, 1e-6), (3, 8, 0)])
def test_too_little_text_or_a_dead_head_still_gives_keys_that_fit_in_16_bits(statements, slots, scale):
    model = opened(TINY_LLAMA)
    model.model.layers[1].self_attn.q_proj.weight.data[:32] *= scale
    network, rng = Network(model, 16), random.Random(0)
    prefix = aimed_prefix(network, [readings(rng, 1) for _ in range(statements)], [], slots, 0)
    assert len(prefix) == slots
    assert prefix.half().isfinite().all()
    torch.testing.assert_close(prefix[:1], network.cache_after([1]))


def test_a_step_hardly_moves_the_slots_that_it_did_not_use():
    network = Network(opened(TINY_LLAMA), 512)
    learner, values = AimedPrefix(network, 8), network.cache_after(TOKENS[:8])
    gradient = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    gradient[4:] *= 0.001
    moves = learner.direction(gradient, learner.first_memory(values), 0)[0].flatten(1).norm(dim=1)
    assert moves[0] == 0
    assert moves[4:].max() < 0.1 * moves[1:4].min()  # whitening raises a small gradient, but only so far


def test_a_model_that_hides_its_queries_still_learns_a_document(shared):
    folder = models.random_model(shared.settings.model_dirs[0] / "xglm", "xglm", ffn_dim=256, **NO_GROUPS)
    assert not shows_queries(Network(opened(folder), 512))
    assert shows_queries(Network(opened(TINY_LLAMA), 512))
    run, task = ended(shared.training.start("notes", "xglm", DOCUMENT, "", OPTIONS | {"steps": 16}))
    assert task.state == "done"
    assert np.mean(run.losses[-4:]) < np.mean(run.losses[:4])


def test_a_documents_run_resumes_exactly(shared):
    training = shared.training
    whole, _ = ended(training.start("whole", "llama-fp16", DOCUMENT, "", OPTIONS))
    run, _ = training.start("halves", "llama-fp16", DOCUMENT, "", OPTIONS)
    wait_until(lambda: run.best and run.best[0], 60)
    training.stop()
    assert run.state == "unfinished"
    run, task = ended(training.resume("halves", {}))
    assert (task.state, run.losses) == ("done", whole.losses)
