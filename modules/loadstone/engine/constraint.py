"""Keeps a reply to a grammar, by llguidance's masks. It works on logits, so on every runtime alike."""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np

from loadstone.engine.request import Grammar
from loadstone.engine.runtime import FloatArray
from loadstone.engine.thinking import ThinkingWatch
from loadstone.engine.tokenizers.base import Tokenizer
from loadstone.errors import LoadstoneError

_SPECIAL = b"\xff"  # llguidance's mark for a token that is no text
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_LONGEST_TRIGGER = 512  # bytes
_MOST_PROPERTIES = 2000  # of one object. The time to compile it grows with their square


class Constraint:
    def __init__(
        self, grammar: Grammar, tokenizer: Tokenizer, end_tokens: Collection[int], thinking: ThinkingWatch
    ) -> None:
        self._grammar, self._tokenizer, self._end_tokens = grammar, tokenizer, frozenset(end_tokens)
        self._thinking, self._trigger = thinking, _trigger(grammar)
        self._source = "" if self._trigger else grammar.source  # the one in force
        self._is_paused = thinking.is_open
        self._recent = self._begun = b""  # the text in which a trigger is looked for; the text from a trigger on
        self._matcher: Any = None

    @property
    def is_on(self) -> bool:
        return bool(self._source) and not self._is_paused

    @property
    def is_owed(self) -> bool:
        """The reply is still reasoning, and must not end there."""
        return bool(self._source) and self._is_paused

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher and self._matcher.is_stopped())

    def apply(self, logits: FloatArray) -> FloatArray:
        if self.is_on and self._matcher is None:
            self._start(len(logits))
        if not self.is_on:
            return logits
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.where(np.unpackbits(mask, bitorder="little")[: len(logits)], logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        """After the watch on thinking has."""
        if self._thinking.is_open and (self._trigger or self._grammar.after_reasoning):
            self._is_paused, self._source = True, self._grammar.after_reasoning
            self._matcher, self._recent = None, b""
        elif self._is_paused:
            self._is_paused = False
        elif self._source:
            self._matcher.consume_token(token)
            self._check()
            if self._trigger and self.is_complete:
                self._source, self._matcher = "", None
        elif self._trigger:
            self._recent += self._tokenizer.piece(token)
            if found := self._trigger.search(self._recent):
                self._source, self._begun, self._recent = self._grammar.source, self._recent[found.start(1) :], b"."
            elif len(self._recent) > 2 * _LONGEST_TRIGGER:
                self._recent = b"." + self._recent[-_LONGEST_TRIGGER:]

    def _start(self, vocab_size: int) -> None:
        tokenizer = _llguidance_tokenizer(self._tokenizer, vocab_size, self._end_tokens)
        self._matcher = _compiled(tokenizer, self._source).deep_copy()
        begun = self._tokenizer.split_inside(self._begun.decode(errors="replace")) if self._begun else []
        if self._matcher.try_consume_tokens(begun) < len(begun):  # the trigger's last token ran on into something else
            self._source, self._matcher = "", None

    def _check(self) -> None:
        if self._matcher.is_error():
            raise LoadstoneError(f"The reply could not be kept to its schema: {self._matcher.get_error()[:300]}")


def _trigger(grammar: Grammar) -> re.Pattern[bytes] | None:
    if not (grammar.triggers or grammar.first_triggers):
        return None
    anywhere, first = (
        b"|".join(re.escape(text.encode()) for text in texts) or b"(?!)"
        for texts in (grammar.triggers, grammar.first_triggers)
    )
    return re.compile(rb"(?:\A\s*(?=%b)|(?=%b))(.)" % (first, anywhere), re.DOTALL)


@lru_cache(maxsize=8)  # a request is checked before its model is loaded, and needs the result after
def checked_grammar(rules: str, what: str = "JSON schema") -> str:
    """From llguidance's Lark. It is compiled here, so that a schema that it cannot keep is refused at once."""
    from llguidance import LLMatcher

    source = LLMatcher.grammar_from_lark(rules)
    if problem := LLMatcher.validate_grammar(source, limits=_parser_limits()):
        raise unenforceable(what, problem.split("\n")[0].rpartition("JSON schema: ")[2])
    return source


def gbnf_rule(text: str) -> str:
    """From a grammar in llama.cpp's notation."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        rules = gbnf_to_lark(_ESCAPE.sub(_spelt_out, text))
    except Exception as error:  # the library raises nothing narrower
        raise unenforceable("grammar", str(error).split("\n")[0]) from None
    return f"%lark {{\n{rules}\n}}"


def json_rule(schema: dict[str, Any], *, may_be_compact: bool = False) -> str:
    """On one line. A small model that may add white space can go on adding it for ever."""
    if (count := _most_properties(schema)) > _MOST_PROPERTIES:
        raise unenforceable("JSON schema", f"an object has {count:,} properties, and {_MOST_PROPERTIES:,} is the most")
    space = " ?" if may_be_compact else " "
    layout = {
        "whitespace_flexible": False,
        "item_separator": f",{space}",
        "key_separator": f":{space}",
        "coerce_one_of": True,
    }
    return f"%json {json.dumps({**schema, 'x-guidance': layout})}"


def _spelt_out(escape: re.Match[str]) -> str:
    """llguidance's converter drops the leading zeros of a \\u escape, and then cannot read it."""
    code = int(escape[1] or escape[2] or "0", 16)
    return chr(code) if code >= 0x80 else escape[0]


def _most_properties(part: object) -> int:
    inner = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    own = part.get("properties") if isinstance(part, dict) else None
    return max([len(own) if isinstance(own, dict) else 0, *map(_most_properties, inner)])


def unenforceable(what: str, why: str) -> LoadstoneError:
    return LoadstoneError(f"That {what} cannot be enforced: {why[:300]}. Change that part, or leave it out.")


def _parser_limits() -> Any:
    """The usual ones for a step are far below what a grammar that compiles can need, and would fail it mid-reply."""
    from llguidance import LLParserLimits

    size = LLParserLimits().max_grammar_size
    return LLParserLimits(max_items_in_row=size, step_max_items=20 * size, step_lexer_fuel=20 * size)


@lru_cache(maxsize=4)
def _compiled(tokenizer: Any, source: str) -> Any:
    """Every other request waits while this is made, so copies of a reply share it."""
    from llguidance import LLMatcher

    return LLMatcher(tokenizer, source, log_level=0, limits=_parser_limits())


class _Pieces:
    """A vocabulary, as llguidance asks for it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: list[int]) -> None:
        special = {*tokenizer.facts.control_tokens.values(), *end_tokens}
        pieces = map(tokenizer.piece, range(size))
        # A token that is only the mark would be taken for the start of any control token.
        self.tokens = [
            _SPECIAL + b"<%d>" % token if token in special or piece in (b"", _SPECIAL) else piece
            for token, piece in enumerate(pieces)
        ]
        self.eos_token_id, self._tokenizer = end_tokens[0], tokenizer
        self._by_piece = {piece: token for token, piece in enumerate(self.tokens)}

    def __call__(self, data: bytes) -> list[int]:
        """As in the middle of a text. Where the tokenizer would change the bytes, by the longest pieces."""
        tokens = self._tokenizer.split_inside(data.decode(errors="replace"))
        if max(tokens, default=0) < len(self.tokens) and b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        tokens = []
        while data:
            length = next((n for n in range(min(len(data), 64), 0, -1) if data[:n] in self._by_piece), 0)
            if not length:
                raise ValueError(f"the model has no token for {data[:1]!r}")
            tokens.append(self._by_piece[data[:length]])
            data = data[length:]
        return tokens


@lru_cache(maxsize=2)
def _llguidance_tokenizer(tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    if not (ends := sorted(token for token in end_tokens if token < size)):
        raise LoadstoneError("This model has no token that ends a reply, which a schema needs. Check its tokenizer.")
    return LLTokenizer(TokenizerWrapper(_Pieces(tokenizer, size, ends)), eos_token=ends)
