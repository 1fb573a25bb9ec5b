"""Sorts a reply, as it streams, into reasoning, answer and tool calls."""

import json
import re
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from loadstone.engine.tokenizers.base import REASONING_BLOCKS
from loadstone.files import whole_text
from loadstone.generation.templates import Call
from loadstone.generation.tool_formats import CallFormat

_BARE_STARTS = ('{"name"', '{"type":"function"')


@dataclass
class Sorted:
    reasoning: str = ""
    answer: str = ""
    calls: list[Call] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.answer or self.calls)

    def add(self, more: "Sorted") -> None:
        self.reasoning += more.reasoning
        self.answer += more.answer
        self.calls += more.calls


class ReplyReader:
    """The result is the same however the text is cut. What turns out to be no call is given as answer."""

    def __init__(
        self, opening: str = "", form: CallFormat | None = None, names: Collection[str] = (), *, forced: bool = False
    ) -> None:
        """`opening` is what the prompt has of the reply. A `forced` call has no marker before it."""
        self._form, self._names, self._forced = form, names, forced
        self._held, self._closing = opening, ""
        self._step: Callable[[Sorted], bool] = self._start
        self._is_fresh = True  # nothing of this part has been given out
        self._trims = False  # white space before it only sets it apart from the last part
        self._is_last = self._has_called = False

    def push(self, text: str) -> Sorted:
        self._held += text
        found = Sorted()
        while self._step(found):
            pass
        return found

    def finish(self) -> Sorted:
        self._is_last = True
        return self.push("")

    # Each step takes what it can from the held text, and returns whether another step has taken over.

    def _start(self, _: Sorted) -> bool:
        text = self._held.lstrip()
        for opening, closing in REASONING_BLOCKS.items():
            if text.startswith(opening):
                self._held, self._closing, self._step = text.removeprefix(opening), closing, self._reasoning
                return True
        if not self._is_last and any(opening.startswith(text) for opening in REASONING_BLOCKS):
            return False
        self._step = self._answer
        return True

    def _reasoning(self, found: Sorted) -> bool:
        before, closed, after = self._held.partition(self._closing)
        text = self._take(len(before.rstrip()) if closed else self._safe_end(self._closing, trim=True))
        found.reasoning += text.lstrip() if self._is_fresh else text
        self._is_fresh = bool(closed) or (self._is_fresh and not text)
        if closed:
            self._held, self._trims, self._step = after, True, self._answer
        return bool(closed)

    def _answer(self, found: Sorted) -> bool:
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

    def _call(self, found: Sorted) -> bool:
        assert self._form is not None
        if not (self._is_last or "}" in self._held[-256:]):
            return False
        marker = re.escape(self._form.marker)
        lead = re.match(rf"\s*(?:{marker})?[\s\[]*", self._held)
        try:
            written, end = json.JSONDecoder().raw_decode(self._held, lead.end() if lead else 0)
        except (ValueError, RecursionError):
            if self._is_last:
                self._give(self._take(len(self._held)), found)
            return False
        if (call := self._as_call(written)) is None:
            self._give(self._take(end), found)
            self._forced, self._step = False, self._answer
            return True
        found.calls.append(call)
        self._held, self._has_called, self._step = self._held[end:], True, self._after_call
        return True

    def _after_call(self, _: Sorted) -> bool:
        assert self._form is not None
        closing, rest = self._form.closing.strip(), self._held.lstrip(" \t\r\n,;]")
        if not self._is_last and (closing.startswith(rest) or not rest):
            return False
        self._held = "" if closing.startswith(rest) else rest.removeprefix(closing)
        self._is_fresh = self._trims = True
        self._step = self._call if rest.startswith("{") else self._answer
        return True

    def _as_call(self, written: object) -> Call | None:
        if not (isinstance(written, dict) and isinstance(name := written.get("name"), str)):
            return None
        arguments = written.get("arguments", written.get("parameters")) or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            arguments = json.loads(whole_text(json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
        except (ValueError, RecursionError):
            return None
        is_call = name in self._names and isinstance(arguments, dict)
        return Call(f"call_{uuid.uuid4().hex[:24]}", name, arguments) if is_call else None

    def _give(self, text: str, found: Sorted) -> None:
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
