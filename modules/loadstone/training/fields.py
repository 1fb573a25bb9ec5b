"""What the fields of training data are called."""

import re
from collections.abc import Sequence
from typing import Any

from loadstone.errors import BadFileError
from loadstone.files import whole_text

PROMPTS = ("instruction", "prompt", "question", "input", "user", "human", "query")
REPLIES = ("response", "output", "completion", "answer", "reply", "assistant", "target")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
_READ = {*PROMPTS, *REPLIES, *CONTEXTS, *SYSTEMS, "text", "messages", "conversations", "role", "content", "weight"}
_OTHER_SPELLINGS = {f"{name}s": name for name in (*PROMPTS, *REPLIES, "text")} | {
    "queries": "query",
    "replies": "reply",
    "q": "question",
    "a": "answer",
    "user_message": "user",
    "user_prompt": "prompt",
    "assistant_message": "assistant",
    "assistant_response": "response",
    "system_message": "system",
}


def usual_name(name: str) -> str:
    plain = _plain(name)
    return _OTHER_SPELLINGS.get(plain, plain)


def usual_names(pairs: Sequence[tuple[str, Any]], where: str, noun: str) -> list[tuple[str, Any]]:
    """`Questions:` becomes `question`. Of two that are read under one name, neither is chosen in silence."""
    names = [_plain(name) for name, _ in pairs]
    given, seen, renamed = set(names), set(), []
    for name, (_, value) in zip(names, pairs, strict=True):
        if name in _OTHER_SPELLINGS and _OTHER_SPELLINGS[name] not in given and not isinstance(value, list | dict):
            name = _OTHER_SPELLINGS[name]
        if name in seen and name in _READ:
            raise BadFileError(f"{where} has more than one {noun} named `{name}`. Rename or remove all but one.")
        seen.add(name)
        renamed.append((name, value))
    return renamed


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", whole_text(name).strip().strip("\ufeff#*:").strip().lower())
