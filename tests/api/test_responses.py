"""`/v1/responses`, through the official client, with requests like those of Codex and the Agents SDK."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from loadstone.api.responses.bodies import ResponsesBody
from loadstone.api.responses.items import Item, sealed
from loadstone.api.responses.store import Block, ResponseStore, items_in
from loadstone.errors import NotFoundError, TooLargeError
from loadstone.message import Message, Reasoning, Text, ToolCall, ToolResult
from loadstone.settings import Limits
from tests.api.test_bodies import RED, RED_URL, read
from tests.support import models
from tests.support.client import HELLO, chat, error_of
from tests.support.models import GREETING
from tests.support.tools import CITY, WEATHER, write_callers

pytestmark = pytest.mark.no_torch
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "function", "name": "clock"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def responses(server):
    write_callers(server.models)
    return server.client.responses


def events_of(server, **body):
    """Each is checked against the client's own types, which it does not do by itself."""
    lines = server.http.post("/v1/responses", json={"input": "Hello", "stream": True, **body}).text.splitlines()
    events = [EVENT.validate_json(line.removeprefix("data: ")) for line in lines[1::3]]
    assert [f"event: {event.type}" for event in events] == lines[::3]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    for event in events:
        assert not hasattr(event, "item_id") or event.item_id == done[event.output_index].id
    return [event for event in events if event.type != "response.in_progress" or event is events[1]]


def kinds_of(events):
    """A run of deltas counts once."""
    kinds = [event.type.removeprefix("response.") for event in events]
    return [kind for kind, before in zip(kinds, ["", *kinds], strict=False) if kind != before]


def test_a_reply_whole_and_as_events(server, responses):
    body = {"model": "thinker", "input": "Hello", "instructions": "Be kind.", "metadata": {"a": "b"}}
    whole = Response.model_validate(server.http.post("/v1/responses", json=body).json())
    thought, _ = whole.output
    assert (whole.status, thought.content[0].text, whole.output_text) == ("completed", "Hmm so.", "Yes indeed.")
    assert (whole.instructions, whole.metadata, responses.retrieve(whole.id).output) == (
        "Be kind.", {"a": "b"}, whole.output,
    )  # fmt: skip
    counted = responses.input_tokens.count(model="thinker", input="Hello", instructions="Be kind.").input_tokens
    same = chat(server, [{"role": "system", "content": "Be kind."}, *HELLO]).usage
    assert whole.usage.input_tokens == counted == same.prompt_tokens
    assert (whole.usage.output_tokens, whole.usage.output_tokens_details.reasoning_tokens) == (6, 3)

    def item(part, text):
        steps = f"{part}.added", f"{text}.delta", f"{text}.done", f"{part}.done"
        return "output_item.added", *steps, "output_item.done"

    answer = item("content_part", "output_text")
    events = events_of(server)
    assert kinds_of(events) == ["created", "in_progress", *item("content_part", "reasoning_text"), *answer, "completed"]
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Yes indeed."
    events = events_of(server, reasoning={"summary": "auto"}, include=["reasoning.encrypted_content"], store=False)
    assert kinds_of(events)[2:-1] == [*item("reasoning_summary_part", "reasoning_summary_text"), *answer]
    thought = events[-1].response.output[0]
    assert thought.summary[0].text == "Hmm so."
    sent_back = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    assert messages_for([*HELLO, sent_back])[-1].reasoning == "Hmm so."
    with pytest.raises(openai.NotFoundError, match="kept only with `store`"):
        responses.retrieve(events[-1].response.id)

    cut = events_of(server, model="greeter", max_output_tokens=2, top_logprobs=2)[-1]
    assert (cut.type, cut.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    scores = cut.response.output[0].content[0].logprobs
    assert [(one.token, len(one.top_logprobs)) for one in scores] == [("Good", 2), (" morning", 2)]


def test_calls_and_a_conversation_that_the_server_keeps(server, responses):
    with responses.stream(model="caller", input="Hello", tools=TOOLS, instructions="Only now.") as stream:
        first = stream.get_final_response()
    said, *calls = first.output
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", {"city": "Oslo"}), ("clock", {})]
    assert kinds_of(events_of(server, tools=TOOLS))[-5:-1] == [
        "output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done",
    ]  # fmt: skip
    unfinished = events_of(server, tools=TOOLS, max_output_tokens=3)[-1].response
    assert [item.type for item in unfinished.output] == ["message"]

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Snow"} for call in calls]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    common = {"model": "greeter", "tools": TOOLS}
    kept = responses.create(input=results, previous_response_id=first.id, **common)
    others = [responses.create(input=[*HELLO, *own, *results], **common) for own in (first.output, references)]
    assert {(one.output_text, one.usage.input_tokens) for one in (kept, *others)} == {
        (GREETING, kept.usage.input_tokens)
    }

    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="There is no response"):
        responses.create(input="Again", previous_response_id=first.id)
    items = list(responses.input_items.list(kept.id, order="asc", limit=2))
    assert (items[0].content[0].text, items[1].id, len(items)) == ("Hello", said.id, 6)


