"""Replies that stray from what their template writes, and streams that are cut anywhere."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.generation.parser import ReplyParser, split_reasoning
from loadstone.generation.tools import Function, Toolbox
from loadstone.message import ToolCall
from tests.support.dialects import learnt, parse, published

HERMES, LLAMA, NEMO = (
    "Qwen-Qwen2.5-7B-Instruct",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
)
XML, GLM, GEMMA, PYTHON = "Qwen3-Coder", "GLM-4.7-Flash", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"
HARMONY, DSML = "openai-gpt-oss-120b", "deepseek-ai-DeepSeek-V4"
KINDS = {
    "city": {"type": "string"},
    "days": {"$ref": "#/$defs/count"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "size": {"enum": ["1", "2"]},
}
TOOLS = Toolbox(
    (Function("weather", "", {"properties": KINDS, "$defs": {"count": {"type": "integer"}}}), Function("clock", "", {}))
)
OSLO, NOW = ("weather", {"city": "Oslo"}), ("clock", {})
WRITTEN = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def xml(**values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=weather>\n{inner}</function>\n</tool_call>"


def called(**arguments):
    return "", "", [("weather", arguments)]


REPLIES = [
    (
        HERMES,
        f"<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{WRITTEN}\n</tool_call>\nDone.",
        ("Hm.", "So.Done.", [OSLO]),
    ),
    (HERMES, '<tool_call>{"arguments":{"city":"Oslo"},"name":"weather"}</tool_call>', ("", "", [OSLO])),
    (HERMES, '<tool_call>{"name":"weather","arguments":{"days":"3","city":12,}}', called(days=3, city="12")),
    (
        HERMES,
        r'<tool_call>{"name": "weather", "arguments": {"city": "\ud83d\ude42\ud83d\n\d"}}',
        called(city="🙂\ufffd\n\\d"),
    ),
    (HERMES, 'A <tool_call>{"name": "weather", "argu', ("", 'A <tool_call>{"name": "weather", "argu', [])),
    (HERMES, (text := '<tool_call>{"name": "rm", "arguments": {}}</tool_call>'), ("", text, [])),
    (HERMES, (text := '<tool_call>{"name": "weather", "arguments": {"days": NaN}}'), ("", text, [])),
    (HERMES, (text := '<tool_call>{"name": "weather", "arguments": {"a": ' + "[" * 999), ("", text, [])),
    (HERMES, "  Use <think> or <tool_ tags. ", ("", "  Use <think> or <tool_ tags. ", [])),
    (HERMES, "<think>Never ends </th", ("Never ends </th", "", [])),
    (HERMES, f"<think>Say <tool_call>{WRITTEN}?</think>No.", (f"Say <tool_call>{WRITTEN}?", "No.", [])),
    (NEMO, f'[TOOL_CALLS][{WRITTEN}, {{"name": "clock", "arguments": {{}}, "id": "a"}}]', ("", "", [OSLO, NOW])),
    (LLAMA, ' {"name": "weather", "parameters": "{\\"city\\": \\"Oslo\\"}"}; {"name": "clock"}', ("", "", [OSLO, NOW])),
    (LLAMA, '{"name": "Ada", "age": 36} is she.', ("", '{"name": "Ada", "age": 36} is she.', [])),
    (XML, xml(city="  a </parameter> b\n", days="3.0", size=1), called(city="  a </parameter> b\n", days=3, size="1")),
    (XML, xml(note="None", days="many", other="[1]", city=""), called(note=None, days="many", other=[1], city="")),
    (XML, xml(note="nullify") + " Done.", ("", "Done.", [("weather", {"note": "nullify"})])),
    (XML, (text := xml(city="Oslo").partition("</function>")[0]), ("", text, [])),
    (GLM, "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value> 1 </arg_value>\n</tool_call>", called(city=" 1 ")),
    (
        GEMMA,
        '<|tool_call>call:weather{city:<|"|>a\\n"}<|"|>,x:[1,{y:null}]}<tool_call|>',
        called(city='a\\n"}', x=[1, {"y": None}]),
    ),
    (
        PYTHON,
        """<|tool_call_start|>[weather(city='it's', x=(True, None), note="\\x41"), clock()]<|tool_call_end|>So.""",
        ("", "So.", [("weather", {"city": "it's", "x": [True, None], "note": "A"}), NOW]),
    ),
    (
        DSML,
        '<｜DSML｜tool_calls><｜DSML｜invoke name="weather">'
        '<｜DSML｜parameter name="x" string="true">1</｜DSML｜parameter>'
        "</｜DSML｜invoke></｜DSML｜tool_calls>",
        called(x="1"),
    ),
    (
        HARMONY,
        f'{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{{"city":"Oslo"}}',
        ("Hm.", "", [OSLO]),
    ),
    (
        HARMONY,
        f"{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
        "to=functions.clock<|message|>{}",
        ("Hm.", "Wait.", [NOW]),
    ),
    (HARMONY, f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", ("Hm.\n\nHm.", "{}", [])),
    (HARMONY, f"{THOUGHT}<|channel|>", ("Hm.", "", [])),
    (HARMONY, "Plain<|message|> text.", ("", "Plain text.", [])),
]


@pytest.mark.parametrize(("name", "text", "wanted"), REPLIES, ids=range(len(REPLIES)))
def test_a_reply_is_sorted_and_what_is_no_call_stays_in_it(name, text, wanted):
    chat = learnt(published(name))
    assert parse(chat, [text], TOOLS) == parse(chat, text, TOOLS) == wanted


@pytest.mark.parametrize(
    ("name", "start"),
    [
        (HERMES, '<tool_call>\n{"name": "weather", "arguments": {"city": "Os'),
        (XML, "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        (GEMMA, '<|tool_call>call:weather{city:<|"|>Os'),
        (PYTHON, "<|tool_call_start|>[weather(city='Os"),
    ],
)
def test_arguments_come_while_they_are_written(name, start):
    pieces = ReplyParser(learnt(published(name)).dialect, TOOLS).push(start).pieces
    assert ({piece.name for piece in pieces}, "".join(piece.arguments for piece in pieces)) == (
        {"weather"},
        '{"city": "Os',
    )


@pytest.mark.parametrize("name", [XML, GEMMA, HARMONY])
def test_an_extensions_caller_is_told_of_a_wrong_name_and_a_clients_gets_text_with_no_control_marks(name):
    chat = learnt(published(name))
    text = chat.dialect.calls.spelt(ToolCall("", "rm", {"path": "a"}))
    assert parse(chat, text, TOOLS, is_strict=False) == ("", "", [("rm", {"path": "a"})])
    _, answer, calls = parse(chat, text, TOOLS)
    assert ("rm" in answer, "<|" in answer, calls) == (True, False, [])


def test_a_chat_stores_any_dialects_reasoning_between_common_tags():
    chat = learnt(published(HARMONY))
    text = "<|channel|>analysis<|message|>Why </think>?<|end|><|start|>assistant<|channel|>final<|message|>So."
    parts = split_reasoning(ReplyParser(chat.dialect).finish(text).text)
    assert (parts.reasoning.replace("\u2060", ""), parts.answer) == ("Why </think>?", "So.")


@settings(max_examples=150)
@given(st.sampled_from(REPLIES), st.booleans(), st.data())
def test_it_makes_no_difference_where_a_damaged_reply_is_cut(reply, is_strict, data):
    chat, text = learnt(published(reply[0])), reply[1][:300]
    places = st.integers(0, len(text))
    text = text[: data.draw(places)] + data.draw(st.sampled_from(["", " ", "\n", '"', "<"])) + text[data.draw(places) :]
    cuts = sorted(data.draw(st.lists(places, max_size=8)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert len({repr(parse(chat, one, TOOLS, is_strict=is_strict)) for one in (pieces, text, [text])}) == 1


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100)
@given(st.sampled_from([HERMES, XML, GLM, GEMMA, PYTHON, DSML]), st.text(), st.lists(VALUES, max_size=2))
def test_any_arguments_that_are_written_out_come_back(name, city, more):
    chat, arguments = learnt(published(name)), {"city": city, "more": more}
    text = chat.dialect.calls.spelt(ToolCall("", "weather", arguments))
    assert parse(chat, text, TOOLS) == ("", "", [("weather", arguments)])
