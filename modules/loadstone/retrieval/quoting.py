"""Puts passages before a message, as far as they fit, and lists them under the reply."""

import re
from collections.abc import Callable, Sequence

from loadstone.retrieval.passages import Passage

_INSTRUCTION = "Answer from these passages, if they hold the answer."
_WORDS_SHOWN, _LETTERS_SHOWN = 14, 120


def within_budget(passages: Sequence[Passage], count_tokens: Callable[[str], int], budget: int) -> list[Passage]:
    """Those for which `quoted` adds no more than `budget` tokens. The first have the first claim."""
    kept, left = list[Passage](), budget - count_tokens(quoted([], ""))
    for passage in passages:
        if (tokens := count_tokens(_entry(len(kept) + 1, passage))) <= left:
            kept.append(passage)
            left -= tokens
    return kept


def quoted(passages: Sequence[Passage], message: str) -> str:
    entries = "".join(_entry(number, passage) for number, passage in enumerate(passages, 1))
    return f"{entries}{_INSTRUCTION}\n\n{message}"


def unquoted(message: str) -> str:
    """The person's own words, where passages have been put before them already."""
    return message.rpartition(f"\n\n{_INSTRUCTION}\n\n")[2]


def with_sources(reply: str, passages: Sequence[Passage], unread: Sequence[str] = ()) -> str:
    """In Markdown. `unread` says of each file that could not be searched why not."""
    listed = [f"{at}. {_literal(one.file)}: “{_literal(_excerpt(one.text))}”" for at, one in enumerate(passages, 1)]
    parts = {"Sources": listed, "Not searched": [f"- {_literal(why)}" for why in unread]}
    added = "".join(f"\n\n**{title}**\n\n" + "\n".join(lines) for title, lines in parts.items() if lines)
    open_fence = "\n```" * (len(re.findall(r"^[^\S\n]*```", reply, re.MULTILINE)) % 2)  # of a reply that was cut short
    return f"{reply.rstrip()}{open_fence}{added}" if added else reply


def _entry(number: int, passage: Passage) -> str:
    return f"[{number}] {passage.file}\n{passage.text}\n\n"


def _excerpt(text: str) -> str:
    whole = " ".join(words := text.split())
    start = " ".join(words[:_WORDS_SHOWN])[:_LETTERS_SHOWN]
    return start if start == whole else f"{start}…"


def _literal(text: str) -> str:
    """So that it is not read as Markdown."""
    return re.sub(r"[\\`*_\[\]<>$~#|]", r"\\\g<0>", " ".join(text.split()))
