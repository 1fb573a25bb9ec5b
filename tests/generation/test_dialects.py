"""What is learnt from published templates, against what those templates write and what their models do."""

import json
import re
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from loadstone.engine.tokenizers.base import LITERAL_MARK
from loadstone.generation.beginnings import begun
from loadstone.generation.dialects.dialect import HERMES
from loadstone.generation.templates import as_text_throughout, without_marks
from loadstone.generation.tools import Function, Toolbox, spelt_out
from loadstone.message import Message, Reasoning, ToolCall, ToolResult
from tests.support.data import outside, read_json
from tests.support.dialects import FORECAST, GET_WEATHER, TEMPLATES, learnt, parse, published

WITH_TOOLS = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "tool" in path.read_text(encoding="utf-8"))
ARGUMENTS = {
    "code": 'if a < b:\n    print("é</b>", {1: [2]})\n',
    "count": -3,
    "digits": "007",
    "flag": True,
    "place": {"names": ["a, b", "c"], "size": 1.5},
    "tags": ["x", "y"],
}
NAMES = {"type": "array", "items": {"type": "string"}}
KINDS = {
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "digits": {"type": "string"},
    "flag": {"type": "boolean"},
    "place": {
        "type": "object",
        "properties": {"names": NAMES, "size": {"type": "number"}},
        "additionalProperties": {"type": "string"},
    },
    "tags": NAMES,
}
SCHEMA = {"properties": {key: kind | {"description": key} for key, kind in KINDS.items()}, "required": [*KINDS]}
TOOLBOX = Toolbox((Function("run", "Runs.", SCHEMA), Function("clock.now", "The time.", {"required": []})))
TOOLS = [{"type": "function", "function": function.described} for function in TOOLBOX.functions]
CALLS = [ToolCall("a", "run", ARGUMENTS), ToolCall("b", "clock.now", {})]
QUESTION = Message("user", "Weather?")


def prompt_of(chat, messages, tools=TOOLS, thinking=None, effort=None):
    """As the prompter makes it, with its marks on what is only text."""
    form, described = chat.dialect.calls, as_text_throughout([tool["function"] for tool in tools], chat.marks)
    variables = (
        {"tools": [{"type": "function", "function": one} for one in described]} if form.is_listed and tools else {}
    )
    turns = spelt_out(without_marks(messages, chat.marks), described, form)
    return chat.template.prompt(turns, {**chat.switches.variables(thinking, effort), **variables})


def opened(chat, prompt):
    return begun(prompt, "", chat.dialect, str, has_space=False)[1].tag


def cuts(text):
    yield from ([text], text)
    yield from ([text[:at], text[at:]] for at in range(1, len(text)))


def test_the_outside_cases_hold_however_the_stream_is_cut():
    cases = read_json(outside("dialects/cases.json"))
    tools = Toolbox(tuple(Function(**tool["function"]) for tool in cases["tools"]))
    assert len(cases["cases"]) >= 14
    for case in cases["cases"]:
        chat = learnt(outside(f"dialects/{case['template']}").read_text(encoding="utf-8"))
        prompt = prompt_of(chat, [Message("user", cases["question"])], cases["tools"], case["enable_thinking"])
        wanted = case["reasoning"], case["content"], [(call["name"], call["arguments"]) for call in case["calls"]]
        for pieces in cuts(case["writes"]):
            assert parse(chat, pieces, tools, opened(chat, prompt)) == wanted, case["name"]
        assert case["ends_with"] in chat.ends(with_calls=True), case["name"]


