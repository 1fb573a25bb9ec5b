"""Finds formulas in Markdown and turns them into MathML, which browsers draw by themselves."""

import re
from functools import lru_cache
from html import escape, unescape
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

_LONGEST = 4000
_MATHS_SIGN = re.compile(r"[\\^_=]")
_PRICE_AND_WORDS = re.compile(r"\d.*\s[^\W\d]{2}")
# Pandoc's rule tells a formula from two prices: no space inside the dollars, and no digit just outside them.
_INLINE = re.compile(
    r"\$\$(?P<display>[^`]{1,4000}?)\$\$"
    r"|\\\((?P<round>[^`]{1,4000}?)\\\)"
    r"|\\\[(?P<square>[^`]{1,4000}?)\\\]"
    r"|(?<!\d)\$(?P<tight>(?![\s$])(?:\\.|[^$`\\\n]){1,4000}?(?<!\s))\$(?!\w)"
    r"|(?<!\d)\$ (?P<spaced>(?:\\.|[^$`\\\n]){1,4000}?) \$(?! ?\d)"
)
_BLOCKS = {"$$": "$$", "\\[": "\\]"}
_TAGS = {
    "math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "ms", "mfrac", "msqrt", "mroot", "mstyle", "mpadded",
    "mphantom", "menclose", "msub", "msup", "msubsup", "munder", "mover", "munderover", "mtable", "mtr", "mtd",
}  # fmt: skip
_ATTRIBUTES = {
    "accent", "columnalign", "display", "displaystyle", "fence", "form", "largeop", "linethickness", "lspace",
    "mathvariant", "maxsize", "minsize", "movablelimits", "notation", "rspace", "scriptlevel", "stretchy", "width",
}  # fmt: skip


def add_maths(markdown: MarkdownIt) -> None:
    markdown.inline.ruler.before("escape", "maths", _inline)
    markdown.block.ruler.before("fence", "maths", _block, {"alt": ["paragraph", "blockquote", "list"]})
    markdown.add_render_rule("maths", lambda _, tokens, at, *__: _html(tokens[at].content, tokens[at].markup))


def _inline(state: StateInline, silent: bool) -> bool:
    match = _INLINE.match(state.src, state.pos, state.posMax)
    if match is None or match.lastgroup is None:
        return False
    kind, formula = match.lastgroup, match[match.lastgroup]
    # These spellings are also how escaped brackets and loose prices are written.
    doubtful = kind in ("square", "spaced") or (kind == "tight" and _PRICE_AND_WORDS.match(formula))
    if doubtful and not _MATHS_SIGN.search(formula):
        return False
    if not silent:
        token = state.push("maths", "math", 0)
        token.content, token.markup = formula, "block" if kind in ("display", "square") else "inline"
    state.pos = match.end()
    return True


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own. Its lines may look like list items or underlined headings."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].strip()

    closing = _BLOCKS.get(line(start))
    last = next((n for n in range(start + 1, min(end, start + 100)) if line(n) == closing), None) if closing else None
    if last is None:
        return False
    if not silent:
        token = state.push("maths", "math", 0)
        token.content, token.markup = "\n".join(line(n) for n in range(start + 1, last)), "block"
        token.map, state.line = [start, last + 1], last + 1
    return True


@lru_cache(maxsize=1024)
def _html(formula: str, display: str) -> str:
    source = f'<code class="formula-source">{escape(formula)}</code>'
    if len(formula) > _LONGEST:
        return source
    try:
        # The converter knows `aligned` only under this name, and numbers no equation in it.
        latex = formula.replace("{aligned}", "{align*}")
        latex = re.sub(r"(?<!\\)%", r"\\%", latex)  # a bare one would hide the rest of its line, as a comment
        drawn = _serialize(convert_to_element(latex, display=display))
    except Exception:  # it has an exception class for each way that LaTeX can be wrong
        return source
    return f'<span class="formula {display}" title="{escape(formula)}">{drawn}</span>'


def _serialize(element: Element) -> str:
    """The converter's own output lets markup in `\\text{}` and `\\href{}` through. This lets none through."""
    tag = element.tag if element.tag in _TAGS else "mrow"
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if name in _ATTRIBUTES)
    return f"<{tag}{attributes}>{escape(unescape(element.text or ''))}{''.join(map(_serialize, element))}</{tag}>"
