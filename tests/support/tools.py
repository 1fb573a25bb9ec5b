"""Tools, and models that are scripted to call them."""

import json

from tests.support import models
from tests.support.chats import with_template
from tests.support.client import chat

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock", "description": None}}
SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 3, "maximum": 90}, "pet": {"$ref": "#/$defs/pet"}},
    "required": ["age", "pet"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "naïve dog"]}},
}


def write_callers(folder):
    calls = [
        "Let me look.", "\n<tool_", 'call>\n{"name": "weather", ', '"arguments": {"city": "Oslo"}}', "\n</tool_call>\n",
        '<tool_call>{"name": "clock", "arguments": {}}</tool_call>',
    ]  # fmt: skip
    models.scripted(folder / "caller", calls)
    opens = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]<think>\n"
    with_template(folder / "thinker", ["Hmm", " so.", "\n</think>", "\n\nYes", " indeed."], opens)


def fits_schema(value):
    return value.keys() == {"age", "pet"} and 3 <= value["age"] <= 90 and value["pet"] in ("cat", "naïve dog")


def assert_keeps_to_a_schema(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    replies = chat(server, response_format=wanted, temperature=1.5, n=3, max_tokens=99).choices
    assert [fits_schema(json.loads(one.message.content)) for one in replies] == [True] * 3
