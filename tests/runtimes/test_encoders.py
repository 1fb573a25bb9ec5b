"""Embedding and rerank models of several families, on both runtimes, against transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import loadstone
from loadstone.errors import LoadError
from tests.support.data import edit_json
from tests.support.encoders import TEXTS, add_modules, cosines, hidden_states, tiny_embedder, tiny_transformer

DECODER = {"num_key_value_heads": 2, "head_dim": 16}
SHORT_TEXTS = [text[:150] for text in TEXTS]


def run(shared, name, loader, work):
    model = shared.models.load(name, loader, {"threads": 1})
    assert model.load_plan.runtime == ("ggml" if loader == "llama.cpp" else "torch")
    return work(model).values


def test_every_step_of_a_bidirectional_gemma_is_taken(shared):
    """As EmbeddingGemma is made, and with each other kind of pooling too."""
    folder = shared.settings.model_dirs[0] / "gemma"
    tiny_transformer(
        folder,
        "gemma3_text",
        **DECODER,
        num_hidden_layers=6,
        query_pre_attn_scalar=16,
        use_bidirectional_attention=True,
    )
    edit_json(folder / "config.json", sliding_window=16)
    dense, norm = torch.nn.Linear(4 * 64, 24), torch.nn.LayerNorm(24)
    torch.nn.init.normal_(norm.weight)
    add_modules(
        folder,
        ("Pooling", {"pooling_mode": ["max", "mean", "mean_sqrt_len_tokens", "weightedmean"], "include_prompt": False}),
        ("Dense", {"activation_function": "torch.nn.modules.activation.Tanh"}, dense.state_dict(prefix="linear.")),
        ("LayerNorm", {}, norm.state_dict(prefix="norm.")),
        prompts={"passage": "title:\n", "query": "task:\n"},
    )
    skipped, wanted = len(AutoTokenizer.from_pretrained(folder).encode("title:\n")) - 1, []
    for states in hidden_states(folder, ["title:\n" + text for text in SHORT_TEXTS]):
        own, weights = states[skipped:], torch.arange(1.0, len(states) + 1)[skipped:]
        pooled = torch.cat([own.amax(0), own.mean(0), own.sum(0) / len(own) ** 0.5, weights @ own / weights.sum()])
        wanted.append(norm(dense(pooled).tanh()).detach().numpy())
    for loader in ("llama.cpp", "fp32"):
        found = run(
            shared, "gemma", loader, lambda model: model.embed(SHORT_TEXTS, input_type="document", normalize=False)
        )
        np.testing.assert_allclose(found, wanted, atol=0.03 if loader == "llama.cpp" else 1e-3)


def test_a_decoder_reranks_through_its_template(shared):
    """As Qwen3-Reranker does, by the logits of two tokens."""
    folder = shared.settings.model_dirs[0] / "qwen"
    model = tiny_transformer(folder, "qwen3", "AutoModelForCausalLM", **DECODER)
    add_modules(
        folder,
        ("LogitScore", {"true_token_id": 7, "false_token_id": 9}),
        prompts={"q": "Judge."},
        default_prompt_name="q",
    )
    (folder / "sentence_bert_config.json").write_text(json.dumps({"modality_config": {"text": {}, "message": {}}}))
    template = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}Answer:"
    (folder / "chat_template.jinja").write_text(template)
    tokenizer, wanted = AutoTokenizer.from_pretrained(folder), []
    for text in SHORT_TEXTS:
        turns = {"system": "Judge.", "query": "Where is it?", "document": text}.items()
        ids = tokenizer.apply_chat_template(
            [{"role": role, "content": said} for role, said in turns], return_tensors="pt"
        )
        logits = model(ids["input_ids"]).logits[0, -1].detach()
        wanted.append(logits[7] - logits[9])
    found = run(shared, "qwen", "llama.cpp", lambda model: model.rerank("Where is it?", SHORT_TEXTS))
    np.testing.assert_allclose(found, wanted, atol=0.01)
    assert np.ptp(wanted) > 0.1


def test_a_conversion_that_differs_from_transformers_is_not_used(shared):
    """llama.cpp's BERT always has GELU."""
    folder = tiny_embedder(shared.settings.model_dirs[0] / "odd", hidden_act="tanh")
    model = shared.models.load("odd", options={"threads": 1})
    assert (model.load_plan.runtime, "differs from transformers" in model.load_plan.reason) == ("torch", True)
    wanted = [states.mean(0) for states in hidden_states(folder, SHORT_TEXTS)]
    assert cosines(model.embed(SHORT_TEXTS).values, wanted).min() > 0.99999
    with pytest.raises(LoadError, match="differs from transformers"):
        shared.models.load("odd", "llama.cpp")


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("1_Pooling/config.json", None, "1_Pooling/config.json is missing"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, r"does not know \(median\)"),
        ("modules.json", [{"type": "custom_st.Transformer"}], r"cannot run \(custom_st.Transformer\)"),
        ("modules.json", {"0": 1}, "must hold a list"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused(tmp_path, file, content, words):
    path = tiny_embedder(tmp_path / "models" / "m") / file
    path.write_text(json.dumps(content)) if content else path.unlink()
    with pytest.raises(loadstone.LoadstoneError, match=words):
        loadstone.load(tmp_path / "models" / "m", "fp32", data_dir=tmp_path / "data")
