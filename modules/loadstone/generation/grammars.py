"""Grammars, in llguidance's Lark, that keep a reply to a schema or a call to its tool, in the model's own format."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from loadstone.engine.constraint import checked_grammar, json_rule, unenforceable
from loadstone.generation.dialects.dialect import (
    ID,
    KEY,
    NAME,
    NUMBER,
    SLOT,
    TAG,
    WORDS,
    CallFormat,
    Dialect,
    Literals,
    Tags,
)
from loadstone.generation.dialects.schemas import TYPES, Schema, choices, listed_values, resolved, type_name
from loadstone.generation.tools import Function

SPACE = "/[ \\n]{0,2}/"  # SentencePiece models begin with a space
_SLOT_RULES = {ID: "/[a-zA-Z0-9]{9}/", NUMBER: "/[0-9]{1,3}/", WORDS: '" json"?'}
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$schema", "$comment"}
_NOTES |= {"$id", "$defs", "definitions", "type"}
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+\-]+(\.[a-zA-Z0-9_%+\-]+)*@[a-zA-Z0-9]+([.\-][a-zA-Z0-9]+)+",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.\-]*:([a-zA-Z0-9\-._~:/?@!$&'()*+,;=#]|%[0-9a-fA-F]{2})+",
}
_STRING_KEYS = {"minLength", "maxLength", "pattern", "format"}
_NOT_AT_THE_TOP = {"anyOf", "oneOf", "allOf", "not", "if", "$ref", "enum", "const", "minProperties", "maxProperties"}
_NOT_AT_THE_TOP |= {"patternProperties", "propertyNames", "dependentRequired", "dependentSchemas", "dependencies"}
_DEEPEST = 8  # values below that are written as JSON, which also ends a schema that refers to itself


class Rules:
    """A grammar in the making. Each method returns an expression, and may add the rules that it needs."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls, self._rules = controls, list[str]()
        self._named: dict[str, str] = {}

    def grammar(self, starts: Sequence[str], what: str = "JSON schema") -> str:
        return checked_grammar("\n".join([f"start: {' | '.join(starts)}", *self._rules]), what)

    def opened(self, mark: str, rest: str = "") -> str:
        """With any white space in the place of the mark's first."""
        return f"{SPACE} {self.text(mark.lstrip())} {rest}"

    def rule(self, body: str, prefix: str = "rule", options: str = "") -> str:
        if (key := f"{prefix}{options}: {body}") not in self._named:
            self._named[key] = name = f"{prefix}{len(self._rules)}"
            self._rules.append(f"{name}{options}: {body}")
        return self._named[key]

    def text(self, text: str) -> str:
        """A control token in it must be written as that token, and cannot be spelt out."""
        rules = ({token: f"<[{self._controls[token]}]>" for token in self._controls_in(text)}) | _SLOT_RULES
        parts = re.split(f"({'|'.join(map(re.escape, rules))})", text)
        return " ".join(rules.get(part) or _quoted(part) for part in parts if part) or '""'

    def _controls_in(self, text: str) -> list[str]:
        return sorted((token for token in self._controls if token and token in text), key=len, reverse=True)

    def call(self, form: CallFormat, heads: Sequence[str], function: Function) -> str:
        named = " | ".join(self.text(head.lstrip().replace(NAME, function.name)) for head in heads)
        schema, syntax = function.closed_schema, form.arguments
        if isinstance(syntax, Literals) and syntax.is_json:
            arguments = self.rule(json_rule(schema, may_be_compact=True))
        else:
            arguments = _Arguments(self, syntax, schema).whole()
        return self.rule(f"({named}) {arguments} {self.text(form.closing.rstrip())}")

    def raw_string(self, schema: Schema, closing: str) -> str:
        """Text with no quotes and no escapes, and the mark that ends it."""
        mark = closing.lstrip()
        controls = self._controls_in(mark)
        end = re.split("|".join(map(re.escape, controls)), mark)[0] if controls else mark  # as far as it is text
        conditions = [*_string_conditions(schema)]
        if end and not conditions:
            rest = mark.removeprefix(end)
            return f"{self.rule(f'/(?s:.*)/ {_quoted(end)}', options='[lazy]')} {self.text(rest)}"
        spelt = re.sub(r"([^\w\s<>])", lambda sign: f"\\x{{{ord(sign[0]):x}}}", end or mark).replace("\n", "\\n")
        body = self.rule(" & ".join([*(conditions or ["/(?s:.*)/"]), f"~/(?s:.*){spelt}(?s:.*)/"]), "TEXT")
        # One lexeme, or the lexer would take the start of the closing for more of the text.
        lead = closing.removesuffix(mark) + end
        return f"{self.rule(f'{body} {_quoted(lead)}', 'TEXT')} {self.text(closing.removeprefix(lead))}"


