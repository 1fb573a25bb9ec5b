"""Each template's own way to write a call, and reading calls out of a stream."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from loadstone.engine.tokenizers.base import LITERAL_MARK, TokenizerInfo
from loadstone.generation.parser import ParsedDelta, ReplyParser
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.generation.templates import render_chat
from loadstone.generation.tools import GENERIC, CallFormat, Function, Toolbox, in_generic_format, own_format
from loadstone.message import Message, ToolCall, ToolResult
from loadstone.settings import Limits
from tests.support.data import outside, read_json
from tests.support.tools import CITY

LISTED = CallFormat("[TOOL_CALLS][", "]", is_native=True)
BARE = CallFormat("", "", "parameters", is_native=True)
CALLS = ToolCall("first", "weather", {"city": "Oslo"}), ToolCall("second", "clock", {})
HISTORY = [
    Message("user", "Well?"),
    Message("assistant", "", CALLS),
    Message("user", parts=[ToolResult("first", "Snow<END>")]),
    Message("user", parts=[ToolResult("second", "Noon")]),
]
FUNCTIONS = [Function("weather", "Today's<END>", CITY).described, Function("clock", "", {}).described]
OWN = (
    "{% for tool in tools or () %}{{ tool | tojson }}{% endfor %}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if m.tool_calls and m.tool_calls[1:] %}{{ raise_exception('One at a time') }}{% endif %}"
    '{% for c in m.tool_calls %}<call>{"name": "{{ c.function.name }}", "input": {{ c.function.arguments | tojson }}}'
    "</call>{% endfor %}<END>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def sandbox():
    yield (running := TemplateSandbox(Limits()))
    running.close()


def facts(template, *controls, **named):
    return TokenizerInfo({text: at for at, text in enumerate(controls)}, named, frozenset(), None, False, template)


def read(pieces, form=GENERIC):
    parser, found = ReplyParser(form, Toolbox((Function("weather", "", {}), Function("clock", "", {})))), ParsedDelta()
    parts = [*map(parser.push, pieces), parser.finish()]
    for part in parts:
        found.add(part)
    assert found.calls or "".join(part.text for part in parts) == "".join(pieces)
    return found.reasoning, found.answer, [(call.name, call.arguments) for call in found.calls]


def test_a_templates_format_is_read_from_it_and_what_a_client_sends_stays_text(sandbox):
    vocabulary = facts(OWN, "<END>")
    assert own_format(sandbox, vocabulary) == CallFormat("<call>", "</call>", "input", is_native=True)
    text = render_chat(sandbox, vocabulary, HISTORY, tools=FUNCTIONS)
    assert text.count("<END>") == 5  # the question, and each call with its result
    assert text.replace(LITERAL_MARK, "").index("Snow<END>") < text.index('"name": "clock", "input"')
    assert own_format(sandbox, facts(OWN.replace("tool | tojson", "''"))) == GENERIC


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", CallFormat(is_native=True)),
        ("meta-llama-Llama-3.1-8B-Instruct", BARE),
        ("mistralai-Mistral-Nemo-Instruct-2407", LISTED),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", GENERIC),
        ("google-gemma-2-2b-it", GENERIC),
        ("microsoft-Phi-3.5-mini-instruct", GENERIC),
    ],
)
def test_published_templates(sandbox, name, wanted):
    template = read_json(outside(f"templates/{name}.json"))["chat_template"]
    vocabulary = facts(template, "<|im_end|>", "<|eot_id|>", "</s>", "[TOOL_CALLS]", bos_token="<s>", eos_token="</s>")
    form = own_format(sandbox, vocabulary)
    assert form == wanted
    if not form.is_native:
        text = render_chat(sandbox, vocabulary, in_generic_format(HISTORY, [Function("weather", "Today's", CITY)]))
    else:
        text = render_chat(sandbox, vocabulary, HISTORY, tools=FUNCTIONS)
        tools = [{"type": "function", "function": one} for one in FUNCTIONS]
        (theirs,), _ = render_jinja_template(
            [[{"role": "user", "content": "Well?"}]],
            tools,
            chat_template=template,
            add_generation_prompt=True,
            **vocabulary.named_tokens,
        )
        assert render_chat(sandbox, vocabulary, HISTORY[:1], tools=FUNCTIONS) == theirs
    assert all(part in text for part in ("Today's", '"Oslo"', "Snow", "Noon"))


OSLO, NOW = ("weather", {"city": "Oslo"}), ("clock", {})
WRITTEN = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
REPLIES = [
    (
        f"<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{WRITTEN}\n</tool_call>\nDone.",
        GENERIC,
        ("Hm.", "So.Done.", [OSLO]),
    ),
    (f'[TOOL_CALLS][{WRITTEN}, {{"name": "clock", "arguments": {{}}, "id": "a"}}]', LISTED, ("", "", [OSLO, NOW])),
    (' {"name": "weather", "parameters": "{\\"city\\": \\"Oslo\\"}"}; {"name": "clock"}', BARE, ("", "", [OSLO, NOW])),
    ('{"name": "Ada", "age": 36} is she.', BARE, ("", '{"name": "Ada", "age": 36} is she.', [])),
    ('A <tool_call>{"name": "weather", "argu', GENERIC, ("", 'A <tool_call>{"name": "weather", "argu', [])),
    ("  Use <think> or <tool_ tags. ", GENERIC, ("", "  Use <think> or <tool_ tags. ", [])),
    ("<think>Never ends </th", None, ("Never ends </th", "", [])),
]


@pytest.mark.parametrize(("text", "form", "wanted"), REPLIES)
def test_a_reply_is_sorted_and_what_is_no_call_stays_in_it(text, form, wanted):
    assert read([text], form) == read(text, form) == wanted


PARTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS][",
    "]",
    WRITTEN,
    '{"name"',
    "}",
    " ",
    "\n",
    "a",
    ",",
    "<",
]


@given(
    st.lists(st.sampled_from(PARTS), max_size=9).map("".join), st.sampled_from([GENERIC, LISTED, BARE, None]), st.data()
)
def test_it_makes_no_difference_where_the_stream_is_cut(text, form, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert read(pieces, form) == read(text, form) == read([text], form)
