"""Real models that speak published dialects with real control tokens, through the official clients."""

import json

import anthropic
import jsonschema_rs
import ollama
import pytest

from tests.support.client import chat, error_of
from tests.support.dialects import FORECAST, GET_WEATHER, HARMONY_ANSWER, HARMONY_CALL, published, speaker

ASKED, THOUGHT = [{"role": "user", "content": "Weather?"}], "They ask about rain."
ARGUMENTS = {"city": "1234", "days": 3}
THEIR_TOOLS = [{"name": "get_weather", "input_schema": FORECAST}]
QWEN_MARKS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
QWEN_CALL = [
    "They", " ask", " about rain.\n", "</think>", "\n\n", "<tool_call>", "\n<function=get_weather>\n<parameter=city>\n",
    "12", "34", "\n</parameter>\n<parameter=days>\n3", "\n</parameter>\n</function>\n", "</tool_call>", "<|im_end|>",
]  # fmt: skip
GEMMA_CALL = [
    "<|channel>", "thought\n", "They", " ask", " about rain.\n", "<channel|>", "<|tool_call>", "call:get_weather{city:",
    '<|"|>', "12", "34", '<|"|>', ",days:3}", "<tool_call|>", "<|tool_response>",
]  # fmt: skip
# A GGUF and its own tokenizer on llama.cpp, and a folder and its tokenizer.json on either runtime.
CALLERS = [("oss.gguf", "llama.cpp"), ("oss", "fp32"), ("qwen.gguf", "llama.cpp"), ("gemma", "llama.cpp")]


@pytest.fixture(scope="module", autouse=True)
def _speakers(server):
    harmony = published("openai-gpt-oss-120b")
    speaker(server.models / "oss", harmony, HARMONY_CALL)
    speaker(server.models / "oss-talker", harmony, HARMONY_ANSWER)
    speaker(server.models / "qwen", published("Qwen3.5-4B"), QWEN_CALL, added=QWEN_MARKS)
    speaker(server.models / "gemma", published("google-gemma-4-31B-it"), GEMMA_CALL)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


@pytest.fixture(scope="module", params=CALLERS, ids="-".join)
def caller(server, request):
    server.load(request.param[0], loader=request.param[1])
    return request.param[0]


