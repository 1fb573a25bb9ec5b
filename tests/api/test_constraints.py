"""A field that would constrain the reply is honoured, or refused."""

import json
import re

import jsonschema_rs
import pytest

from tests.support.client import HELLO, complete, error_of, say

pytestmark = pytest.mark.no_torch
CHAT, MODEL = "/v1/chat/completions", "llama.gguf"


def both_routes(server, **fields):
    yield say(server, model=MODEL, max_tokens=60, extra_body=fields)
    yield complete(server, "Once", model=MODEL, max_tokens=60, extra_body=fields).choices[0].text


def test_a_grammar_is_kept_to(server):
    for text in both_routes(server, grammar='# two parts\nroot ::= ("yes" | "no") "\\u00e9 " code\ncode ::= [0-9]{3}'):
        assert re.fullmatch(r"(yes|no)é \d{3}", text)


def test_json_schema_is_kept_to(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    for text in both_routes(server, json_schema=schema):
        assert json.loads(text) in ({"a": 1}, {"a": 2})


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {f"p{n}": {"type": "boolean"} for n in range(600)}},
        {"properties": {"z": {"anyOf": [{"const": [n]} for n in range(2500)]}}, "required": ["z"]},
        {"properties": {"z": {"enum": [f"{n * 7919:x}" for n in range(20000)]}}, "required": ["z"]},
    ],
)
def test_a_large_schema_that_is_accepted_is_kept_to_the_end(server, schema):
    schema |= {"type": "object", "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "large", "schema": schema}}
    encoded = [server.http.post("/v1/internal/encode", json={"model": MODEL, "text": one}).json() for one in 'p095,"']
    bias = {one["tokens"][-1]: 100 - 15 * at for at, one in enumerate(encoded)}  # p0, and in a few leaps to the end
    jsonschema_rs.validate(schema, json.loads(say(server, model=MODEL, response_format=wanted, logit_bias=bias)))


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (CHAT, {"grammar": "root ::= missing"}, "That grammar cannot be enforced"),
        (CHAT, {"grammar": 'root ::= "a"', "json_schema": {}}, "cannot be combined"),
        (CHAT, {"json_schema": {}, "response_format": {"type": "json_object"}}, "not both"),
        (CHAT, {"json_schema": {"properties": {str(n): {} for n in range(2001)}}}, "2,001 properties"),
        (CHAT, {"guided_choice": ["a"]}, "`guided_choice` would constrain"),
        (CHAT, {"structured_outputs": {"regex": "a"}}, "`structured_outputs` would constrain"),
        (CHAT, {"stop_token_ids": [0]}, "`stop_token_ids` would constrain"),
        (CHAT, {"add_generation_prompt": False}, "`add_generation_prompt` must be false with"),
        ("/v1/messages", {"grammar": 'root ::= "a"'}, "`grammar` would constrain"),
        ("/v1/messages", {"output_format": {"type": "json_schema"}}, "`output_format` would constrain"),
        ("/api/chat", {"response_format": {"type": "json_object"}}, "`response_format` would constrain"),
        ("/api/chat", {"options": {"grammar": 'root ::= "a"'}}, "`options.grammar` would constrain"),
    ],
)
def test_what_cannot_be_kept_to_is_refused_before_the_reply(server, route, fields, words):
    refused = server.http.post(route, json={"model": MODEL, "messages": HELLO, "stream": True, **fields})
    assert (refused.status_code, words in refused.text) == (400, True), refused.text


def test_blank_constraints_ask_for_nothing_and_a_seed_of_minus_one_is_random(server):
    blank = {
        "grammar": "",
        "ban_eos_token": False,
        "stop_token_ids": [],
        "n_predict": -1,
        "add_generation_prompt": True,
    }
    assert len({say(server, model=MODEL, temperature=5, seed=-1, max_tokens=16, extra_body=blank) for _ in "abc"}) == 3
    assert "`tools`" in error_of(server.http.post("/v1/completions", json={"prompt": "a", "tools": [{}]}))
