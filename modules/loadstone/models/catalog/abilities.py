"""What a model can do, as far as its files say so without a load."""

import json
import mmap
import re
import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.listing import Fingerprint, fingerprint

Ability = Literal["vision", "tools", "reasoning", "embed", "rerank"]

_TOOLS = re.compile(r"\{%[^%]{0,200}?\b((\w+_)?tools|tool_calls)\b")  # in a statement, and not in its prose
_THINKING = re.compile(r"<think>|\[THINK\]|<\|channel\|>analysis|<seed:think>|enable_thinking|reasoning_effort")
_KEY = b"tokenizer.chat_template"
_GGUF_FIELD = struct.pack("<Q", len(_KEY)) + _KEY + struct.pack("<I", 8)  # a key, and the type of a string
_LONGEST_TEMPLATE = 2**20


def abilities_of(entry: ModelEntry) -> tuple[Ability, ...]:
    if entry.task != "generate":
        return (entry.task,)
    sees: tuple[Ability, ...] = ("vision",) if entry.sees else ()
    if entry.problem or entry.format in ("remote", "ggml", "rwkv"):
        return sees
    if entry.format == "gguf":
        sources = [(entry.path, entry.size - sum(entry.gguf_sizes.values()))]  # no more than its header is read
    else:
        sources = [
            (entry.path / name, 0) for name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
        ]
    for path, header_bytes in sources:
        if seen := fingerprint(path):
            return sees + _in_file(path, header_bytes, seen)
    return sees


def template_abilities(template: object) -> tuple[Ability, ...]:
    """A tokenizer may have several named templates, in a list."""
    if isinstance(template, list):
        template = "".join(str(one.get("template")) for one in template if isinstance(one, dict))
    text = template[:_LONGEST_TEMPLATE] if isinstance(template, str) else ""
    found: dict[Ability, object] = {
        "tools": _TOOLS.search(text),
        "reasoning": _THINKING.search(text),
    }
    return tuple(ability for ability, is_there in found.items() if is_there)


@lru_cache(maxsize=4096)
def _in_file(path: Path, header_bytes: int, _: Fingerprint) -> tuple[Ability, ...]:
    with suppress(OSError, ValueError, AttributeError, RecursionError, struct.error):  # its load will say what is wrong
        if header_bytes:
            return template_abilities(_gguf_template(path, header_bytes))
        text = path.read_text("utf-8-sig", errors="replace")
        return template_abilities(text if path.suffix == ".jinja" else json.loads(text).get("chat_template"))
    return ()


def _gguf_template(path: Path, header_bytes: int) -> str:
    """Found by its key: to parse the header would be to step through the whole vocabulary again."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (at := data.find(_GGUF_FIELD, 0, header_bytes)) < 0:
            return ""
        (length,), start = struct.unpack_from("<Q", data, at + len(_GGUF_FIELD)), at + len(_GGUF_FIELD) + 8
        return data[start : start + min(length, _LONGEST_TEMPLATE)].decode(errors="replace")
