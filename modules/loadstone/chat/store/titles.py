"""A chat's title, from its first message."""

import re

_LENGTH = 60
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