class _Arguments:
    """For syntaxes other than JSON. The keys come in the schema's order."""

    def __init__(self, rules: Rules, syntax: Literals | Tags, root: Schema) -> None:
        self._rules, self._syntax, self._root = rules, syntax, root
        self._literals: dict[tuple[str, int], str] = {}  # or a schema that refers to itself would take for ever

    def whole(self) -> str:
        schema, syntax = resolved(self._root, self._root), self._syntax
        if unknown := _keywords(schema) & _NOT_AT_THE_TOP:
            raise unenforceable(
                "JSON schema", f"this model's format for calls has no room for {min(unknown)} at the top"
            )
        if isinstance(syntax, Tags):
            return self._members(schema, {key: self._tag(syntax, key, one) for key, one in _properties(schema)}, "")
        return self._object(syntax, schema, 0)

    def _members(self, schema: Schema, members: dict[str, str], comma: str) -> str:
        rules, required = self._rules, schema.get("required") or ()
        first = later = '""'  # the members from here on, if none has been written yet, and if one has
        for key, member in reversed(members.items()):
            ways = [f"{member} {later}", f"{rules.text(comma)} {member} {later}"]
            ways = ways if key in required else [f"{ways[0]} | {first}", f"{ways[1]} | {later}"]
            first, later = map(rules.rule, ways)
        return first

    def _json(self, schema: Schema) -> str:
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        return self._rules.rule(json_rule({**shared, **schema}, may_be_compact=True))

    def _tag(self, syntax: Tags, key: str, schema: object) -> str:
        rules, closing, ways = self._rules, syntax.closing.replace(KEY, key), []

        def opened(kind: str) -> str:
            return rules.text(syntax.opening + key + syntax.middle(kind))

        for one in choices(schema, self._root):
            kind = str(one["type"]) if one.get("type") in TYPES else "object" if _keywords(one) else "string"
            if (values := listed_values(one)) is not None:
                ways += [rules.text(syntax.spelt({key: value})) for value in values]
            elif kind == "string":
                ways.append(f"{opened(kind)} {rules.raw_string(one, closing)}")
            else:
                value = '("true" | "false" | "True" | "False")' if kind == "boolean" else self._json(one)
                ways.append(f"{opened(kind)} {value} {rules.text(closing)}")
        return rules.rule(" | ".join(ways))

    def _object(self, syntax: Literals, schema: Schema, depth: int) -> str:
        rules, properties = self._rules, _properties(schema)
        members = {
            key: f"{rules.text(key + syntax.assign)} {self._literal(syntax, one, depth + 1)}"
            for key, one in (sorted(properties, key=lambda pair: pair[0].lower()) if syntax.sorts_keys else properties)
        }
        opening, closing = map(_quoted, syntax.brackets)
        return f"{opening} {self._members(schema, members, syntax.comma)} {closing}"

    def _literal(self, syntax: Literals, schema: object, depth: int) -> str:
        if (key := (json.dumps(schema), depth)) not in self._literals:
            ways = (self._literal_of_one_type(syntax, one, depth) for one in choices(schema, self._root))
            self._literals[key] = self._rules.rule(" | ".join(ways))
        return self._literals[key]

    def _literal_of_one_type(self, syntax: Literals, schema: Schema, depth: int) -> str:
        """The parser takes JSON anywhere, so that serves for whatever is not written out here."""
        rules, kind, keywords = self._rules, schema.get("type"), _keywords(schema)
        if (values := listed_values(schema)) is not None:
            return " | ".join(rules.text(syntax.value(value)) for value in values)
        if kind in ("boolean", "null"):
            return " | ".join(rules.text(syntax.value(one)) for one in (True, False, None) if type_name(one) == kind)
        if syntax.is_python:
            is_free = kind == "string" and not keywords
            return self._json(schema) + (r""" | /'([^'\\\x00-\x1f]|\\[nrt'"\\])*'/""" if is_free else "")
        if kind == "string" and keywords <= _STRING_KEYS and schema.get("format", "date") in _FORMATS:
            return f"{rules.text(syntax.quote)} {rules.raw_string(schema, syntax.quote)}"
        if (
            depth < _DEEPEST
            and kind == "array"
            and "items" in keywords
            and keywords <= {"items", "minItems", "maxItems"}
        ):
            item, least, most = (
                self._literal(syntax, schema["items"], depth + 1),
                *map(schema.get, ("minItems", "maxItems")),
            )
            if most != 0:
                more = f"{{{max(0, (least or 0) - 1)},{most - 1 if most else ''}}}"
                items = f"{item} ({rules.text(syntax.comma)} {item}){more}" if most != 1 else item
                return f'"[" ({items}){"" if least else "?"} "]"'
        is_record = "properties" in keywords and keywords <= {"properties", "required", "additionalProperties"}
        if depth < _DEEPEST and is_record and not schema.get("additionalProperties"):
            return self._object(syntax, schema, depth)
        return self._json(schema)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _keywords(schema: Schema) -> set[str]:
    """Those that say more than the type."""
    return {key for key in schema.keys() - _NOTES if not key.startswith("x-")}


