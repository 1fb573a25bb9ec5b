"""The routes for embeddings and reranking, on real models and through the real clients."""

import shutil

import numpy as np
import ollama
import pytest
import tiktoken
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import loadstone
from loadstone.api.openai_tokens import texts_of
from loadstone.errors import LoadstoneError
from tests.support.client import error_of, say, wait_until
from tests.support.encoders import (
    E5,
    MINILM,
    RERANKER,
    TEXTS,
    cosines,
    hidden_states,
    link_model,
    mean_vectors,
    write_bert_gguf,
)  # fmt: skip
from tests.support.models import GREETING

GGUF = "minilm-cls.gguf"
LONG = "The committee met and adjourned. " * 100


@pytest.fixture(scope="module", autouse=True)
def _models(server):
    for name in (MINILM, E5, RERANKER):
        link_model(server.models, name)
    write_bert_gguf(server.models / GGUF, server.models / MINILM, "CLS")


def embed(server, **body):
    return server.http.post("/v1/embeddings", json={"model": GGUF, "input": "Hi"} | body)


def vectors(response):
    return np.array([one["embedding"] for one in response.json()["data"]])


@pytest.mark.parametrize(("name", "loader"), [(MINILM, "llama.cpp"), (E5, "fp32")])
def test_embeddings_agree_with_transformers_beside_the_chats_model(server, name, loader):
    server.load("greeter")
    server.load(name, loader=loader, threads=1)
    answer = server.client.embeddings.create(model=name, input=TEXTS)  # it asks for base64
    found = np.array([one.embedding for one in answer.data])
    assert cosines(found, mean_vectors(server.models / name, TEXTS)).min() > 0.999
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)
    ids = AutoTokenizer.from_pretrained(server.models / name)(TEXTS)["input_ids"]
    assert answer.usage.prompt_tokens == sum(map(len, ids))
    np.testing.assert_allclose(vectors(embed(server, model=name, input=ids)), found, atol=1e-6)
    assert (server.info()["model_name"], say(server)) == ("greeter", GREETING)
    chat = {"model": name, "messages": [{"role": "user", "content": "Hi"}]}
    assert "is an embedding model" in error_of(server.http.post("/v1/chat/completions", json=chat))


