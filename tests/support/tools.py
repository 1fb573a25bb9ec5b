"""Tools, and models that are scripted to call them."""

from tests.support import models
from tests.support.chats import with_template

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
