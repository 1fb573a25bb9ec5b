"""Reads a call's arguments in any syntax, and writes them out as JSON while they come, typed by the tool's schema."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from loadstone.generation.dialects.dialect import KEY, TAG, CallFormat, Literals, Tags
from loadstone.generation.dialects.schemas import Schema, choices, member, type_name, types_of
from loadstone.generation.dialects.source import SPACE, Found, Mark, Marks, Reading, Source, exact, loose

Write = Callable[[str], object]

_DEEPEST = 100
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_HEX = "[0-9a-fA-F]"
_ESCAPED = dict(zip("nrtbf/\\\"'", "\n\r\t\b\f/\\\"'", strict=True))
_ESCAPES = [
    Mark("code", [r"\\", "u", "[dD]", "[89abAB]", _HEX, _HEX, r"\\", "u", "[dD]", "[c-fC-F]", _HEX, _HEX]),
    *(Mark("code", [r"\\", letter, *[_HEX] * count]) for letter, count in (("x", 2), ("u", 4), ("U", 8))),
    Mark("escape", [r"\\", r"[\s\S]"]),
]
_CDATA, _CDATA_END = (Marks([Mark("", exact(text))]) for text in ("<![CDATA[", "]]>"))
_SPACE = Marks([Mark("space", [r"\s"])])


class UnreadableError(Exception):
    """What began as a call is none."""


def read_arguments(source: Source, form: CallFormat, schema: Schema, write: Write) -> Reading[None]:
    """From after the head, and after the opening bracket if there is one. All that it writes begins valid JSON."""
    if isinstance(form.arguments, Tags):
        return _TagReader(source, form.arguments, form.closing, schema, write).read()
    return _LiteralReader(source, form.arguments, write).members(form.arguments.brackets[1], schema)


def read_value(source: Source, syntax: Literals) -> Reading[Any]:
    parts: list[str] = []
    yield from _LiteralReader(source, syntax, parts.append).value()
    return json.loads("".join(parts))


def typed(text: str, types: frozenset[str]) -> Any:
    """The value of text that came with no quotes, or with quotes that its schema does not want."""
    source = Source.of(text.strip())
    try:
        next(read_value(source, Literals()))
    except StopIteration as done:
        value = done.value
        if type_name(value) == "number" and "integer" in types and "number" not in types and value.is_integer():
            value = int(value)
        is_wanted = type_name(value) in types or "string" not in types
        if source.is_spent and is_wanted and not isinstance(value, str):
            return value
    except UnreadableError:
        pass
    return text


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@lru_cache(maxsize=16)
def _tokens(quote: str) -> Marks:
    quotes = [Mark("quote", exact(one)) for one in (quote, '"', "'")]
    return Marks([*quotes, Mark("sign", [r"[{}\[\](),:=]"]), Mark("word", [r"""[^\s{}\[\](),:="'<]{1,512}"""])])


@lru_cache(maxsize=16)
def _string_ends(quote: str, *, is_careless: bool) -> Marks:
    """Some templates for Python's calls escape nothing. There a quote ends a string only where a value can end."""
    if len(quote) > 1:
        return Marks([Mark("end", exact(quote))])
    return Marks([Mark("end", [*exact(quote), *([SPACE, r"[,:)\]}]"] if is_careless else [])]), *_ESCAPES])