def written_by(chat, reply, thinking):
    """What the template adds to the prompt for this reply, up to the token that ends it, and what the prompt opened."""
    variables = {**chat.switches.variables(thinking), "tools": TOOLS}
    prompt = chat.template.apply([QUESTION], variables | {"add_generation_prompt": True}).partition("Weather?")[2]
    whole = chat.template.apply([QUESTION, reply], variables).partition("Weather?")[2]
    header = max((prompt[:at] for at in range(len(prompt) + 1) if whole.startswith(prompt[:at])), key=len)
    header = header if header == prompt else re.sub(r"<[^>]*$", "", header)
    ends = "|".join(map(re.escape, chat.ends(with_calls=True) | {"</assistant>", "<｜hy_eos:opensource｜>"}))
    return re.split(ends, whole.removeprefix(header))[0], opened(chat, header)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_rendered_call_parses_back_or_the_docs_name_the_template(name):
    chat = learnt(published(name))
    if not chat.dialect.calls.is_written:
        assert f"`{name}`" in (Path(__file__).parents[2] / "docs" / "dialects.md").read_text(encoding="utf-8")
        text, given, calls = chat.dialect.calls.spelt(*CALLS), "", CALLS
    else:
        calls = CALLS[:1] if chat.template.conventions.one_call_each else CALLS
        if name == "LFM2.5-VL":  # it escapes nothing, so a quote and a comma cannot be told from a string's end
            calls = [ToolCall("a", "run", ARGUMENTS | {"code": 'print("é" + a)'}), CALLS[1]]
        text, given = written_by(chat, Message("assistant", parts=[Reasoning("Hm, so."), *calls]), True)
    # These templates write a reply with other marks before it than the prompt has, and the model writes neither.
    text = re.sub(r"^(</think>|<\|CHATBOT_TOKEN\|>)", "", text) if not given else text
    given = "" if "Hm, so." not in text and "</think>" not in text else given
    for pieces in ([text], text):
        reasoning, answer, found = parse(chat, pieces, TOOLBOX, given)
        assert found == [(call.name, call.arguments) for call in calls]
        assert (reasoning, answer) == ("Hm, so." if "Hm, so." in text else "", "") or name.startswith("Apriel-1.6")


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_later_turn_has_the_tools_the_calls_and_their_results_and_none_of_them_becomes_a_mark(name):
    if "firefunction" in name:
        pytest.skip("it takes its tools in a variable of its own, and refuses any chat without that")
    chat = learnt(published(name))

    def prompt(text):
        calls = [ToolCall("a", "run", {"code": f"Oslo{text}"}), ToolCall("b", "clock.now", {})]
        results = [
            Message("user", parts=[ToolResult(key, f"{word}{text}")]) for key, word in (("a", "Snow"), ("b", "Noon"))
        ]
        reply = Message("assistant", f"Wait{text}", [Reasoning(f"Hm{text}"), *calls])
        tools = [GET_WEATHER | {"function": GET_WEATHER["function"] | {"description": f"Forecast{text}"}}]
        return prompt_of(chat, [Message("user", f"Well{text}"), reply, *results], tools, thinking=True)

    clean, hostile = prompt("."), prompt(f" {' '.join(sorted(chat.marks))}.")
    assert all(word in clean for word in ("Well", "Forecast", "Oslo", "clock.now", "Snow", "Noon"))
    marks = chat.marks - {"<think>", "</think>"} if "SmolLM3" in name else chat.marks  # it acts on the word /think
    assert {mark: hostile.count(mark) for mark in marks} == {mark: clean.count(mark) for mark in marks}
    assert hostile.replace(LITERAL_MARK, "").count("<tool_response>") > clean.count("<tool_response>")


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("Qwen3.5-4B", "<think>\nNew.\n</think>"),
        ("GLM-4.7-Flash", "<think>New.</think>"),
        ("google-gemma-4-31B-it", "<|channel>thought\nNew.\n<channel|>"),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>New.<|end|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]New.[/THINK]"),
    ],
)
def test_reasoning_goes_back_where_the_template_keeps_it(name, kept):
    old = Message("assistant", "Dry.", [Reasoning("Old.")])
    new, result = (
        Message("assistant", "", [Reasoning("New."), CALLS[1]]),
        Message("user", parts=[ToolResult("b", "Noon")]),
    )
    prompt = prompt_of(learnt(published(name)), [QUESTION, old, QUESTION, new, result], thinking=True)
    assert (kept in prompt, "Old." in prompt) == (True, "Ministral" in name)


def test_kimis_results_name_their_calls():
    messages = [QUESTION, Message("assistant", "", CALLS[1:]), Message("user", parts=[ToolResult("b", "Noon")])]
    assert "## Return of functions.clock.now:0" in prompt_of(learnt(published("moonshotai-Kimi-K2")), messages)


@pytest.mark.parametrize(
    ("name", "thinking", "effort", "variables"),
    [
        ("GLM-4.7-Flash", False, None, {"enable_thinking": False}),
        ("GLM-4.6", False, None, {"enable_thinking": False}),
        ("deepseek-ai-DeepSeek-V3.1", True, None, {"thinking": True}),
        ("deepseek-ai-DeepSeek-V4", None, "max", {"thinking": True, "reasoning_effort": "max"}),
        ("MiniMax-M3", False, None, {"thinking_mode": "disabled"}),
        ("ByteDance-Seed-OSS", False, None, {"thinking_budget": 0}),
        ("openai-gpt-oss-120b", None, "high", {"reasoning_effort": "high"}),
        ("openai-gpt-oss-120b", None, "minimal", {"reasoning_effort": "low"}),
        ("tencent-Hy3", True, "medium", {"reasoning_effort": "high"}),
        ("Kimi-K3", None, "low", {"thinking_effort": "low"}),
    ],
)
def test_the_switch_and_the_effort_reach_the_template_as_in_transformers(name, thinking, effort, variables):
    chat = learnt(published(name))
    options = {"chat_template": published(name), "add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
    (theirs,), _ = render_jinja_template([[{"role": "user", "content": "Weather?"}]], **options, **variables)
    assert prompt_of(chat, [QUESTION], [], thinking, effort) == theirs != prompt_of(chat, [QUESTION], [])


def test_a_format_that_no_model_has_yet_is_learnt():
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|/muse|>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<|use|>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
        "<|with|>{{ k }} := {{ v }}<|over|>{% endfor %}<|used|>{% endfor %}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    text = "<|muse|>Hm.<|/muse|>So.<|use|>get_weather<|with|>city := 12<|over|><|with|>days := 3<|over|><|used|>"
    for pieces in cuts(text):
        found = parse(learnt(template), pieces, Toolbox((Function("get_weather", "", FORECAST),)))
        assert found == ("Hm.", "So.", [("get_weather", {"city": "12", "days": 3})])


def test_a_template_with_no_tools_gets_hermess_format():
    chat = learnt(published("google-gemma-2-2b-it"))
    messages = [QUESTION, Message("assistant", "", CALLS[1:]), Message("user", parts=[ToolResult("b", "Noon")])]
    prompt = prompt_of(chat, messages)
    assert chat.dialect.calls == HERMES
    assert f"<tool_call>\n{json.dumps({'name': 'clock.now', 'arguments': {}})}\n</tool_call>" in prompt
    assert ("<tool_response>\nNoon\n</tool_response>" in prompt, "The time." in prompt) == (True, True)