def _properties(schema: Schema) -> list[tuple[str, Any]]:
    """With any that are only required."""
    listed = {**(schema.get("properties") or {})}
    listed |= {key: {} for key in schema.get("required") or () if key not in listed}
    return [(key, one) for key, one in listed.items() if one is not False]


def _string_conditions(schema: Schema) -> Iterator[str]:
    if "format" in schema and schema["format"] not in _FORMATS:
        raise unenforceable("JSON schema", f"this model's format for calls has no room for {schema['format']} strings")
    if unknown := _keywords(schema) & {"not", "allOf", "if", "$ref"}:
        raise unenforceable("JSON schema", f"this model's format for calls has no room for {min(unknown)} in a string")
    if schema.keys() & {"minLength", "maxLength"}:
        yield f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/"
    patterns = [_FORMATS[schema["format"]]] if "format" in schema else []
    if pattern := schema.get("pattern"):  # in JSON Schema it may match anywhere
        start, end = "" if pattern.startswith("^") else "(?s:.*)", "" if pattern.endswith("$") else "(?s:.*)"
        patterns.append(f"{start}({pattern.removeprefix('^').removesuffix('$')}){end}".replace(r"\d", "[0-9]"))
    for pattern in patterns:
        yield "/" + re.sub(r"\\.|[/\n]", lambda sign: {"/": r"\/", "\n": r"\n"}.get(sign[0], sign[0]), pattern) + "/"


def spellings(heads: Sequence[str]) -> list[str]:
    """With and without the spaces of JSON."""
    compact = (head.replace('": ', '":').replace(', "', ',"') for head in heads)
    return [*dict.fromkeys(head.lstrip() for head in (*heads, *compact))]


def triggers(dialect: Dialect, functions: Sequence[Function]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The shortest texts that show a call to have begun: anywhere, and only at the start of a reply."""
    others = "\0".join([*dialect.marks(with_calls=False), dialect.reasoning_closing + dialect.answer_after_reasoning])
    anywhere, at_start = list[str](), list[str]()
    for head in spellings(dialect.calls.heads):
        lead = SLOT.split(head)[0]
        tag = TAG.search(lead)
        ends = (atom.end() for atom in re.finditer(rf"{TAG.pattern}|\w+", lead) if tag and atom.end() >= tag.end())
        if own := next((lead[:end] for end in ends if lead[:end] not in others), ""):
            anywhere.append(own)
        elif lead.startswith("<") and lead not in others:
            anywhere.append(lead)
        elif head[len(lead) :].startswith(NAME):
            after = re.match(rf"{TAG.pattern}|(?s:.?)", SLOT.split(head)[1])
            names = [lead + function.name + (after[0] if after else "") for function in functions]
            (anywhere if lead else at_start).extend(names)
    return tuple(dict.fromkeys(anywhere)), tuple(dict.fromkeys(at_start))
