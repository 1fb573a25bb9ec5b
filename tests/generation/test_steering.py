"""The engine's loop on logits that know no format, so that only the grammar or the budget can make a reply right."""

from functools import lru_cache

import jsonschema_rs
import numpy as np
import pytest

from loadstone.engine.events import Delta, Failure
from loadstone.engine.request import Request
from loadstone.engine.sampling import Sampling
from loadstone.engine.sequence import Sequence
from loadstone.engine.tokenizers.base import Tokenizer
from loadstone.errors import LoadstoneError
from loadstone.generation.request import GenerationRequest
from loadstone.generation.steering import grammar_for, thinking_for
from loadstone.generation.tools import Function, Toolbox, stop_strings
from loadstone.message import ToolCall
from tests.support.dialects import learnt, parse, published

# One for each way to write a call.
WITH_TOOLS = [
    "Apertus-8B-Instruct", "Cohere2MoE", "GLM-4.7-Flash", "Kimi-K3", "LFM2.5-8B-A1B", "MiniMax-M3",
    "Mistral-Small-3.2-24B-Instruct-2506", "Qwen-Qwen3-0.6B", "Qwen3-Coder", "deepseek-ai-DeepSeek-V4",
    "google-gemma-4-31B-it", "meetkai-functionary-medium-v3.2", "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407", "moonshotai-Kimi-K2", "muse-spark", "openai-gpt-oss-120b",
    "thinkingmachines-Inkling-2-Small",
]  # fmt: skip
REASONERS = ["Qwen-Qwen3-0.6B", "openai-gpt-oss-120b", "google-gemma-4-31B-it", "Kimi-K3", "muse-spark", "Cohere2MoE"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 90},
        "code": {"type": "string", "pattern": r"^[A-C]/\d$"},
        "pet": {"anyOf": [{"$ref": "#/$defs/pet"}, {"type": "null"}]},
        "sure": {"type": "boolean"},
        "days": {"type": "array", "items": {"type": "string", "format": "uuid"}, "minItems": 1, "maxItems": 2},
        "home": {"type": "object", "properties": {"pet": {"$ref": "#/$defs/pet"}}, "additionalProperties": False},
    },
    "required": ["name", "age", "code", "days"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "naïve dog"]}},
}
PERSON, CLOCK = Function("person", "", SCHEMA, is_strict=True), Function("clock", "", {})
END = 0


@lru_cache(None)
class Bytes(Tokenizer):
    def __init__(self, name):
        self.facts = learnt(published(name)).template.tokenizer
        self.pieces = [b"", *(bytes([byte]) for byte in range(1, 256)), *map(str.encode, self.facts.control_tokens)]

    def piece(self, token):
        return self.pieces[token]

    def split(self, text):
        data, tokens = text.encode(), []
        while data:
            tokens.append(
                next((at for at in range(256, len(self.pieces)) if data.startswith(self.pieces[at])), data[0])
            )
            data = data[len(self.pieces[tokens[-1]]) :]
        return tokens


def reply(name, wish="", place="start", **asked):
    """Parsed, and as tokens. The model tries to write its `wish` and to end. Where it may not, it writes anything."""
    chat, tokenizer, request = learnt(published(name)), Bytes(name), GenerationRequest(**asked)
    dialect, controls = chat.dialect, tokenizer.facts.control_tokens
    engines = Request(
        ((1,),),
        Sampling(temperature=0),
        max_tokens=900,
        end_tokens=frozenset({END}),
        grammar=grammar_for(request, dialect, controls, place),
        thinking=thinking_for(request, dialect, place, dialect.reasoning_opening.strip()),
        shown_tokens=frozenset(controls[text] for text in chat.controls(with_calls=True)),
    )
    events, wished, random = [], tokenizer.split(wish), np.random.default_rng(len(name))
    sequence = Sequence(engines, tokenizer, 4096, events.append)
    while not sequence.done:
        logits = random.random((1, len(tokenizer.pieces)), np.float32)
        logits[0, wished.pop(0) if wished else END] = 9
        sequence.take(logits, [])
    assert not isinstance(events[-1], Failure), events[-1]
    assert events[-1].reason == "stop"
    texts = [event.text for event in events if isinstance(event, Delta)]
    return parse(chat, texts, request.tools, "<think>" if place == "reasoning" else ""), sequence.keys[1:]


