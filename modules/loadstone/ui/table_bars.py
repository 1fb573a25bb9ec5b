"""Keeps all of a table's text. Markdown splits a row at every bar, even in code, and drops the cells left over."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore

_HIDDEN = "\0"  # the parser has taken these out of the text by now
_RULE = re.compile(r"[\s>]*+\|?\s*+:?-++:?\s*+(\|\s*+:?-++:?\s*+)*+\|?\s*+")
_BAR = re.compile(r"(?<!\\)\|")
_SPANS = re.compile(
    r"(?<!`)(`{1,3})(?!`).{1,400}?(?<!`)\1(?!`)"
    r"|\$\$.{1,400}?\$\$|\\\(.{1,400}?\\\)"
    r"|(?<!\d)\$(?!\s)[^$]{1,400}(?<!\s)\$(?!\d)"
)


def keep_table_text(markdown: MarkdownIt) -> None:
    markdown.core.ruler.before("block", "hide_bars", _hide_bars)
    markdown.core.ruler.after("block", "show_bars", _show_bars)


def _hide_bars(state: StateCore) -> None:
    """In any line that may be a row. If it turns out to be something else, it gets them back all the same."""
    if "|" not in state.src:
        return
    lines = state.src.split("\n")
    hidden, columns = list(lines), 0
    for number, line in enumerate(lines):
        if number and not columns and "|" in line and _RULE.fullmatch(line):
            columns = len(_separators(line)) + 1
            hidden[number - 1] = _fitted(lines[number - 1], columns)
        elif not line.strip(" \t>") or line.lstrip(" \t>").startswith(("#", "```", "~~~")):
            columns = 0
        elif columns:
            hidden[number] = _fitted(line, columns)
    state.src = "\n".join(hidden)


def _show_bars(state: StateCore) -> None:
    for token in state.tokens:
        token.content, token.info = token.content.replace(_HIDDEN, "|"), token.info.replace(_HIDDEN, "|")


def _separators(row: str) -> list[int]:
    """Where its bars are, but for those at its edges."""
    first, last = len(row) - len(row.lstrip(" \t>")), len(row.rstrip()) - 1
    return [bar.start() for bar in _BAR.finditer(row) if bar.start() not in (first, last)]


def _fitted(row: str, columns: int) -> str:
    """With no more separators than the table needs. The likeliest to be text are hidden first."""
    bars = _separators(row)
    if len(bars) < columns:
        return row
    in_spans = {at for span in _SPANS.finditer(row) for at in range(*span.span())}
    kept = [at for at in bars if at not in in_spans]
    spaced = [at for at in kept if row[at - 1].isspace() and row[at + 1].isspace()]
    if len(kept) >= columns and len(spaced) >= columns - 1:
        kept = spaced
    letters = list(row)
    for at in set(bars) - set(kept[: columns - 1]):
        letters[at] = _HIDDEN
    return "".join(letters)
