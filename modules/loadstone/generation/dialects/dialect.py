"""A dialect: the text that a model puts around its reasoning, its answer and its calls."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.engine.tokenizers.base import REASONING_BLOCKS
from loadstone.generation.dialects.schemas import type_name
from loadstone.message import ToolCall

# Slots, which stand in a mark's text for what varies. They are characters for private use, so no template has them.
NAME, ID, NUMBER, KEY, WORDS = SLOTS = "\ue000", "\ue001", "\ue002", "\ue003", "\ue004"
SLOT = re.compile(f"[{''.join(SLOTS)}]")
TAG = re.compile(rf"<[^<>\s{''.join(SLOTS)}]+>|\[/?[A-Z][A-Z_ ]+\]")


@dataclass(frozen=True)
class Literals:
    """Arguments in brackets. The defaults are JSON's; Python's calls and Gemma's objects differ in punctuation."""

    brackets: str = "{}"
    key_quote: str = '"'
    assign: str = ": "
    comma: str = ", "
    quote: str = '"'  # one that is longer than a character is a mark, and nothing inside it is escaped
    sorts_keys: bool = False

    @property
    def is_json(self) -> bool:
        return bool(self.key_quote)

    @property
    def is_python(self) -> bool:
        return self.brackets == "()"

    def spelt(self, arguments: Mapping[str, Any]) -> str:
        if self.is_json:
            return json.dumps(arguments, ensure_ascii=False, separators=(self.comma, self.assign))
        members = (f"{key}{self.assign}{self.value(value)}" for key, value in arguments.items())
        return self.brackets[0] + self.comma.join(members) + self.brackets[1]

    def value(self, value: object) -> str:
        if len(self.quote) > 1 and isinstance(value, str):
            return self.quote + value + self.quote
        if self.is_python and (value is None or isinstance(value, bool)):
            return repr(value)
        if self.quote == "'" and isinstance(value, str) and value.isprintable():
            return repr(value)
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Tags:
    """Each argument is `opening`, its key, a middle, its value with no quotes, and `closing`."""

    opening: str
    middles: tuple[tuple[str, str], ...]  # for each of JSON's types, as some formats name the type there
    closing: str
    has_cdata: bool = False  # a string may be wrapped as in XML

    def middle(self, kind: str) -> str:
        return dict(self.middles)[kind]

    def spelt(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            (self.opening + key + self.middle(type_name(value)))
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + self.closing.replace(KEY, key)
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class CallFormat:
    """A call is a head, which names the function, then its arguments, then `closing`."""

    head: str  # at the start of a reply
    arguments: Literals | Tags = Literals()
    closing: str = ""
    ending: str = ""  # after the last call's closing
    head_after_reasoning: str = ""  # if it differs
    head_after_call: str = ""
    other_heads: tuple[str, ...] = ()
    is_listed: bool = True  # the template tells the model of the tools
    is_written: bool = True  # the template writes earlier calls
    has_results: bool = True  # the template writes their results

    @property
    def heads(self) -> tuple[str, ...]:
        every = (self.head, self.head_after_reasoning, self.head_after_call, *self.other_heads)
        return tuple(dict.fromkeys(filter(None, every)))

    @property
    def marks(self) -> Iterator[str]:
        yield from (*self.heads, self.closing, self.ending)
        if isinstance(syntax := self.arguments, Tags):
            yield from (syntax.opening, *dict(syntax.middles).values(), syntax.closing)
        else:
            yield syntax.quote

    @property
    def marker(self) -> str:
        """The tag that opens the calls, if one does."""
        return match[0] if (match := TAG.match(self.head.lstrip())) else ""

    def spelt(self, *calls: ToolCall) -> str:
        if not calls[0].name:
            return self.marker + str(calls[0].arguments["written"]) + self.last_tag
        text = ""
        for at, call in enumerate(calls):
            head = (self.head_after_call if at else "") or self.head
            whole = head + self.arguments.spelt(call.arguments) + self.closing
            text += whole.replace(NAME, call.name).replace(ID, f"{at:09}").replace(NUMBER, str(at))
        return (text + self.ending).strip()

    @property
    def last_tag(self) -> str:
        """The tag with which a call ends, if it ends with one that cannot come sooner."""
        closing, inside = self.closing.rstrip(), self.head + self.arguments.spelt({"key": "value"})
        tag = next((tag for tag in TAG.findall(closing) if closing.endswith(tag)), "")
        return tag if tag not in inside else ""


HERMES = CallFormat(
    f'<tool_call>\n{{"name": "{NAME}", "arguments": ',
    closing="}\n</tool_call>",
    head_after_call=f'\n<tool_call>\n{{"name": "{NAME}", "arguments": ',
    is_listed=False,
    is_written=False,
    has_results=False,
)


@dataclass(frozen=True)
class Dialect:
    """The defaults are those of a model about which nothing is known."""

    reasoning_opening: str = ""
    reasoning_closing: str = ""
    reopenings: tuple[str, ...] = ()  # of more reasoning, straight after its closing
    answer_opening: str = ""  # at the start of a reply
    answer_after_reasoning: str = ""
    other_answer_openings: tuple[str, ...] = ()
    answer_closings: tuple[str, ...] = ()
    calls: CallFormat = HERMES

    @property
    def blocks(self) -> dict[str, str]:
        """What opens reasoning, and what closes it. Any model may use the common tags."""
        own = {self.reasoning_opening.strip(): self.reasoning_closing.strip()} if self.reasoning_opening else {}
        return REASONING_BLOCKS | own

    @property
    def has_own_tags(self) -> bool:
        """Its reasoning is then stored between the common ones."""
        return self.blocks != REASONING_BLOCKS

    @property
    def answer_openings(self) -> tuple[str, ...]:
        every = (self.answer_opening, self.answer_after_reasoning, *self.other_answer_openings)
        return tuple(dict.fromkeys(one for one in every if one.strip()))

    def marks(self, *, with_calls: bool) -> tuple[str, ...]:
        reasoning = (self.reasoning_opening, self.reasoning_closing, *self.reopenings)
        return (*reasoning, *self.answer_openings, *self.answer_closings, *(self.calls.marks if with_calls else ()))
