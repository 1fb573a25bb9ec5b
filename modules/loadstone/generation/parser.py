"""Parses a reply, as it streams, into reasoning, answer and tool calls."""

import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from loadstone.engine.events import TokenScore
from loadstone.engine.tokenizers.base import REASONING_BLOCKS
from loadstone.generation.dialects.arguments import UnreadableError, read_arguments, read_value
from loadstone.generation.dialects.dialect import TAG, CallFormat, Dialect, Literals
from loadstone.generation.dialects.reply_marks import CLOSING, OPENING, opening_tag, reply_marks
from loadstone.generation.dialects.schemas import Schema
from loadstone.generation.dialects.source import Found, Marks, Reading, Source
from loadstone.generation.tools import Toolbox
from loadstone.message import ToolCall

_NAME_KEYS, _ARGUMENTS_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args", "input")


@dataclass(frozen=True)
class CallPiece:
    """Some more of a call's arguments, as JSON. A call that is never finished has pieces too."""

    id: str
    name: str
    arguments: str

    @classmethod
    def whole(cls, call: ToolCall) -> "CallPiece":
        return cls(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))


@dataclass
class ParsedDelta:
    reasoning: str = ""
    answer: str = ""
    calls: list[ToolCall] = field(default_factory=list)  # those that have just been finished
    pieces: list[CallPiece] = field(default_factory=list)
    text: str = ""  # the reasoning, between tags, and the answer: what a chat stores
    scores: Sequence[TokenScore] = ()
    echo: bool = False  # the prompt, not the reply

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.answer or self.calls or self.pieces or self.text or self.scores)

    def add(self, more: "ParsedDelta") -> None:
        self.reasoning += more.reasoning
        self.answer += more.answer
        self.calls += more.calls


@dataclass(frozen=True)
class Parts:
    reasoning: str | None
    answer: str
    is_open: bool = False  # the reasoning has not ended


def split_reasoning(text: str) -> Parts:
    """Of a stored reply, or of as much as there is. Reasoning counts only at the start: a reply may be about it."""
    start = text.lstrip()
    for opening, closing in REASONING_BLOCKS.items():
        if start.startswith(opening):
            reasoning, closed, answer = start.removeprefix(opening).partition(closing)
            return Parts(reasoning.strip(), answer.lstrip(), is_open=not closed)
    return Parts(None, text)


class PlainText:
    """For free text, in which marks mean nothing."""

    def begin(self, given: str) -> str:
        return given

    def push(self, text: str) -> ParsedDelta:
        return ParsedDelta(answer=text, text=text)

    def finish(self, text: str = "") -> ParsedDelta:
        return self.push(text)


