"""A real vision model, from its folder, through each protocol and on both runtimes."""

import anthropic
import ollama
import pytest

from loadstone.pictures import data_url
from tests.api.test_bodies import by_source, by_url, user
from tests.support.client import chat
from tests.support.seeing import quick_smolvlm, word_picture

QUESTION, MOST = "What word is written in the picture?", 8
PICTURE_TOKENS = 64


@pytest.fixture(scope="module")
def smolvlm(server):
    return quick_smolvlm(server.models / "smolvlm").name


def through_the_other_protocols(server, model, url):
    """Each one's reply, and how much of its prompt was cached, where it tells."""
    asked = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    response = server.client.responses.create(model=model, input=user(*asked), temperature=0, max_output_tokens=MOST)
    yield response.output_text, response.usage.input_tokens_details.cached_tokens

    claude, data = anthropic.Anthropic(base_url=server.url, api_key="none"), url.partition(",")[2]
    asked = user(by_source(data), QUESTION)
    message = claude.messages.create(model=model, messages=asked, max_tokens=MOST, extra_body={"temperature": 0})
    yield message.content[0].text, message.usage.cache_read_input_tokens

    llama, options = ollama.Client(server.url, trust_env=False), {"temperature": 0, "num_predict": MOST}
    asked = [{"role": "user", "content": QUESTION, "images": [data]}]
    yield llama.chat(model, asked, options=options).message.content, None
    yield llama.generate(model, QUESTION, images=[data], options=options).response, None


@pytest.mark.parametrize(("loader", "runtime"), [("fp32", "torch"), ("auto", "ggml")])
def test_it_reads_a_word_and_a_second_question_finds_the_picture_in_the_cache(server, smolvlm, loader, runtime):
    assert server.load(smolvlm, loader=loader)["runtime"] == runtime
    assert "vision" in server.http.get(f"/v1/models/{smolvlm}").json()["capabilities"]
    url = data_url(word_picture("HARBOUR"))
    first, second = (chat(server, user(by_url(url), text), max_tokens=MOST) for text in (QUESTION, "Read the text."))
    assert first.usage.prompt_tokens_details.cached_tokens < PICTURE_TOKENS
    replies = [
        (first.choices[0].message.content, None),
        (second.choices[0].message.content, second.usage.prompt_tokens_details.cached_tokens),
        *through_the_other_protocols(server, smolvlm, url),
    ]
    for text, cached in replies:
        assert "harbour" in text.lower()
        assert not text.startswith(" ")
        assert cached is None or cached > PICTURE_TOKENS
