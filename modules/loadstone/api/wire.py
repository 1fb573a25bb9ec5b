"""What a protocol has to do to carry a reply: spell it whole, or as the lines of a stream."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from loadstone.engine.events import Delta, End, TokenScore, Waiting
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import Sorted
from loadstone.generation.pipeline import Run

Json = dict[str, Any]
FEW_SCORES = 1000  # log-probabilities that are spelt in a millisecond or two


def count_scores(scores: Sequence[TokenScore]) -> int:
    return sum(1 + len(score.alternatives) for score in scores)


def to_json(value: Json, scores: int) -> str:
    """For many scores it takes the slower encoder, since no other thread can run during `json.dumps`."""
    return json.dumps(value) if scores <= FEW_SCORES else "".join(json.JSONEncoder().iterencode(value))


@dataclass
class Choice:
    """One reply, and all that has come of it so far."""

    run: Run
    prompt_text: str | None = None  # what to echo, where the client sent text
    found: Sorted = field(default_factory=Sorted)
    scores: list[TokenScore] = field(default_factory=list)  # kept only for a whole answer
    end: End | None = None

    def __post_init__(self) -> None:
        structured = self.run.structured
        self._reader, self._echoed = structured.reader() if structured else None, 0
        self._most_calls = 1 if structured and structured.tools and not structured.tools.parallel else 2**31

    @property
    def ended(self) -> End:
        assert self.end is not None
        return self.end

    @property
    def ends_in_calls(self) -> bool:
        return bool(self.found.calls) and self.ended.reason == "stop"

    def take(self, event: Delta | End) -> tuple[Sorted, Sequence[TokenScore]]:
        """What is new."""
        if isinstance(event, End):
            self.end, scores, new = event, tuple[TokenScore, ...](), self._reader.finish() if self._reader else Sorted()
        else:
            event = self._placed(event)
            scores, new = event.scores, self._reader.push(event.text) if self._reader else Sorted(answer=event.text)
        del new.calls[self._most_calls - len(self.found.calls) :]
        self.found.add(new)
        return new, scores

    def _placed(self, delta: Delta) -> Delta:
        """Echoes the prompt as it was sent, and counts the reply's offsets from its end."""
        if delta.echo:
            delta = delta if self.prompt_text is None else replace(delta, text=self.prompt_text)
            self._echoed = len(delta.text)
            return delta
        if not self._echoed:
            return delta
        return replace(delta, scores=tuple(replace(s, offset=s.offset + self._echoed) for s in delta.scores))


class Wire(ABC):
    """`model` and `choices` are set before any method is called."""

    media_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    model: str
    choices: Sequence[Choice]

    @abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> list[str]:
        return []

    def waiting(self, event: Waiting) -> list[str]:
        return []

    @abstractmethod
    def part(self, index: int, found: Sorted, scores: Sequence[TokenScore]) -> list[str]: ...

    @abstractmethod
    def end(self, index: int) -> list[str]: ...

    def closing(self) -> list[str]:
        return []

    @abstractmethod
    def failure(self, error: LoadstoneError) -> list[str]: ...
