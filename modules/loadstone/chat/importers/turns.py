"""What the readers of other apps' chats share: a message that is built from pieces, and loose ways to read JSON."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from loadstone.engine.sampling import SAMPLING_RANGES

Json = dict[str, Any]

_YEAR_5000 = 10**11  # in seconds. A larger time is in milliseconds


@dataclass
class Turn:
    role: Literal["user", "assistant"]
    created: float | None = None
    model: str = ""
    files: list[Json] = field(default_factory=list)
    details: Json = field(default_factory=dict)
    _texts: list[str] = field(default_factory=list)
    _length: int = 0  # of the texts, once they are joined
    _thoughts: list[list[str]] = field(default_factory=lambda: [[]])  # before the first call, and after each
    _calls: list[Json] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self._texts or self._thoughts[0] or self._calls or self.files)

    def say(self, text: str) -> None:
        if text.strip():
            self._length += len(text) + 2 * bool(self._texts)
            self._texts.append(text)

    def think(self, text: str) -> None:
        if text.strip():
            self._thoughts[-1].append(text.strip())

    def call(self, name: str, arguments: object, result: str = "") -> Json:
        """Its result can be filled in later."""
        written = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
        self._calls.append({"name": name, "arguments": written, "result": result, "at": self._length})
        self._thoughts.append([])
        return self._calls[-1]

    def filed(self, number: int, parent: int | None) -> Json:
        """As our own export holds a message."""
        first, *later = ("\n\n".join(thoughts) for thoughts in self._thoughts)
        opening = f"<think>{first}</think>" if first else ""
        calls = [
            call | {"at": len(opening) + call["at"], "reasoning": thought}
            for call, thought in zip(self._calls, later, strict=True)
        ]
        added = {"attachments": self.files, "tool_calls": calls, "model": self.role == "assistant" and self.model}
        return {
            "id": number, "parent_id": parent, "role": self.role, "content": opening + "\n\n".join(self._texts),
            "details": self.details | {name: value for name, value in added.items() if value}, "created": self.created,
        }  # fmt: skip


def threaded(rows: Iterable[tuple[list[Turn], int]]) -> Json:
    """A chat that is a list of messages, each with its versions and the place of the one that the rest follow."""
    messages, head = list[Json](), None
    for versions, chosen in rows:
        first = len(messages)
        messages += [version.filed(number, head) for number, version in enumerate(versions, first)]
        head = first + chosen
    return {"head_id": head, "messages": messages}


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def mappings(value: object) -> list[Json]:
    return [one for one in listed(value) if isinstance(one, dict)]


def text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value) if type(value) in (int, float) else ""


def number(value: object) -> float | None:
    try:
        figure = float(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        return None
    return figure if math.isfinite(figure) else None


def is_on(value: object) -> bool:
    return text(value).strip().lower() in ("true", "1", "1.0") or value is True


def place(value: object, count: int) -> int:
    """An index among so many, or else the last."""
    at = number(value)
    return int(at) if at is not None and 0 <= at < count else count - 1


def moment(value: object) -> float | None:
    """From seconds or milliseconds since 1970."""
    seconds = number(value) or 0
    seconds /= 1000 if seconds > _YEAR_5000 else 1
    return seconds if 0 < seconds < _YEAR_5000 else None


def sampling_of(given: Mapping[str, object], names: Mapping[str, str]) -> tuple[Json, list[str]]:
    """The parameters that `names` gives ours for. With them, the keys that were set and cannot be used."""
    sampling, unused = {}, []
    for key, value in given.items():
        name, figure = names.get(key, ""), number(value)
        if name == "top_k" and figure is not None:
            figure = max(figure, 0)  # llama.cpp takes -1 for none
        if name and figure is not None and SAMPLING_RANGES[name][0] <= figure <= SAMPLING_RANGES[name][1]:
            sampling[name] = figure
        elif value not in (None, "", [], {}):
            unused.append(key)
    return sampling, unused
