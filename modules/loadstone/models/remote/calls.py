"""Writes another server's tool calls as a local model would, in Hermes's format, so that one parser reads both."""

import json
from dataclasses import dataclass
from typing import Any

_OPENING, _CLOSING = '<tool_call>\n{{"name": {}, "arguments": ', "}\n</tool_call>\n"


@dataclass
class _Call:
    index: int | None
    id: str | None
    name: str = ""
    arguments: str = ""

    @property
    def begun(self) -> str:
        return _OPENING.format(json.dumps(self.name, ensure_ascii=False)) + self.arguments


class CallWriter:
    """The first call is passed on as it comes. The others wait for the end, as a server may mix their pieces."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._given = 0  # characters of the first

    @property
    def has_begun(self) -> bool:
        return bool(self._calls)

    def push(self, pieces: list[dict[str, Any]]) -> str:
        for piece in pieces:
            index, call_id, function = piece.get("index"), piece.get("id"), piece.get("function") or {}
            call = next((one for one in reversed(self._calls) if one.index == index), None)
            if call is None or (call_id and call.id and call_id != call.id):  # some give every call the index 0
                self._calls.append(call := _Call(index, call_id))
            arguments = function.get("arguments") or ""
            call.name = call.name or "" + (function.get("name") or "")
            call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)
        if not (self._calls and self._calls[0].name and self._calls[0].arguments.strip()):
            return ""
        return self._new(self._calls[0].begun)

    def finish(self, *, is_whole: bool) -> str:
        """A reply that was cut short leaves its last call open."""
        calls, self._calls = self._calls, []
        texts = [call.begun + ("" if call.arguments.strip() else "{}") + _CLOSING for call in calls]
        if calls and not is_whole:
            texts[-1] = calls[-1].begun
        return self._new("".join(texts))

    def _new(self, text: str) -> str:
        new, self._given = text[self._given :], len(text)
        return new
