"""Messages as HTML. Tags in a message stay text, and nothing in one makes the browser fetch anything."""

import re
from collections.abc import Sequence
from functools import lru_cache
from html import escape

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import find_lexer_class_by_name
from pygments.util import ClassNotFound

from loadstone.ui.emphasis import keep_operators
from loadstone.ui.maths import add_maths
from loadstone.ui.table_bars import keep_table_text

_LONGEST_HIGHLIGHTED = 50_000
_NEW_TAB = 'target="_blank" rel="noopener noreferrer"'


def _code(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
    code, language = tokens[at].content, next(iter(tokens[at].info.split()), "")
    return (
        f'<div class="code"><div class="code-bar"><span>{escape(tokens[at].info.strip())}</span>'
        '<button type="button" data-copy="code">Copy</button></div>'
        f"<pre><code>{_highlighted(code, language).removesuffix(chr(10))}</code></pre></div>"
    )


def _highlighted(code: str, language: str) -> str:
    lexer = _lexer_class(language.lower()) if len(code) <= _LONGEST_HIGHLIGHTED else None
    return str(highlight(code, lexer(stripnl=False), HtmlFormatter(nowrap=True))) if lexer else escape(code)


@lru_cache(maxsize=256)
def _lexer_class(language: str) -> type | None:
    try:
        found: type = find_lexer_class_by_name(language)
    except ClassNotFound:
        return None
    return found


def _image_as_link(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
    address = str(tokens[at].attrGet("src"))
    return f'<a href="{escape(address)}" {_NEW_TAB}>Image: {escape(tokens[at].content or address)}</a>'


def _link(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
    return f'<a href="{escape(str(tokens[at].attrGet("href")))}" {_NEW_TAB}>'


def _number_items(state: StateCore) -> None:
    """A browser counts up from a list's first number, which would turn 1990 and 2005 into 1990 and 1991."""
    first: dict[int, str] = {}  # by level
    for token in state.tokens:
        if token.type == "ordered_list_open":
            first.pop(token.level + 1, None)
        elif token.type == "list_item_open" and token.info:
            start = first.setdefault(token.level, token.info)
            if not token.info == start == "1":  # some write every item as 1.
                token.attrSet("value", token.info)


class _ReplyMarkdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Code such as `table[i](x)` looks like a link, and would lose its brackets and what is in them."""
        return bool(re.search(r"[:/#]|\w\.[A-Za-z]", url)) and super().validateLink(url)


def _parser(markdown: MarkdownIt) -> MarkdownIt:
    add_maths(markdown)
    for rule, render in (("fence", _code), ("code_block", _code), ("image", _image_as_link), ("link_open", _link)):
        markdown.add_render_rule(rule, render)
    return markdown


# Link definitions would vanish from the text, and an entity would not show as it was written.
_FULL = _parser(_ReplyMarkdown("js-default", {"breaks": True}).disable(["reference", "entity"]))
_FULL.use(keep_operators).use(keep_table_text).core.ruler.push("number_items", _number_items)
# People paste logs and code. What they typed keeps its stars, hashes and backslashes.
_AS_TYPED = _parser(MarkdownIt("zero").enable(["fence", "backticks"]))


@lru_cache(maxsize=4096)
def render_reply(text: str) -> str:
    return str(_FULL.render(text))


@lru_cache(maxsize=4096)
def render_typed(text: str) -> str:
    return str(_AS_TYPED.render(text))


class GrowingText:
    """Renders a reply as it is written. Blocks that can no longer change are rendered once."""

    def __init__(self) -> None:
        self._settled = 0

    def update(self, text: str) -> tuple[str, str]:
        """HTML for the newly settled blocks, and for the rest."""
        tail = text[self._settled :]
        tokens = _FULL.parse(tail)
        starts = [(at, token.map[0]) for at, token in enumerate(tokens) if token.level == 0 and token.map]
        at = 0
        if len(starts) > 2:  # the last block can still turn out to continue the one before it
            at, line = starts[-2]
            self._settled += [match.end() for match in re.finditer(r"\r\n?|\n", tail)][line - 1]
        settled, rest = (_FULL.renderer.render(part, _FULL.options, {}) for part in (tokens[:at], tokens[at:]))
        return settled, rest


def code_styles() -> str:
    themes = (("friendly", ".code pre"), ("github-dark", ".dark .code pre"))
    rules = [rule for style, scope in themes for rule in HtmlFormatter(style=style).get_token_style_defs(scope)]
    return "\n".join([*rules, ".code pre .err { border: 0 }", ".dark .code pre span { background: none }"])