def test_the_reranker_scores_as_transformers_does(server):
    folder, query = server.models / RERANKER, "Where is the key hidden?"
    pairs = AutoTokenizer.from_pretrained(folder)([query] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(folder)(**pairs).logits[:, 0].detach()
    server.load(RERANKER, loader="llama.cpp", threads=1)

    def rerank(**body):
        return server.http.post("/v1/rerank", json={"query": query} | body)

    results = rerank(documents=TEXTS, raw_scores=True).json()["results"]
    assert [one["index"] for one in results] == logits.argsort(descending=True).tolist()
    np.testing.assert_allclose([one["relevance_score"] for one in results], logits.sort(descending=True)[0], atol=0.02)
    (best,) = rerank(documents=[{"text": text} for text in TEXTS], top_n=1, return_documents=True).json()["results"]
    score = pytest.approx(float(torch.sigmoid(logits[0])), abs=0.005)
    assert best == {"index": 0, "relevance_score": score, "document": {"text": TEXTS[0]}}
    assert rerank(texts=TEXTS[:1]).json() == [{"index": 0, "score": score}]
    assert "Document 1 and the query have" in error_of(rerank(documents=["Hi", LONG]))
    assert "one text or more" in error_of(rerank(documents=[]))
    assert "cannot rerank" in error_of(rerank(model=GGUF, documents=TEXTS))


def test_a_gguf_has_its_own_pooling_in_each_protocol_and_in_python(server, tmp_path):
    wanted = torch.stack([states[0] for states in hidden_states(server.models / MINILM, TEXTS)]).numpy()
    client = ollama.Client(server.url, trust_env=False)
    assert cosines(client.embed(GGUF, TEXTS).embeddings, wanted).min() > 0.999
    np.testing.assert_allclose(client.embeddings(GGUF, TEXTS[0]).embedding, wanted[0], atol=0.02)  # not normalized
    short = vectors(embed(server, input=TEXTS, dimensions=32))
    np.testing.assert_allclose(short, wanted[:, :32] / np.linalg.norm(wanted[:, :32], axis=1, keepdims=True), atol=0.01)
    with loadstone.load(server.models / GGUF, data_dir=tmp_path, threads=1) as model:
        assert (model.task, cosines(model.embed(TEXTS[0]), wanted[0]) > 0.999) == ("embed", True)
        with pytest.raises(LoadstoneError, match="cannot write text"):
            model.stream("Hello")
    client.embed(GGUF, "Hi", keep_alive=0)
    wait_until(lambda: not server.http.get(f"/v1/models/{GGUF}").json()["loaded"])


def test_a_long_text_is_cut_only_where_the_protocol_says_so(server):
    refused = embed(server, input=["Hi", LONG])
    assert refused.json()["error"]["code"] == "context_length_exceeded"
    length = len(AutoTokenizer.from_pretrained(server.models / MINILM).encode(LONG))
    assert f"Input 1 has {length} tokens, and the model reads up to 512" in error_of(refused)
    cut = server.http.post("/api/embed", json={"model": GGUF, "input": LONG})
    assert (cut.json()["prompt_eval_count"], cut.headers["X-Loadstone-Warning"]) == (
        512,
        "Truncated to 512 tokens: 1 input.",
    )
    assert server.http.post("/api/embed", json={"model": GGUF, "input": LONG, "truncate": False}).status_code == 400


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length=False"),  # LangChain's, for any model
        ({"input": [101, 10**20, 102]}, 400, "has no token"),
        ({"input": ["Hi", ""]}, 400, "none may be empty"),
        ({"input": ["a"] * 50_000}, 413, "Split it up"),
        ({"dimensions": 385}, 400, "from 1 to 384"),
        ({"input_type": "poem"}, 400, "Choose from query, document"),
        ({"model": "greeter"}, 400, "cannot give embeddings"),
        ({"model": "nomic-embed-text"}, 404, E5),
    ],
)
def test_what_would_give_a_wrong_vector_is_refused(server, body, status, words):
    assert words in error_of(embed(server, **body), status)


def test_openais_name_stays_with_the_model_that_first_answered_for_it(shared, server):
    def answering():
        with shared.selection.lease_encoder("text-embedding-ada-002", "embed") as model:
            return model.name

    folder = shared.settings.model_dirs[0]
    with pytest.raises(LoadstoneError, match="Download one"):
        answering()
    assert "could be meant" in error_of(embed(server, model="text-embedding-ada-002"))
    shutil.copy(server.models / GGUF, folder / "b.gguf")
    assert answering() == "b.gguf"
    shutil.copy(server.models / GGUF, folder / "a.gguf")
    assert (answering(), shared.models.current, shared.models.remembered.last_model) == ("b.gguf", None, None)
    assert not {"a.gguf", "b.gguf"} & {*shared.selection.choosable()}
    shared.models.unload("b.gguf")
    (folder / "b.gguf").unlink()
    with pytest.raises(LoadstoneError, match=r"b\.gguf gave the embeddings so far"):
        answering()
    shared.preferences.add_alias("text-embedding-*", "a.gguf")
    assert answering() == "a.gguf"


def test_openais_token_ids_become_text_again(monkeypatch):
    """tiktoken fetches the real vocabulary from the internet, so this one has only the bytes."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", encoding)
    assert texts_of([tuple("Café".encode()), "Hi"]) == ["Café", "Hi"]
    for wrong in (256, -1, 10**20):
        with pytest.raises(LoadstoneError, match="must be those of cl100k_base"):
            texts_of([(wrong,)])
