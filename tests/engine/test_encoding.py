"""What an encoder's process does around its backend: batches, frames, limits and turns."""

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from loadstone.engine.encoding.encoder import EncodeRequest
from loadstone.engine.encoding.huggingface import HuggingFaceFraming
from loadstone.engine.encoding.inputs import ForeignTokensError, InputReader, batches
from loadstone.engine.runtime import RuntimeFacts
from loadstone.errors import ContextOverflowError
from loadstone.formats.sentence_transformers import Recipe
from loadstone.retrieval.passages import LONGEST, Passage, split_passages
from loadstone.retrieval.quoting import quoted, within_budget

WORDS = ["[CLS]", "[SEP]", "<|end|>", "[UNK]", *"abcdefg"]
LIMIT = 13
words = st.lists(st.sampled_from("abcdefg"), min_size=1, max_size=20).map(" ".join)


def new_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    tokenizer.add_special_tokens(WORDS[:3])
    return tokenizer


def read(recipe, *inputs, **request):
    framing, facts = HuggingFaceFraming(new_tokenizer(), lowercase=False), RuntimeFacts("", LIMIT, 1, 1, len(WORDS), 0)
    return InputReader(framing, recipe, facts).read(EncodeRequest(inputs, **request), 0, len(inputs))


@given(st.lists(st.integers(1, 300), max_size=60), st.booleans())
def test_batches_hold_each_input_once_and_keep_to_their_limits(lengths, pads):
    found = batches(lengths, 256, 8, pads=pads)
    assert sorted(number for batch in found for number in batch) == [*range(len(lengths))]
    for own in ([lengths[number] for number in batch] for batch in found):
        assert len(own) <= 8
        assert len(own) == 1 or (max(own) * len(own) if pads else sum(own)) <= 256


@given(words, words)
def test_a_pair_is_framed_and_truncated_as_the_tokenizers_library_does(query, document):
    reference = new_tokenizer()
    is_long = len(reference.encode(query, document)) > LIMIT
    reference.enable_truncation(LIMIT)
    wanted = reference.encode(query, document)
    (tokens,), truncated = read(Recipe("rerank"), document, query=query, truncate=True)
    assert (tokens.ids.tolist(), tokens.second, truncated) == (wanted.ids, wanted.type_ids.index(1), is_long)


def test_a_long_text_is_refused_by_its_number_and_blanks_do_not_hide_its_end():
    with pytest.raises(ContextOverflowError, match="Input 1 has 14 tokens, and the model reads up to 13"):
        read(Recipe("embed"), "a", "a " * 12)
    with pytest.raises(ContextOverflowError, match="more than 26 tokens"):
        read(Recipe("embed"), "a " * 10**6)
    assert read(Recipe("embed"), "a" + " " * 10**4 + "b")[0][0].ids.tolist() == [0, 4, 5, 1]


def test_only_ids_with_the_models_own_frame_are_taken():
    assert read(Recipe("embed"), (0, 4, 5, 1))[0][0].ids.tolist() == [0, 4, 5, 1]
    with pytest.raises(ForeignTokensError, match=r"begin with \[0\] and end with \[1\]"):
        read(Recipe("embed"), (4, 5))


def test_a_template_keeps_its_end_when_a_document_is_truncated():
    recipe = Recipe("rerank", pair_template="g <|end|> {query} f {document} <|end|> g")
    (tokens,), truncated = read(recipe, "{query} " + "b " * 30, query="a", truncate=True)
    assert (" ".join(np.array(WORDS)[tokens.ids]), truncated) == ("g <|end|> a f [UNK] b b b b b b <|end|> g", 1)


@given(st.lists(st.sampled_from(["word ", "x" * 90, ". ", "\n", "\n\n", "語。", " " * 50]), max_size=150).map("".join))
def test_passages_are_the_whole_text_and_none_is_long(text):
    passages = split_passages(text)
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert all(0 < len(passage) <= LONGEST for passage in passages)


@given(st.lists(st.integers(1, 200), max_size=12), st.integers(60, 600))
def test_the_passages_that_are_quoted_keep_to_their_budget(lengths, budget):
    passages = [Passage("notes.txt", "x" * length, 0.5) for length in lengths]
    kept = within_budget(passages, len, budget)
    assert len(quoted(kept, "")) <= budget
    assert kept == passages or len(quoted(passages, "")) > budget
