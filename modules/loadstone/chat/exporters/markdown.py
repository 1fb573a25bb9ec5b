"""A message as Markdown that other programs show as text, and that cannot spill into the turns around it."""

import re
from typing import Any

from markdown_it import MarkdownIt

# As the chat reads a message, and as other programs may.
_CHAT = MarkdownIt("js-default").disable("reference")
_OTHERS = (MarkdownIt("commonmark"), MarkdownIt("commonmark").enable("table"))
_OWN_HEADINGS = ("h1", "h2")  # the export's title and turns
_CODE_OR_MARKUP = re.compile(
    r"\\.|(?<!`)(`++).{1,2000}?(?<!`)\1(?!`)"
    r"|(?P<markup><(?=[!?]|/?[A-Za-z][A-Za-z0-9-]*+(?:[\s/>]|\Z))|&(?=#?\w++;)|!(?=\[)|\[(?=[^][]{1,999}\]:))",
    re.DOTALL,
)
_ESCAPES = {"<": "&lt;", "&": "&amp;", "!": "\\!", "[": "\\["}


def contained(text: str, *, quoted: bool = False) -> str:
    """Its own formatting stays. If any of it could still run, fetch or spill, all of it becomes a block of code."""
    text = re.sub(r"\A\s*\n", "", re.sub(r"\r\n?", "\n", text)).rstrip()
    escaped, code = _escaped(text), fenced(text)
    if quoted:
        escaped, code = _quoted(escaped), _quoted(code)
    return escaped if _is_contained(escaped) else code


def one_line(text: str) -> str:
    """For a title or a name."""
    plain = re.sub(r"[\\`*\[\]]|(?<!\w)_|#(?=#*$)", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"&(?=#?\w+;)", "&amp;", plain).replace("<", "&lt;")


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _quoted(text: str) -> str:
    return "\n".join(f"> {line}" if line else ">" for line in text.split("\n")) if text else ""


def _escaped(text: str) -> str:
    lines, tokens, done = text.split("\n"), _CHAT.parse(text), 0
    for token in tokens:
        start, end = token.map or (0, 0)
        if token.type == "inline" and start >= done:  # the cells of a row share its line
            block = _CODE_OR_MARKUP.sub(_escape, "\n".join(lines[start:end]))
            lines[start:end], done = block.split("\n"), end
    for token in tokens:
        if token.level == 0 and token.map and token.tag in _OWN_HEADINGS:
            first, last = token.map[0], token.map[1] - 1
            is_underlined = last > first
            lines[last] = f"\n{lines[last]}" if is_underlined else f"##{lines[first].lstrip()}"
    if tokens and (last_token := tokens[-1]).type == "fence" and last_token.map:
        is_closed = len(last_token.content.splitlines()) < last_token.map[1] - last_token.map[0] - 1
        if not is_closed:
            lines.append(last_token.markup)
    return "\n".join(lines)


def _escape(match: re.Match[str]) -> str:
    return _ESCAPES[match[0]] if match["markup"] else match[0]


def _is_contained(markdown: str) -> bool:
    for parser in _OTHERS:
        found: dict[str, Any] = {}
        tokens = parser.parse(f"{markdown}\n\n## Next", found)
        kinds = {part.type for token in tokens for part in (token, *(token.children or ()))}
        headings = [at for at, token in enumerate(tokens) if token.level == 0 and token.tag in _OWN_HEADINGS]
        ends_with_the_next = headings == [len(tokens) - 3, len(tokens) - 1]
        if found.get("references") or kinds & {"html_block", "html_inline", "image"} or not ends_with_the_next:
            return False
    return True
