"""A chat's title, from its first message or as it is typed."""

import re

from loadstone.errors import LoadstoneError
from loadstone.files import whole_text

_LENGTH, _LONGEST_TYPED = 60, 200
_MARKUP = re.compile(r"^\s*(```.*|#{1,6} |[>*-] )|\*\*|`", re.MULTILINE)
_SENTENCE = re.compile(r".{20,}?[.?!](?= )")


def title_of(text: str) -> str:
    title = " ".join(_MARKUP.sub("", text[:1000]).split()) or " ".join(text[:1000].split())
    if len(title) <= _LENGTH:
        return title or "Untitled"
    if sentence := _SENTENCE.match(title, 0, _LENGTH + 1):
        return sentence[0]
    words = title[:_LENGTH].rpartition(" ")[0]
    return (words if len(words) > _LENGTH // 2 else title[: _LENGTH - 1]).rstrip(" ,;:") + "…"


def typed_title(text: str) -> str:
    if not 0 < len(title := " ".join(whole_text(text).split())) <= _LONGEST_TYPED:
        raise LoadstoneError(f"A title needs from 1 to {_LONGEST_TYPED} characters.")
    return title
