"""The marks that ChatGPT leaves in a reply where it showed a citation, a link or a widget, as Markdown."""

import re
from urllib.parse import quote

from loadstone.chat.importers.reading import Reading
from loadstone.chat.importers.turns import Json, mapping, mappings, number, text

_NUMBERED = re.compile(r"【\d+(?::\d+)?†[^【】]*】")  # as it cited until 2024
# Since then, a kind and its arguments stand between characters of the private use area. Others mark a highlight.
_MARK = re.compile(f"\ue200[^\ue200\ue201]*\ue201|[\ue203\ue204\ue206]|{_NUMBERED.pattern}")
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"')  # a name that it shows as a link
_URL = re.compile("\ue200url\ue202([^\ue201\ue202]*)\ue202?([^\ue201\ue202]*)")


def with_links(said: str, metadata: Json, reading: Reading) -> str:
    references = {text(one.get("matched_text")): one for one in mappings(metadata.get("content_references"))}
    numbered = _numbered(said, mappings(metadata.get("citations")))

    def written(mark: re.Match[str]) -> str:
        if entity := _ENTITY.match(mark[0]):
            return entity[1]
        reference = references.get(mark[0], {})
        if given := text(reference.get("alt")):
            return given
        if url := _URL.match(mark[0]):
            return _link({"title": url[1], "url": url[2]}) or url[1]
        pages = [numbered.get(mark.start(), reference), *mappings(reference.get("items"))]
        if links := [*filter(None, map(_link, pages))]:
            return f"{'' if said[mark.start() - 1].isspace() else ' '}({', '.join(links)})"
        if len(mark[0]) > 1:
            reading.leave_out("citations and widgets that have no link")
        return ""

    return _MARK.sub(written, said)


def _numbered(said: str, citations: list[Json]) -> dict[int, Json]:
    """The page that each cites, by where its mark starts."""
    starts = [mark.start() for mark in _NUMBERED.finditer(said)]
    pages = {int(number(one.get("start_ix")) or 0): mapping(one.get("metadata")) for one in citations}
    # An export may count an emoji as two characters, so their order is surer than their places.
    return dict(zip(starts, map(pages.__getitem__, sorted(pages)), strict=True)) if len(starts) == len(pages) else pages


def _link(page: Json) -> str:
    if not (url := text(page.get("url"))).startswith(("http://", "https://")):
        return ""
    title = re.sub(r"[\\\[\]]", r"\\\g<0>", " ".join(text(page.get("title")).split()) or url)
    return f"[{title}]({quote(url, safe=':/?#@!$&*+,;=%~', errors='replace')})"