def test_codexs_tools_and_the_clients_parser(server, responses):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "x"}}
    tools = [patch, {"type": "namespace", "name": "sky", "description": "", "tools": TOOLS}, {"type": "web_search"}]
    calls = ['{"name": "patch", "arguments": {"input": "a\\nb"}}', '{"name": "sky__clock", "arguments": {}}']
    models.scripted(server.models / "coder", [f"<tool_call>\n{call}\n</tool_call>" for call in calls])
    custom, inner = events_of(server, model="coder", tools=tools)[-1].response.output
    assert (custom.type, custom.input, inner.namespace, inner.name) == ("custom_tool_call", "a\nb", "sky", "clock")
    raw = responses.with_raw_response.create(input="Hi", tools=tools, extra_body={"client_metadata": {}})
    assert raw.headers["X-Loadstone-Ignored"] == "tools.web_search"

    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]

    assert isinstance(responses.parse(model="llama.gguf", input="Hi", text_format=Pet).output_parsed, Pet)
    (forced,) = responses.create(input="Hi", tools=TOOLS, tool_choice={"type": "function", "name": "weather"}).output
    assert (forced.name, [*json.loads(forced.arguments)]) == ("weather", ["city"])
    with pytest.raises(openai.BadRequestError, match="holds 2048"):
        responses.create(input=HELLO * 400)
    assert responses.create(input=HELLO * 400, truncation="auto", max_output_tokens=1).usage.input_tokens < 2048


def test_a_reply_that_fails_ends_with_that_event(server, responses):
    with responses.create(model="endless", input="Hello", stream=True) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
        server.unload()
        *_, last = stream
    assert (last.type, last.response.output[0].status) == ("response.failed", "incomplete")
    assert "cut short" in last.response.error.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": None}, "`input` is missing"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}, "No call has the `call_id` 'c'"),
        ({"input": [{"type": "web_search_call"}]}, "type 'web_search_call' cannot be read"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "Only text and pictures"),
        ({"tools": [WEATHER]}, "needs its `name` beside its `type`"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "no tools of other types"),
        ({"background": True}, "does not support `background`"),
        ({"conversation": "conv_1"}, "does not support `conversation`"),
    ],
)
def test_what_is_refused(server, fields, words):
    assert words in error_of(server.http.post("/v1/responses", json={"model": "greeter", "input": "Hi", **fields}))


def messages_for(items, **fields):
    body = read(ResponsesBody, input=items, **fields)
    body.recall(ResponseStore(Limits()))
    return body.requests()[0].messages


def test_items_become_turns():
    picture = {"type": "input_image", "image_url": RED_URL, "detail": "auto"}
    items = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [picture, {"type": "input_text", "text": "Where?"}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAB"},
        {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": "Short"}],
            "encrypted_content": sealed("Hm"),
        },
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "I will look."}]},
        {"type": "function_call", "call_id": "a", "namespace": "sky", "name": "look", "arguments": '{"at": 1}'},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "x"},
        {"type": "function_call_output", "call_id": "a", "output": [picture]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
    ]
    calls = ToolCall("a", "sky__look", {"at": 1}), ToolCall("b", "patch", {"input": "x"})
    assert messages_for(items, instructions="Be kind.") == [
        Message("system", "Be kind.\n\nBe brief."),
        Message("user", parts=[RED, Text("Where?")]),
        Message("assistant", "I will look.", [Reasoning("Hm"), *calls]),
        Message("user", parts=[ToolResult("a", ""), RED]),
        Message("user", parts=[ToolResult("b", "Done")]),
    ]


def test_the_store_is_bounded_and_counts_what_is_shared_once():
    def add(name, after=None):
        earlier = store.get(after).blocks if after else ()
        store.check_room(asked := (*earlier, Block.of([Item(role="user", content=name * 10_000)])))
        store.add({"id": name, "output": []}, asked)

    store = ResponseStore(Limits(stored_response_bytes=50_000))
    for name, after in ("a", None), ("b", None), ("c", "a"), ("d", "c"), ("e", "d"):
        add(name, after)
    with pytest.raises(NotFoundError):
        store.get("b")
    assert [item.content[0]["text"][0] for item in items_in(store.get("e").blocks)] == [*"acde"]
    assert 40_000 < store.size <= 50_000
    with pytest.raises(TooLargeError, match="stored_response_bytes"):
        add("f", "e")
    for name in "acde":
        store.delete(name)
    assert store.size == 0
