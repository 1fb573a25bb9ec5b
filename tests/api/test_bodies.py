"""What each protocol's request becomes, and what is said of a bad one."""

import base64
import io
import json
import math
import re

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.api import content
from loadstone.api.anthropic import MessagesBody
from loadstone.api.bodies import LoadBody, _parse
from loadstone.api.jobs import JobBody
from loadstone.api.llama_server.bodies import InfillBody, NativeCompletionBody
from loadstone.api.ollama.bodies import OllamaChatBody, OllamaGenerateBody
from loadstone.api.openai.bodies import ChatBody, CompletionBody
from loadstone.api.responses.bodies import ResponsesBody
from loadstone.errors import LoadstoneError
from loadstone.message import Image, Message, Text, ToolResult
from loadstone.settings import Limits
from tests.support.client import HELLO


def picture(colour):
    PIL.Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "PNG")
    encoded = base64.b64encode(file.getvalue()).decode()
    return Image(file.getvalue()), encoded, f"data:image/png;base64,{encoded}"


(RED, RED_DATA, RED_URL), (BLUE, BLUE_DATA, BLUE_URL) = picture("red"), picture("blue")


def read(kind, /, **fields):
    return _parse(kind, json.dumps(fields).encode(), Limits())


def asked(kind, **fields):
    (request,) = read(kind, **fields).requests()
    return request


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def by_source(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_pictures_keep_their_places_among_the_text():
    wanted = [Message("user", parts=[Text("Is\nthis"), RED, Text("or this"), BLUE])]
    assert asked(ChatBody, messages=user("Is", "this", by_url(RED_URL), "or this", by_url(BLUE_URL))).messages == wanted
    blocks = user("Is", "this", by_source(RED_DATA), "or this", by_source(BLUE_DATA))
    assert asked(MessagesBody, messages=blocks).messages == wanted

    first, both = [Message("user", parts=[RED, BLUE, Text("Which?")])], [RED_DATA, BLUE_DATA]
    assert asked(OllamaChatBody, messages=[{"role": "user", "content": "Which?", "images": both}]).messages == first
    assert asked(OllamaGenerateBody, prompt="Which?", images=both).messages == first


def test_a_tools_result_may_have_pictures():
    wanted = [Message("user", parts=[ToolResult("c1", "The screen"), RED])]
    text = {"type": "text", "text": "The screen"}
    block = {"type": "tool_result", "tool_use_id": "c1", "content": [by_source(RED_DATA), text]}
    assert asked(MessagesBody, messages=user(block)).messages == wanted
    result = {"role": "tool", "tool_call_id": "c1"}
    assert asked(ChatBody, messages=[result | {"content": [text, by_url(RED_URL)]}]).messages == wanted
    assert asked(OllamaChatBody, messages=[result | {"content": "The screen", "images": [RED_DATA]}]).messages == wanted


@pytest.mark.parametrize(
    ("kind", "messages", "words"),
    [
        (ChatBody, user(by_url(RED_URL), by_url("http://127.0.0.1/a.png")), "Picture 2 is given by its address"),
        (MessagesBody, user({"type": "image", "source": {"type": "url", "url": "file:///a.png"}}), "fetches none"),
        (MessagesBody, user({"type": "image", "source": {"type": "file", "file_id": "f"}}), "no files by id"),
        (ChatBody, user(by_url(RED_URL[:-40])), "Picture 1 is not a whole"),
        (ChatBody, user({"type": "input_audio"}), "not a content part of type 'input_audio'"),
        (OllamaChatBody, [{"role": "system", "images": [RED_DATA]}], "role system"),
        (OllamaChatBody, [{"role": "user", "images": [RED_DATA] * 3}], "more than 150 pixels in all"),
    ],
)
def test_a_picture_that_cannot_be_taken(kind, messages, words, monkeypatch):
    monkeypatch.setattr(content, "MOST_REQUEST_PIXELS", 150)
    with pytest.raises(LoadstoneError, match=words):
        asked(kind, messages=messages)


def test_claude_codes_changing_header_stays_out_of_the_prompt():
    header = "x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch=a5145;"
    for system in (f"{header}You are kind; cch=1;", user(header, "You are kind; cch=1;")[0]["content"]):
        assert asked(MessagesBody, system=system, messages=HELLO).messages[0] == Message(
            "system", "You are kind; cch=1;"
        )


@pytest.mark.parametrize(("fields", "most"), [({"n_predict": 5}, 5), ({"max_tokens": -1}, None)])
def test_other_servers_ways_to_limit_a_reply(fields, most):
    assert asked(ChatBody, messages=HELLO, **fields).max_tokens == most
    assert asked(CompletionBody, prompt="a", **fields).max_tokens == most


@pytest.mark.parametrize(
    ("given_as", "seconds"),
    [(90, 90), (0.5, 0.5), ("300", 300), ("0", 0), ("-0s", 0), ("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25),
     (-1, math.inf), ("-1m", math.inf), (None, None)],
)  # fmt: skip
def test_keep_alive(given_as, seconds):
    assert read(OllamaChatBody, keep_alive=given_as).keep_alive == seconds


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        (ChatBody, {}, "`messages` is missing."),
        (ChatBody, {"messages": []}, "`messages` must not be empty."),
        (ChatBody, {"messages": [5]}, "`messages.0` must be an object."),
        (ChatBody, {"messages": [{"role": "user", "content": 5}]}, "`messages.0.content` must be text or a list."),
        (ChatBody, {"messages": [{"role": "user", "content": ["a"]}]}, "`messages.0.content.0` must be an object."),
        (ChatBody, {"messages": HELLO, "n": 0}, "`n` must be at least 1."),
        (ChatBody, {"messages": HELLO, "tool_choice": {"type": "function"}}, "`tool_choice.function` is missing."),
        (ChatBody, {"messages": HELLO, "logit_bias": {"a": 1}}, "The key `logit_bias.a` must be a whole number."),
        (CompletionBody, {"prompt": [1.5]}, "`prompt.0` must be a whole number, text or a list."),
        (OllamaChatBody, {"format": "xml"}, "`format` must be '' or 'json' or an object."),
        (OllamaChatBody, {"keep_alive": "soon"}, "`keep_alive` must be a number of seconds"),
        (NativeCompletionBody, {"prompt": [1.5]}, "`prompt` must be a text, a list of token ids and texts"),
        (NativeCompletionBody, {"prompt": {"multimodal_data": [RED_DATA]}}, "`multimodal_data` is not taken here."),
        (NativeCompletionBody, {"prompt": "a", "logit_bias": [[1, "x"]]}, "`logit_bias.0.1` must be a number."),
        (LoadBody, {"model_name": "a", "loader": "b"}, "This route has no field `loader`."),
        (JobBody, {}, "`kind` is missing."),
        (JobBody, {"kind": "dig"}, "`kind` must be one of 'download', "),
        (JobBody, {"kind": "download"}, "`repository` is missing."),
    ],
)
def test_a_bad_field_is_explained(kind, fields, words):
    with pytest.raises(LoadstoneError, match=f"^{re.escape(words)}"):
        read(kind, **fields)


_KEYS = st.sampled_from(["type", "role", "content", "text", "function", "name", "source", "image_url", "images"])
_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 2.5, "", "user", "text", "image", "function"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=6,
)


_LEAST = {kind: {"messages": HELLO} for kind in (ChatBody, MessagesBody, OllamaChatBody)} | {
    ResponsesBody: {"input": "a"},
    NativeCompletionBody: {"prompt": "a"},
    InfillBody: {"input_prefix": "a", "input_suffix": "b"},
}


@settings(max_examples=400)
@given(st.sampled_from([*_LEAST]), st.data())
def test_no_validators_words_reach_a_client(kind, data):
    fields = {**_LEAST[kind], data.draw(st.sampled_from([*kind.model_fields])): data.draw(_VALUES)}
    try:
        read(kind, **fields).unknown_fields()
    except LoadstoneError as error:
        assert re.match(r"(The key |This route has no field )?`[\w.]+` ?(must|is missing|\.)", str(error))  # noqa: PT017