def assert_one_person(found):
    ((name, arguments),) = found[2]
    assert name == "person"
    jsonschema_rs.validate(SCHEMA, arguments)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_forced_call_is_in_the_models_own_format_with_its_own_tokens(name):
    found, tokens = reply(name, tools=Toolbox((PERSON, CLOCK), forced=("person",)), thinking=False)
    assert_one_person(found)
    assert found[:2] == ("", "")
    controls, head = Bytes(name).facts.control_tokens, learnt(published(name)).dialect.calls.head
    assert {token for text, token in controls.items() if text in head} <= {*tokens}


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_strict_call_that_the_model_begins_keeps_to_its_schema(name):
    form = learnt(published(name)).dialect.calls
    head = form.spelt(ToolCall("", "person", {"wrong": 1})).rpartition("wrong")[0]
    assert_one_person(reply(name, f"{head}wrong", tools=Toolbox((PERSON, CLOCK)))[0])
    assert reply(name, "No person is needed.", tools=Toolbox((PERSON, CLOCK)))[0][1:] == ("No person is needed.", [])


@pytest.mark.parametrize("name", REASONERS)
def test_reasoning_is_free_before_a_forced_call_or_a_schema_and_cannot_end_the_reply(name):
    thought = learnt(published(name)).dialect.reasoning_opening.strip() + "Hm"
    found, _ = reply(name, thought, tools=Toolbox((PERSON,), forced=("person",)))
    assert_one_person(found)
    assert found[:2] == ("Hm", "")
    assert reply(name, "Hm", "reasoning", schema={"const": [1]})[0] == ("Hm", "[1]", [])
    assert reply(name, "Hm", "reasoning", gbnf='root ::= "yes"')[0] == ("Hm", "yes", [])
    assert reply(name, gbnf='root ::= "yes"')[0] == ("", "yes", [])


def test_a_strict_call_is_not_begun_by_reasoning_about_one():
    found, _ = reply(REASONERS[0], "<think>Use <tool_call>?</think>No.", tools=Toolbox((PERSON,)))
    assert found == ("Use <tool_call>?", "No.", [])


@pytest.mark.parametrize("name", REASONERS)
@pytest.mark.parametrize("budget", [0, 5])
def test_a_thinking_budget_is_kept_to_and_the_answer_follows(name, budget):
    (reasoning, answer, _), _ = reply(name, "a" * 99, "reasoning", thinking_budget=budget)
    assert (reasoning, {*answer}) == ("a" * budget, {"a"})
    opening = learnt(published(name)).dialect.reasoning_opening.strip()
    assert reply(name, opening + "a" * 99, thinking_budget=budget)[0][0] == "a" * budget
    assert reply(name, f"So {opening[:4]}" + "a" * 99, thinking_budget=budget)[0][1].endswith("a" * 99)


def test_what_a_format_cannot_hold_is_refused():
    function = Function("f", "", {"properties": {"a": {"type": "string", "format": "ipv6"}}})
    with pytest.raises(LoadstoneError, match="no room for ipv6 strings"):
        reply("Qwen3-Coder", tools=Toolbox((function,), forced=("f",)))


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_stop_after_one_call_comes_no_sooner_than_that(name):
    dialect, call = learnt(published(name)).dialect, ToolCall("", "person", {"name": "Ada", "age": 3})
    text = dialect.reasoning_opening + dialect.reasoning_closing + dialect.calls.spelt(call)
    for stop in stop_strings(dialect, Toolbox((PERSON,), parallel=False)):
        assert stop not in text[: text.rindex("3")]


def test_a_schema_that_refers_to_itself_is_kept_to():
    node = {"type": "object", "properties": {key: {"$ref": "#/$defs/node"} for key in "abcdefgh"}}
    schema = {"properties": {"tree": {"$ref": "#/$defs/node"}}, "required": ["tree"], "$defs": {"node": node}}
    wish = "<|tool_call>call:f{tree:{b:{h:{}}}}<tool_call|>"
    found, _ = reply("google-gemma-4-31B-it", wish, tools=Toolbox((Function("f", "", schema),), forced=("f",)))
    assert found[2] == [("f", {"tree": {"b": {"h": {}}}})]