def test_openais_client_gets_reasoning_and_a_call_whose_arguments_stream(server, caller):
    options = {"model": caller, "messages": ASKED, "tools": [GET_WEATHER], "reasoning_effort": "high"}
    with server.client.chat.completions.stream(**options, temperature=0) as stream:
        pieces = [one.arguments_delta for one in stream if one.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()
    assert len(pieces) > 2
    for (choice,) in (streamed.choices, chat(server, **options).choices):
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("get_weather", json.dumps(ARGUMENTS))
        assert (choice.message.reasoning_content, choice.message.content or "") == (THOUGHT, "")
        assert choice.finish_reason == "tool_calls"

    def read(**more):
        said = choice.message.model_dump(exclude_none=True) | more
        messages = [*ASKED, said, {"role": "tool", "tool_call_id": call.id, "content": "Dry"}]
        return chat(server, **options | {"messages": messages, "max_tokens": 0}).usage.prompt_tokens

    assert read() > read(reasoning_content=None)


def test_anthropics_and_ollamas_clients_get_the_same(server, claude, caller):
    options = {"model": caller, "messages": ASKED, "tools": THEIR_TOOLS, "max_tokens": 99}
    with claude.stream(**options, thinking={"type": "enabled", "budget_tokens": 50}) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        reply = stream.get_final_message()
    thought, call = reply.content
    assert (thought.thinking, call.input, reply.stop_reason) == (THOUGHT, ARGUMENTS, "tool_use")
    assert ("".join(pieces), len(pieces) > 2) == (json.dumps(ARGUMENTS), True)

    def read(*blocks):
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Dry"}
        later = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        return claude.count_tokens(model=caller, messages=ASKED + later, tools=THEIR_TOOLS).input_tokens

    assert read(thought, call) > read(call)
    chunks = [
        one.message
        for one in ollama.Client(server.url).chat(caller, ASKED, tools=[GET_WEATHER], think="low", stream=True)
    ]
    assert [call.function.arguments for one in chunks for call in one.tool_calls or ()] == [ARGUMENTS]
    assert ["".join(getattr(one, part) or "" for one in chunks) for part in ("thinking", "content")] == [THOUGHT, ""]


@pytest.mark.parametrize("is_forced", [True, False])
def test_a_forced_or_strict_call_keeps_to_a_schema_that_the_model_would_break(server, caller, is_forced):
    kinds = {"city": {"type": "string", "maxLength": 2}, "days": {"type": "integer", "minimum": 5, "maximum": 7}}
    schema = FORECAST | {"properties": kinds}
    tool = GET_WEATHER | {"function": GET_WEATHER["function"] | {"parameters": schema, "strict": not is_forced}}
    options = {"tools": [tool], "parallel_tool_calls": False, "max_tokens": 150, "reasoning_effort": "high"}
    message = chat(server, ASKED, caller, tool_choice="required" if is_forced else "auto", **options).choices[0].message
    jsonschema_rs.validate(schema, json.loads(message.tool_calls[0].function.arguments))
    assert THOUGHT in message.reasoning_content  # a script that is put off its tokens starts again


def test_a_thinking_budget_is_kept_to_in_each_protocols_field(server, claude, caller):
    for field in ({"thinking_budget_tokens": 1}, {"thinking_token_budget": 1}, {"reasoning": {"max_tokens": 1}}):
        reply = chat(server, ASKED, caller, max_tokens=8, reasoning_effort="high", extra_body=field)
        assert reply.choices[0].message.reasoning_content == "They"
    reply = claude.create(model=caller, messages=ASKED, max_tokens=8, thinking={"type": "enabled", "budget_tokens": 2})
    assert reply.content[0].thinking == "They ask"


def test_a_users_marks_are_no_tokens_of_the_prompt(server, caller):
    def length(text):
        result = {"role": "tool", "tool_call_id": "a", "content": text}
        call = {"id": "a", "function": {"name": "get_weather", "arguments": "{}"}}
        messages = [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}, result]
        return chat(server, messages, caller, tools=[GET_WEATHER], max_tokens=0).usage.prompt_tokens

    marks = {"oss": ["<|channel|>", "<|end|>"], "qwen": ["</think>", "<tool_call>"], "gemma": ["<channel|>"]}
    for mark in marks[caller.removesuffix(".gguf")]:
        assert server.http.post("/v1/internal/encode", json={"text": mark}).json()["length"] == 1
        assert length(mark) - length("a") >= 2 * 3


def test_a_gpt_oss_gguf_shows_no_marks_and_has_a_second_turn(server, claude):
    messages = [*ASKED]
    for _ in range(2):
        (choice,) = chat(server, messages, "oss-talker.gguf").choices
        assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, "It is dry.")
        messages += [choice.message.model_dump(exclude_none=True), *ASKED]
    message = chat(server, messages, "oss-talker.gguf", reasoning_effort="none").choices[0].message
    assert (hasattr(message, "reasoning_content"), "<|" in message.content) == (False, False)
    begun = [*ASKED, {"role": "assistant", "content": "So"}]
    assert claude.count_tokens(model="oss-talker.gguf", messages=begun).input_tokens > 3 + (
        claude.count_tokens(model="oss-talker.gguf", messages=ASKED).input_tokens
    )
    assert "effort must be" in error_of(
        server.http.post("/v1/chat/completions", json={"messages": ASKED, "reasoning_effort": "x"})
    )


@pytest.mark.parametrize("model", ["qwen.gguf", "qwen"])
def test_a_template_can_be_put_in_the_place_of_a_models_own(server, model):
    (server.models / "mine.jinja").write_text(published("Qwen3-Coder"))  # it does not open the reasoning
    (server.home / "outside.jinja").write_text("{{ 1 }}")
    server.load(model, chat_template="mine.jinja")
    message = chat(server, ASKED, model, tools=[GET_WEATHER]).choices[0].message
    assert (message.content, len(message.tool_calls)) == (f"{THOUGHT}\n</think>", 1)
    for name in ("../outside.jinja", str(server.home / "outside.jinja"), "qwen/config.json"):
        refused = server.http.post(
            "/v1/internal/model/load", json={"model_name": model, "args": {"chat_template": name}}
        )
        assert "template" in error_of(refused)
    server.load(model, chat_template=None)
    assert chat(server, ASKED, model).choices[0].message.reasoning_content == THOUGHT