class _LiteralReader:
    """Takes JSON, Python's literals and any mix of them, as models write all of those."""

    def __init__(self, source: Source, syntax: Literals, write: Write) -> None:
        self._source, self._syntax, self._write, self._depth = source, syntax, write, 0

    def members(self, closing: str, schema: Schema | None = None) -> Reading[None]:
        self._write("{")
        token, comma = (yield from self._token()), ""
        while token.text != closing:
            key = yield from self._text_of(token)
            if (yield from self._token()).text not in (":", "="):
                raise UnreadableError
            self._write(f"{comma}{_json(key)}: ")
            types = types_of(member(schema, key, schema), schema) if schema else frozenset()
            yield from self._value((yield from self._token()), types)
            token, comma = (yield from self._after_value(closing)), ", "
        self._write("}")

    def value(self) -> Reading[None]:
        yield from self._value((yield from self._token()))

    def _value(self, token: Found, types: frozenset[str] = frozenset()) -> Reading[None]:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise UnreadableError
        if token.kind == "quote" and types and "string" not in types:
            self._write(_json(typed((yield from self._text_of(token)), types)))
        elif token.kind == "quote":
            self._write('"')
            yield from self._string(token.text, lambda text: self._write(_json(text)[1:-1]))
            self._write('"')
        elif token.kind == "word":
            value = _scalar(token.text)
            is_text = "string" in types and value is not None and type_name(value) not in types
            self._write(_json(token.text if is_text else value))
        elif token.text == "{":
            yield from self.members("}")
        elif token.text in ("[", "("):
            yield from self._items("]" if token.text == "[" else ")")
        else:
            raise UnreadableError
        self._depth -= 1

    def _items(self, closing: str) -> Reading[None]:
        self._write("[")
        token, comma = (yield from self._token()), ""
        while token.text != closing:
            self._write(comma)
            yield from self._value(token)
            token, comma = (yield from self._after_value(closing)), ", "
        self._write("]")

    def _after_value(self, closing: str) -> Reading[Found]:
        token = yield from self._token()
        if token.text not in (",", closing):
            raise UnreadableError
        return (yield from self._token()) if token.text == "," else token

    def _token(self) -> Reading[Found]:
        while (yield from self._source.match(_SPACE)):
            pass
        if not (token := (yield from self._source.match(_tokens(self._syntax.quote)))):
            raise UnreadableError
        return token

    def _text_of(self, token: Found) -> Reading[str]:
        if token.kind == "sign":
            raise UnreadableError
        parts = [token.text] if token.kind == "word" else []
        if token.kind == "quote":
            yield from self._string(token.text, parts.append)
        return "".join(parts)

    def _string(self, quote: str, give: Write) -> Reading[None]:
        ends = _string_ends(quote, is_careless=self._syntax.is_python)
        while found := (yield from self._source.until(ends, give)):
            if found.kind == "end":
                self._source.put_back(len(found.text) - len(quote))
                return
            give(_character(found.text) if found.kind == "code" else _ESCAPED.get(found.text[1], found.text))
        raise UnreadableError


def _scalar(word: str) -> Any:
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
        raise UnreadableError
    return int(word) if word.lstrip("+-").isdigit() else float(word)


def _character(escape: str) -> str:
    with suppress(ValueError):
        character = str(json.loads(f'"{escape}"')) if escape[1] == "u" else chr(int(escape[2:], 16))
        if unicodedata.category(character) != "Cs":  # half of a surrogate pair is no text
            return character
    return "\ufffd"


def end_of_arguments(syntax: Tags, closing: str) -> str:
    """As much of a call's closing as tells it from another argument."""
    ends = (tag.end() for tag in TAG.finditer(closing) if not syntax.opening.startswith(closing[: tag.end()]))
    return closing[: next(ends, None)]


@lru_cache(maxsize=64)
def _tag_marks(syntax: Tags, closing: str, key: str) -> tuple[Marks, Marks, Marks]:
    """What comes before a key, after it, and after its value. Only the format's own white space is cut off a value."""
    following = {"key": loose(syntax.opening), "end": loose(end_of_arguments(syntax, closing))}
    kinds = {middle: kind for kind, middle in reversed(syntax.middles)}
    middles = [
        Mark(kind if len(kinds) > 1 else "", [*loose(text), *(f"{one}?" for one in exact(text[len(text.rstrip()) :]))])
        for text, kind in kinds.items()
    ]
    text = syntax.closing.replace(KEY, key)
    ending = [*(f"{one}?" for one in exact(text[: -len(text.lstrip())])), *loose(text)]
    return (
        Marks(Mark(kind, [SPACE, *units]) for kind, units in following.items()),
        Marks(middles),
        Marks(Mark(kind, [*ending, SPACE, *units]) for kind, units in following.items()),
    )


