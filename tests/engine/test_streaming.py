"""Text on its way out: whole characters, spaces, stop strings and ends of turn."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from loadstone.engine.events import TokenScore
from loadstone.engine.text_stream import TextStream
from tests.support import models
from tests.support.client import chat, complete, pieces, say
from tests.support.data import TINY_LLAMA, edit_json
from tests.support.models import GREETING

TEXT = st.text("ab \né🙂", max_size=24)


def cut_up(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


def run(stream, parts):
    deltas = []
    for part in parts:
        if not stream.stopped:
            deltas.append(stream.push(part, TokenScore(part, 0.0)))
    return [*deltas, stream.finish()]


@given(st.binary(max_size=24) | TEXT.map(str.encode), st.lists(st.integers(0, 99)))
def test_any_bytes_cut_anywhere_join_to_their_decoding(data, cuts):
    deltas = run(TextStream(), cut_up(data, cuts))
    assert "".join(delta.text for delta in deltas) == data.decode(errors="replace")
    assert b"".join(score.piece for delta in deltas for score in delta.scores) == data


@given(TEXT, st.lists(st.text("ab \né🙂", min_size=1, max_size=3), max_size=3), st.lists(st.integers(0, 99)))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops, cuts):
    wanted = text
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            wanted = text[: end - max(lengths)]
    assert "".join(delta.text for delta in run(TextStream(stops), cut_up(text.encode(), cuts))) == wanted


def test_characters_that_span_tokens_arrive_whole(server):
    tokens = Tokenizer.from_file(str(TINY_LLAMA / "tokenizer.json")).encode("🙂ŧ語").ids
    assert len(tokens) == 9
    models.scripted(server.models / "emoji", tokens)
    assert list(pieces(chat(server, model="emoji", stream=True))) == ["🙂", "ŧ", "語"]
    assert say(server) == "🙂ŧ語"


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [("ning to y", "Good mor"), ("ning to me", GREETING), ("!!?", GREETING), ("Go", "")],
)
def test_a_stop_string_that_spans_tokens(server, stop, wanted):
    assert "".join(pieces(chat(server, model="greeter", stream=True, stop=[stop]))) == wanted
    assert say(server, stop=stop) == wanted


@pytest.mark.parametrize("token", [0, 1])
def test_a_turn_ends_at_a_control_token_that_is_not_the_main_one(server, token):
    models.scripted(server.models / f"ends-{token}", ["Done.", token, " Leaked."])
    choice = chat(server, model=f"ends-{token}").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Done.", "stop")


def test_every_end_token_of_the_generation_config_counts(server):
    folder = models.scripted(server.models / "two-ends", ["Done.", 77, " Leaked."])
    edit_json(folder / "generation_config.json", eos_token_id=[2, 77])
    assert complete(server, "Hi", model="two-ends").choices[0].text == "Done."


@pytest.fixture(scope="module")
def sentencepiece(server):
    folder = models.with_sentencepiece(server.models / "spm")
    models.write_gguf(server.models / "spm.gguf", folder)
    return models.pieces_of(folder)


@pytest.mark.parametrize("model", ["spm", "spm.gguf"])
def test_sentencepiece_loses_no_space_and_doubles_none(server, sentencepiece, model):
    word, prompt = sentencepiece.piece_to_id("▁the"), "A class is 🙂 in"
    options = {"model": model, "logit_bias": {word: 100}, "max_tokens": 2}
    reply = complete(server, prompt, **options)
    assert reply.choices[0].text == " the the"
    assert reply.usage.prompt_tokens == 1 + len(sentencepiece.encode(prompt))
    assert "".join(pieces(complete(server, prompt, stream=True, **options))) == " the the"
    echoed = complete(server, [1, *sentencepiece.encode(prompt)], echo=True, **options)
    assert echoed.choices[0].text == prompt + " the the"
    assert say(server, **options) == "the the"


@pytest.mark.parametrize("model", ["spm", "spm.gguf"])
@pytest.mark.parametrize("prompt", ["A class", "<s>A class"])
def test_there_is_one_bos_whoever_writes_it(server, sentencepiece, model, prompt):
    tokens = complete(server, prompt, model=model, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.tokens
    assert (tokens[0], tokens.count("<s>")) == ("<s>", 1)
