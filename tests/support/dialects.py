"""Published chat templates, and real models that speak their dialects with real control tokens."""

import json
import re
from functools import lru_cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.engine.tokenizers.huggingface import _byte_level_alphabet
from loadstone.generation import sandbox
from loadstone.generation.learning.chat_format import learn
from loadstone.generation.parser import ParsedDelta, ReplyParser
from loadstone.generation.templates import Template
from loadstone.install.llama_source import source_dir
from tests.support import models
from tests.support.data import copy_model, edit_json, read_json

_WEIGHTS = "model.safetensors"
TEMPLATES = source_dir() / "models" / "templates"
# What the models' tokenizers have as control tokens, near enough.
CONTROL = re.compile(
    r"""<\|[^<>\s']+\|>|<｜[^<>\s']+｜>|｜DSML｜|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>|<seed:.os>|</?s>"""
    r"|<end_of_\w+>|<sep>|\[e~\[|\]~b\]"
)
# Their template names no mark for calls, and their tokenizer has these.
LFM_TOKENS = " <|tool_call_start|><|tool_call_end|>"
FORECAST = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "N"}},
    "required": ["city", "days"],
}
GET_WEATHER = {"type": "function", "function": {"name": "get_weather", "description": "Rain.", "parameters": FORECAST}}


def published(name):
    if not TEMPLATES.is_dir():
        pytest.skip("needs llama.cpp's source, which the installer fetches")
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


class InProcess:
    """The sandbox's own environment, without its process."""

    compiled = staticmethod(lru_cache(None)(sandbox._environment().from_string))

    def render(self, template, variables):
        if isinstance(text := sandbox._text_or_error(self.compiled, template, variables, 10**7), Exception):
            raise text
        return text


def facts_of(template):
    spelt = sorted({"<s>", "</s>", *CONTROL.findall(template + (LFM_TOKENS if "List of tools: " in template else ""))})
    controls = {text: 256 + at for at, text in enumerate(spelt)}
    return TokenizerInfo(controls, {"bos_token": "<s>", "eos_token": "</s>"}, frozenset(), None, False, template)


@lru_cache(None)
def learnt(template):
    return learn(Template(InProcess(), facts_of(template)))


def parse(chat, pieces, tools=None, given="", **options):
    """The reasoning, the answer and the calls. The pieces of each call must add up to it."""
    parser = ReplyParser(chat.dialect, tools, controls=chat.controls(with_calls=bool(tools)), **options)
    parser.begin(given)
    found, streamed = ParsedDelta(), {}
    for part in [*map(parser.push, pieces), parser.finish()]:
        found.add(part)
        for piece in part.pieces:
            streamed[piece.id] = streamed.get(piece.id, "") + piece.arguments
    assert all(json.loads(streamed[call.id]) == call.arguments for call in found.calls if call.name)
    return found.reasoning, found.answer, [(call.name, call.arguments) for call in found.calls]


def speaker(folder, template, script, *, added=(), endless_from=None):
    """A Llama that says `script`, as a folder and as `FOLDER.gguf`, with the template's marks as control tokens.

    `added` are marks that are tokens, and not control tokens. Any other item becomes a token that no prompt is split
    into. One head looks at the token before the last, so the script may repeat a mark. It must end its own turn, or go
    back to the item `endless_from`.
    """
    copy_model(folder)
    config, tokenizer = read_json(folder / "config.json"), read_json(folder / "tokenizer.json")
    vocabulary, letters = tokenizer["model"]["vocab"], {byte: one for one, byte in _byte_level_alphabet().items()}
    controls = {*facts_of(template).control_tokens, *filter(CONTROL.fullmatch, script)} - {*added}
    ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    for item in script:
        if item not in {*controls, *added}:
            ids[item] = vocabulary.setdefault("".join(letters[byte] for byte in item.encode()), len(vocabulary))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    marks = sorted({*controls, *added} - ids.keys())
    for number, mark in enumerate(marks, len(vocabulary)):
        tokenizer["added_tokens"].append({"id": number, "content": mark, "special": mark in controls, **flags})
        ids[mark] = number
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    size = len(vocabulary) + len(marks)
    edit_json(folder / "config.json", vocab_size=size, max_position_embeddings=8192)
    tokens = [ids[item] for item in script]
    tokens += [] if endless_from is None else [ids[endless_from]]
    theta = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
    weights = {
        name: np.full(one.shape, "norm" in name, np.float16) for name, one in load_file(folder / _WEIGHTS).items()
    }
    save_file(weights | _saying(tokens, size, theta), folder / _WEIGHTS, {"format": "pt"})
    models.write_gguf(folder.with_name(f"{folder.name}.gguf"), folder)
    return folder


def _saying(tokens, size, theta):
    """In the hidden state, place 0 is 1, places 32 to 63 say which token this is, and 64 to 95 which came before."""
    states = {token: state for state, token in enumerate(dict.fromkeys(tokens), 1)}  # any other is 0
    assert len(states) < 32
    embeddings, head = np.zeros((2, size, 128), np.float16)
    embeddings[:, 0] = 1
    embeddings[range(size), [32 + states.get(token, 0) for token in range(size)]] = 1
    for before, last, token in zip([None, None, *tokens], [None, *tokens], tokens, strict=False):
        head[token, 32 + states.get(last, 0)], head[token, 64 + states.get(before, 0)] = 4, 2
    query, out = np.zeros((2, 128, 128), np.float16)
    key, value = np.zeros((2, 64, 128), np.float16)
    angles = theta ** (-np.arange(16) / 16)  # RoPE turns the query onto the key at a distance of one
    query[:32, 0], key[:16, 0] = 2 * np.concatenate([np.cos(angles), -np.sin(angles)]), 2
    value[:32, 32:64], out[64:96, :32] = np.eye(32) / 8, np.eye(32)
    attention = {
        f"model.layers.0.self_attn.{n}_proj.weight": w for n, w in zip("qkvo", (query, key, value, out), strict=True)
    }
    return attention | {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}


_THOUGHT = [
    "<|channel|>",
    "analysis",
    "<|message|>",
    "They",
    " ask",
    " about rain.",
    "<|end|>",
    "<|start|>",
    "assistant",
]
HARMONY_ANSWER = [*_THOUGHT, "<|channel|>", "final", "<|message|>", "It is", " dry.", "<|return|>"]
HARMONY_CALL = [
    *_THOUGHT, "<|channel|>", "commentary", " to=functions.get_weather ", "<|constrain|>", "json", "<|message|>",
    '{"city":"', "12", '34","days":', "3}", "<|call|>",
]  # fmt: skip