class _TagReader:
    """A value ends only where another argument or the call's end follows, so it may quote its own closing tag."""

    def __init__(self, source: Source, syntax: Tags, closing: str, schema: Schema, write: Write) -> None:
        self._source, self._syntax, self._closing, self._schema, self._write = source, syntax, closing, schema, write

    def read(self) -> Reading[None]:
        starts, middles, _ = _tag_marks(self._syntax, self._closing, "")
        self._write("{")
        found, comma = (yield from self._source.match(starts)), ""
        while found and found.kind == "key":
            parts: list[str] = []
            if not (middle := (yield from self._source.until(middles, parts.append))):
                break
            key = "".join(parts).strip()
            self._write(f"{comma}{_json(key)}: ")
            found, comma = (yield from self._value(key, middle.kind)), ", "
        if not found or found.kind != "end":
            raise UnreadableError
        self._write("}")

    def _value(self, key: str, stated: str) -> Reading[Found | None]:
        """`stated` is the type that the model gave it, in a format that has a place for one."""
        ends = _tag_marks(self._syntax, self._closing, key if KEY in self._syntax.closing else "")[2]
        schema = member(self._schema, key, self._schema)
        if self._syntax.has_cdata and (yield from self._source.match(_CDATA)):
            self._write('"')
            yield from self._source.until(_CDATA_END, lambda text: self._write(_json(text)[1:-1]))
            self._write('"')
            return (yield from self._source.match(ends))
        types = types_of(schema, self._schema)
        if stated == "string" and ("string" in types or not types):
            types = frozenset({"string"})
        parts: list[str] = []
        is_streamed = False

        def give(text: str) -> None:
            nonlocal is_streamed
            parts.append(text)
            if not is_streamed and "string" in types and types <= {"string", "null"}:
                if "null" in types and len("".join(parts).strip()) <= len("null"):
                    return
                is_streamed = True
                self._write('"')
            if is_streamed:
                self._write(_json("".join(parts))[1:-1])
                parts.clear()

        if found := (yield from self._source.until(ends, give)):
            self._write('"' if is_streamed else _json(self._whole("".join(parts), schema, 0)))
        return found

    def _whole(self, text: str, schema: Schema, depth: int) -> Any:
        root, syntax = self._schema, self._syntax
        types = types_of(schema, root)
        if KEY not in syntax.closing or depth > _DEEPEST:
            return typed(text, types)
        # A format that closes each value with its key writes lists and objects as more of its tags.
        if not text:
            empty = {"string": "", "array": [], "object": {}}
            return next((value for kind, value in empty.items() if kind in types), None)
        if not (children := _children(text, syntax)):
            return typed(text, types)
        if "object" in types or ("array" not in types and any(key != "item" for key, _ in children)):
            return {key: self._whole(inner, member(schema, key, root), depth + 1) for key, inner in children}
        items: Schema = next((one["items"] for one in choices(schema, root) if "items" in one), {})
        return [self._whole(inner, items, depth + 1) for _, inner in children]


def _children(text: str, syntax: Tags) -> list[tuple[str, str]]:
    """The keys and texts of the outermost tags. Empty if the text is not made of tags."""
    opening, middle = re.escape(syntax.opening), re.escape(syntax.middle("string"))
    closing = re.escape(syntax.closing).replace(KEY, "[^<>]+")
    children, depth, key, start = [], 0, "", 0
    for tag in re.finditer(f"{closing}|{opening}([^<>]+){middle}", text):
        depth += 1 if tag[1] else -1
        if tag[1] and depth == 1:
            key, start = tag[1], tag.end()
        elif not tag[1] and depth == 0:
            children.append((key, text[start : tag.start()]))
    return children if depth == 0 and text.lstrip().startswith(syntax.opening) else []
