"""Parses a reply, as it streams, into reasoning, answer and tool calls."""

import json
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from loadstone.engine.events import TokenScore
from loadstone.engine.tokenizers.base import REASONING_BLOCKS
from loadstone.files import whole_text
from loadstone.generation.tools import CallFormat, Toolbox
from loadstone.message import ToolCall

_BARE_STARTS = ('{"name"', '{"type":"function"')


@dataclass
class ParsedDelta:
    reasoning: str = ""
    answer: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    text: str = ""  # the reasoning and the answer as they were written, with their tags and white space
    scores: Sequence[TokenScore] = ()
    echo: bool = False  # the prompt, not the reply

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.answer or self.calls or self.text or self.scores)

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
    """Of a whole reply, or of as much as there is."""
    found = (parser := ReplyParser()).finish(text)
    return Parts(found.reasoning if parser.has_reasoning else None, found.answer, parser.is_reasoning)


def opened_by(prompt: str) -> str:
    """The end of a prompt, if that opens a block of reasoning."""
    end = prompt.rstrip()
    return next((prompt[len(end) - len(tag) :] for tag in REASONING_BLOCKS if end.endswith(tag)), "")


class ReplyParser:
    """The result is the same however the text is cut. Reasoning counts only at the start: a reply may be about it."""

    def __init__(self, form: CallFormat | None = None, tools: Toolbox | None = None, *, is_strict: bool = True) -> None:
        """What turns out to be no call of one of the `tools` is given as answer.

        Unless it `is_strict`, all that follows the form's marker is a call, so that the model can be told of its
        mistake. One that cannot be read has no name, and its text as the argument `written`.
        """
        self._form, self._forced = form, bool(tools and tools.forced)  # a forced call has no marker before it
        self._names = {function.name for function in tools.functions} if tools else set()
        self._takes_any = not is_strict and bool(form and form.marker)
        self._takes_one = bool(tools and not tools.parallel)
        self._held = self._closing = ""
        self._step: Callable[[ParsedDelta], bool] = self._start
        self._is_fresh = True  # nothing of this part has been given out
        self._trims = False  # white space before it only sets it apart from the last part
        self._is_last = self._has_called = False

    @property
    def has_reasoning(self) -> bool:
        return bool(self._closing)

    @property
    def is_reasoning(self) -> bool:
        return self._step == self._reasoning

    def skip_reasoning(self) -> None:
        """For free text, in which the tags mean nothing."""
        self._step = self._answer

    def push(self, text: str) -> ParsedDelta:
        self._held += text
        found = ParsedDelta()
        while self._step(found):
            pass
        return found

    def finish(self, text: str = "") -> ParsedDelta:
        self._is_last = True
        found = self.push(text)
        found.text += self._take(len(self._held))
        return found

    # Each step takes what it can from the held text, and returns whether another step has taken over.

    def _start(self, found: ParsedDelta) -> bool:
        text = self._held.lstrip()
        for opening, closing in REASONING_BLOCKS.items():
            if text.startswith(opening):
                found.text += self._take(self._held.index(opening) + len(opening))
                self._closing, self._step = closing, self._reasoning
                return True
        if not self._is_last and any(opening.startswith(text) for opening in REASONING_BLOCKS):
            return False
        self._step = self._answer
        return True

    def _reasoning(self, found: ParsedDelta) -> bool:
        before, closed, after = self._held.partition(self._closing)
        text = self._take(len(before.rstrip()) if closed else self._safe_end(self._closing, trim=True))
        found.text += text
        found.reasoning += text.lstrip() if self._is_fresh else text
        self._is_fresh = bool(closed) or (self._is_fresh and not text)
        if closed:
            found.text += self._take(len(self._held) - len(after))
            self._trims, self._step = True, self._answer
        return bool(closed)

    def _answer(self, found: ParsedDelta) -> bool:
        form, end = self._form, len(self._held)
        if form and (self._forced or not form.marker):
            start = re.sub(r"\s", "", self._held[:200])
            if self._is_fresh and not start and not self._is_last:
                return False
            if self._is_fresh and start and (self._forced or start.startswith(_BARE_STARTS)):
                self._step = self._call
                return True
            if self._is_fresh and not self._is_last and any(known.startswith(start) for known in _BARE_STARTS):
                return False
        elif form:
            before, marked, _ = self._held.partition(form.marker)
            end = len(before.rstrip()) if marked else self._safe_end(form.marker, trim=self._has_called)
            if marked:
                self._give(self._take(end), found)
                self._step = self._call
                return True
        self._give(self._take(end), found)
        return False

    def _call(self, found: ParsedDelta) -> bool:
        assert self._form is not None
        if not (self._is_last or "}" in self._held[-256:]):
            return False
        marker = re.escape(self._form.marker)
        lead = re.match(rf"\s*(?:{marker})?[\s\[]*", self._held)
        try:
            written, end = json.JSONDecoder().raw_decode(self._held, lead.end() if lead else 0)
        except (ValueError, RecursionError):
            if self._is_last:
                self._no_call(self._take(len(self._held)), found)
            return False
        if (call := self._as_call(written)) is None:
            self._no_call(self._take(end), found)
            self._forced, self._step = False, self._answer
            return True
        if not (self._takes_one and self._has_called):
            found.calls.append(call)
        self._held, self._has_called, self._step = self._held[end:], True, self._after_call
        return True

    def _after_call(self, _: ParsedDelta) -> bool:
        assert self._form is not None
        closing, rest = self._form.closing.strip(), self._held.lstrip(" \t\r\n,;]")
        if not self._is_last and (closing.startswith(rest) or not rest):
            return False
        self._held = "" if closing.startswith(rest) else rest.removeprefix(closing)
        self._is_fresh = self._trims = True
        self._step = self._call if rest.startswith("{") else self._answer
        return True

    def _as_call(self, written: object) -> ToolCall | None:
        if not (isinstance(written, dict) and isinstance(name := written.get("name"), str)):
            return None
        keys = (self._form.arguments_key if self._form else "", "arguments", "parameters")
        arguments = next((written[key] for key in keys if key in written), None) or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            arguments = json.loads(whole_text(json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
        except (ValueError, RecursionError):
            return None
        is_call = (name in self._names or (self._takes_any and name)) and isinstance(arguments, dict)
        return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, arguments) if is_call else None

    def _no_call(self, text: str, found: ParsedDelta) -> None:
        if self._form and self._takes_any and not self._has_called:
            found.calls.append(ToolCall("", "", {"written": text.lstrip().removeprefix(self._form.marker)}))
            self._has_called = True
        else:
            self._give(text, found)

    def _give(self, text: str, found: ParsedDelta) -> None:
        found.text += text
        text = text.lstrip() if self._is_fresh and self._trims else text
        found.answer += text
        self._is_fresh = self._is_fresh and not text

    def _safe_end(self, mark: str, *, trim: bool) -> int:
        """Before anything that may yet become the mark, or the white space in front of it."""
        held = self._held
        if self._is_last:
            return len(held.rstrip() if trim else held)
        starts = range(max(0, len(held) - len(mark) + 1), len(held) + 1)
        return len(held[: next(at for at in starts if mark.startswith(held[at:]))].rstrip())

    def _take(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        return text
