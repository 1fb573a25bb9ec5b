"""One tool loop for the extensions' tools and a client's, and a message that keeps its parts on the way."""

import queue
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from loadstone.chat.store.records import StoredMessage
from loadstone.chat.turns import turns_of
from loadstone.engine.events import Delta, End, Failure
from loadstone.engine.request import Request
from loadstone.generation.parser import ParsedDelta
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Function, Toolbox
from loadstone.message import Image, Message, Reasoning, Text, ToolCall, ToolResult
from loadstone.shared import SharedState
from tests.support.chats import answer, prompt_of, with_template, write_extension
from tests.support.data import TINY_LLAMA
from tests.support.dialects import HARMONY_ANSWER, HARMONY_CALL, published, speaker

EXTENSION = '''
    @extension.tool
    def add(a: int, b: int = 1) -> int:
        """Adds up."""
        return a + b

    @extension.messages
    def censor(messages, reply):
        return [Message(one.role, one.content.replace("secret", "hidden")) for one in messages]
'''
# It has a format of its own for calls. What it ends with decides how the scripted model goes on.
TEMPLATE = (
    "{% for tool in tools or () %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}({{ m.role }}){{ m.content }}{% for c in m.tool_calls or () %}"
    '<call>{"name": "{{ c.function.name }}", "input": {{ c.function.arguments | tojson }}}</call>'
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}(assistant){% endif %}"
    "{{ 'Then' if messages[-1].role == 'tool' }}"
)
ADDING, ASKING = '{"name": "add", "input": {"a": 41}}', '{"name": "weather", "input": {}}'


@pytest.fixture
def caller(app_settings, tmp_path):
    """Starts a model that calls `add`, and on reading the result writes the rest of the script."""
    write_extension(tmp_path, "maths", EXTENSION)
    with closing(SharedState(replace(app_settings, extensions=("maths",), spare_worker=False))) as shared:

        def start(*rest):
            with_template(tmp_path / "models" / "caller", [f"<call>{ADDING}", "</call>", "Then", *rest], TEMPLATE)
            shared.models.load("caller")
            return shared

        yield start


def events_of(start):
    events, found = queue.SimpleQueue(), []
    start(events.put)
    while not isinstance(event := events.get(timeout=60), End):
        assert not isinstance(event, Failure), event
        found.append(event)
    return found


def test_an_extensions_tool_is_called_in_the_models_own_format_and_later_turns_see_it(caller):
    shared = caller("It is 42.")
    chat_id = shared.chats.send(None, "A secret", {})
    assert answer(shared, chat_id).content == "It is 42."
    shared.chats.send(chat_id, "Again", {})
    turn = f"(assistant)<call>{ADDING}</call></s>(tool)42</s>"
    earlier = f"[add](user)A hidden</s>{turn}(assistant)It is 42.</s>"
    assert prompt_of(shared, chat_id) == f"{earlier}(user)Again</s>{turn}(assistant)Then"


def test_an_extensions_tool_works_beside_a_clients(caller):
    shared = caller(f"<call>{ASKING}")
    tools = Toolbox((Function("weather", "", {}),), parallel=False)
    request = GenerationRequest(messages=[Message("user", "Well?")], tools=tools)
    generation = shared.pipeline(shared.models.current, request)
    deltas = [one for one in events_of(lambda put: generation.start(put, hold=True)) if isinstance(one, ParsedDelta)]
    assert [call.name for delta in deltas for call in delta.calls] == ["weather"]
    assert ("".join(delta.answer for delta in deltas), [use.result for use in generation.tool_uses]) == ("", ["42"])
    assert generation.prompt.text.startswith("[weather][add]")


def test_a_chat_with_gpt_oss_runs_tools_and_carries_on_and_branches_in_harmonys_marks(app_settings, tmp_path):
    tool = '''
        @extension.tool
        def get_weather(city: str, days: int) -> str:
            """Rain."""
            return city * days
    '''
    write_extension(tmp_path, "weather", tool)
    for name, script in (("caller", HARMONY_CALL), ("talker", HARMONY_ANSWER)):
        speaker(tmp_path / "models" / name, published("openai-gpt-oss-120b"), script)
    thought = "<|start|>assistant<|channel|>analysis<|message|>They ask about rain.<|end|><|start|>assistant"
    with closing(SharedState(replace(app_settings, extensions=("weather",), spare_worker=False))) as shared:
        shared.models.load("caller.gguf")
        chat_id = shared.chats.send(None, "Rain?", {})
        assert answer(shared, chat_id).details["tool_calls"][0]["result"] == "123412341234"
        assert "<|" not in answer(shared, chat_id).content
        assert prompt_of(shared, chat_id).count(f"{thought} to=functions.get_weather<|channel|>commentary") == 5

        shared.models.load("talker.gguf")
        chat_id = shared.chats.send(None, "Rain?", {})
        reply = answer(shared, chat_id)
        assert reply.content == "<think>They ask about rain.</think>It is dry."
        trace = shared.chats.store.trace(reply.id)
        for text in ("<think>They ask about rain.</think>It is", trace.up_to(HARMONY_ANSWER.index("It is"), 0)):
            shared.chats.carry_on(chat_id, {}, text=text)
            assert prompt_of(shared, chat_id).endswith(f"{thought}<|channel|>final<|message|>It is")
            assert answer(shared, chat_id).content.startswith("<think>They ask about rain.</think>It is")


@pytest.mark.parametrize(("place", "before", "after"), [({"at": 22}, "Wait.", "Done."), ({}, "", "Wait.\n\nDone.")])
def test_a_stored_reply_gives_its_parts_whether_or_not_the_calls_place_was_stored(place, before, after):
    uses = [{"name": "", "arguments": "add(", "result": "Error"}, {"name": "add", "arguments": "{}", "result": "1"}]
    details = {"tool_calls": [use | place for use in uses]}
    stored = StoredMessage(7, "", None, "assistant", "<think>Hm</think>Wait.\n\nDone.", "done", details)
    first, result, last = turns_of([stored], Image, sees=False)
    assert (first.content, first.calls, last.content) == (before, [ToolCall("call_0_1", "add", {})], after)
    assert result.parts == (ToolResult("call_0_1", "1"),)
    assert Reasoning("Hm") in (first if place else last).parts


def test_a_hook_can_replace_a_messages_text_alone():
    call = ToolCall("1", "add", {})
    assert replace(Message("assistant", "old", [call]), content="new").parts == (Text("new"), call)
    assert replace(Message("user", parts=[ToolResult("1", "old")]), content="new").parts == (ToolResult("1", "new"),)


@pytest.mark.parametrize("loader", ["llama.cpp", "fp32"])
def test_embeddings_can_stand_anywhere_in_a_prompt(shared, loader):
    def scores(*prompt):
        events = events_of(lambda put: model.generate(Request(prompt, max_tokens=0, echo=True, logprobs=0), put))
        return [score.logprob for one in events if isinstance(one, Delta) for score in one.scores]

    model, tokens = shared.models.load(TINY_LLAMA.name, loader), tuple(range(300, 312))
    table = load_file(TINY_LLAMA / "model.safetensors")["model.embed_tokens.weight"].astype(np.float32)
    plain, mixed = scores(tokens), scores(tokens[:4], table[list(tokens[4:7])], tokens[7:])
    assert mixed[1:] == pytest.approx(plain[1:4] + plain[7:], abs=0.01)
