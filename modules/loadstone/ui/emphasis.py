"""Tells the stars and underscores of arithmetic, code and paths from those of emphasis, which are not shown."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis

# Only scripts that put spaces between words: in the others, all emphasis is inside a run of letters.
_LETTER = "A-Za-z\u00c0-\u052f"
_OPERAND = f"{_LETTER}0-9\u00b2\u00b3\u00b9"
_OPERATOR = re.compile(rf"(?<=[{_OPERAND})\]%])\*++(?=[{_OPERAND}(\[]|[-.$]\d)")
_WILDCARD = re.compile(r"(?<=/)\*++(?=[/.])")
_DUNDER = re.compile(r"__[a-z][a-z0-9_]{0,40}__(?!\w)")
_BOLD_IN_A_WORD = re.compile(rf"(?<=[{_LETTER}])\*\*[{_LETTER}]+\*\*")
_OPENED_WORD = re.compile(r"(?<![\w*])(\*+)\w+\Z")
_LONGEST_WORD = 40


def keep_operators(markdown: MarkdownIt) -> None:
    markdown.inline.ruler.at("emphasis", _emphasis)


def _emphasis(state: StateInline, silent: bool) -> bool:
    source, start = state.src, state.pos
    if silent or source[start] not in "*_":
        return False
    if literal := _WILDCARD.match(source, start, state.posMax) or _DUNDER.match(source, start, state.posMax):
        state.pending += literal[0]
        state.pos = literal.end()
        return True
    operator, count = _OPERATOR.match(source, start, state.posMax), len(state.delimiters)
    emphasis.tokenize(state, silent)
    if operator:
        opens = bool(_BOLD_IN_A_WORD.match(source, start))
        closes = _may_close(source, start, operator.end())
        for delimiter in state.delimiters[count:]:
            delimiter.open, delimiter.close = delimiter.open and opens, delimiter.close and closes
    return True


def _may_close(source: str, start: int, end: int) -> bool:
    """As in **N**ASA, *n*th or *this*[1], but not in x**2 or a*b."""
    if source[end].isdigit():
        return False
    opened = _OPENED_WORD.search(source, max(0, start - _LONGEST_WORD), start)
    if opened and opened[1] == source[start:end]:
        return True
    return source[start - 1].isalpha() and (end - start > 1 or source[end] == "[")