class ReplyParser:
    """The result is the same however the text is cut."""

    def __init__(
        self, dialect: Dialect, tools: Toolbox | None = None, *, controls: Sequence[str] = (), is_strict: bool = True
    ) -> None:
        """What turns out to be no call of one of the `tools` is given as answer, less any `controls` in it.

        Unless it `is_strict`, all that follows the format's marker is a call, so that the model can be told of its
        mistake. One that cannot be read has no name, and its text as the argument `written`.
        """
        self._dialect, self._form, self._controls = dialect, dialect.calls, controls
        self._schemas = {one.name: one.parameters for one in tools.functions} if tools else {}
        self._takes_any = bool(tools and not is_strict and opening_tag(dialect))
        self._takes_any_name = not is_strict and bool(TAG.search(dialect.calls.head))
        self._takes_one = bool(tools and not tools.parallel)
        letters = "".join(sorted(set(re.sub(r"[\w.\-]", "", "".join(self._schemas))))) if tools else None
        self._marks = reply_marks(dialect, letters, tuple(controls), self._takes_any)
        self._source, self._found = Source(), ParsedDelta()
        self._given = 0  # how many characters of the text the model did not write
        self._owed = ""  # the tag that closes the reasoning, held back while more reasoning may follow
        self._gap = ""  # goes before the next text, in the place of the white space that it starts with
        self._trims = self._has_reasoned = self._has_answered = self._has_called = False
        self._reading = self._reply()

    def begin(self, given: str) -> str:
        """With what the prompt has of the reply. Returns its `text`."""
        self._given = len(given)
        return self.push(given).text

    def push(self, text: str) -> ParsedDelta:
        self._found = ParsedDelta()
        self._source.add(text)
        next(self._reading, None)
        return self._found

    def finish(self, text: str = "") -> ParsedDelta:
        self._source.has_ended = True
        return self.push(text)

    def _reply(self) -> Reading[None]:
        marks, source = self._marks, self._source
        found = yield from source.match(marks.at_start)
        while found or not source.is_spent:
            if not found:
                self._close_reasoning()
                found = yield from source.until(marks.in_answer, self._answer)
                continue
            if found.kind == "reasoning":
                yield from self._reasoning(found)
            elif found.kind in ("call", "object", "marker"):
                self._close_reasoning()
                if not (yield from self._call(found)):
                    found = None
                    continue
            elif found.kind in ("answer", "control"):
                if found.kind == "answer":
                    self._trims, self._gap = True, "\n\n" if self._has_answered else ""
                found = None
                continue
            found = yield from source.match(marks.after_call if self._has_called else marks.between)
        self._close_reasoning()

    def _reasoning(self, opening: Found) -> Reading[None]:
        is_common, is_fresh = opening.text.strip() in REASONING_BLOCKS, True
        is_stored = not (self._has_answered or self._has_called)  # a stored reply has its reasoning at the start
        gap = "\n\n" if self._has_reasoned else ""
        if is_stored:
            self._found.text += gap if self._owed else opening.text if is_common else OPENING

        def give(text: str, stored: str = "") -> None:
            nonlocal is_fresh
            self._found.text += (stored or text) if is_stored else ""
            if text := text.lstrip() if is_fresh else text:
                self._found.reasoning += self._new(gap + text if is_fresh else text)
                is_fresh, self._has_reasoned = False, True

        self._owed = ""
        ends = self._marks.in_reasoning[opening.text.strip() if is_common else ""]
        while (found := (yield from self._source.until(ends, give))) and found.kind not in ("end", "space"):
            if found.kind == "quoted":  # an invisible word joiner keeps it from closing the stored reasoning
                give(found.text, found.text.replace("<", "<\u2060"))
        if found and is_stored:
            is_as_written = found.kind == "space" or (is_common and found.text.strip() in REASONING_BLOCKS.values())
            self._owed = found.text if is_as_written else REASONING_BLOCKS.get(opening.text.strip(), CLOSING)
            if not self._dialect.reopenings:
                self._close_reasoning()
        self._trims = True

    def _close_reasoning(self) -> None:
        self._found.text += self._owed
        self._owed = ""

    def _answer(self, text: str) -> None:
        shown = text.lstrip() if self._trims else text
        if self._gap:
            text = shown = shown and self._gap + shown
        self._found.text += text
        if shown:
            self._found.answer += self._new(shown)
            self._trims, self._gap, self._has_answered = False, "", True

    def _new(self, text: str) -> str:
        """The part of the text that has just been read which the model wrote itself."""
        return text[max(0, len(text) - (self._source.position - self._given)) :] if self._given else text

    def _call(self, head: Found) -> Reading[bool]:
        """Whether it was one."""
        source = self._source
        source.record = record = [head.text]
        try:
            if head.kind == "object":
                yield from self._whole_call(head)
            else:
                yield from self._streamed_call(head.name, source, self._form)
        except UnreadableError:
            if not self._takes_any or self._has_called:
                self._answer(re.sub("|".join(map(re.escape, self._controls)), "", "".join(record)))
                return False
            yield from source.until(Marks([]), len)
            written = "".join(record).lstrip().removeprefix(self._form.marker).removesuffix(self._form.last_tag)
            self._found.calls.append(ToolCall("", "", {"written": written}))
        finally:
            source.record = None
        self._has_called = self._trims = True
        return True

    def _streamed_call(self, name: str, source: Source, form: CallFormat) -> Reading[None]:
        if name not in self._schemas and not (self._takes_any_name and name):
            raise UnreadableError
        call_id, parts = f"call_{uuid.uuid4().hex[:24]}", list[str]()
        is_wanted = not (self._takes_one and self._has_called)

        def write(text: str) -> None:
            parts.append(text)
            if is_wanted and text:
                self._found.pieces.append(CallPiece(call_id, name, text))

        # An extension's tool converts JSON's values itself, and the model then reads its call again as it wrote it.
        is_as_written = self._takes_any_name and isinstance(form.arguments, Literals) and form.arguments.is_json
        schema: Schema = {} if is_as_written else self._schemas.get(name, {})
        yield from read_arguments(source, form, schema, write)
        if is_wanted:
            self._found.calls.append(ToolCall(call_id, name, json.loads("".join(parts))))

    def _whole_call(self, head: Found) -> Reading[None]:
        """A JSON object that is not laid out as the template's are. It may have its arguments before its name."""
        self._source.put_back(len(head.text) - head.text.rindex("{"))
        written: dict[str, Any] = yield from read_value(self._source, Literals())
        name = next((written[key] for key in _NAME_KEYS if key in written), None)
        arguments = next((written[key] for key in _ARGUMENTS_KEYS if key in written), None) or {}
        if isinstance(arguments, str):
            with suppress(UnreadableError):
                arguments = yield from read_value(Source.of(arguments), Literals())
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise UnreadableError
        yield from self._streamed_call(name, Source.of(json.dumps(arguments)[1:]), CallFormat(""))
