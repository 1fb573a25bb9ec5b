"""What a protocol has to do to carry a reply: spell it whole, or as the lines of a stream."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, ClassVar

from loadstone.engine.events import End, TokenScore, Waiting
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import CallPiece, ParsedDelta
from loadstone.generation.pipeline import Generation

Json = dict[str, Any]
FEW_SCORES = 1000  # log-probabilities that are spelt in a millisecond or two
# No spaces, as from other servers: llama.vim drops a reply in which it does not find `"content":"`.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def count_scores(scores: Sequence[TokenScore]) -> int:
    return sum(1 + len(score.alternatives) for score in scores)


def to_json(value: Json | list[Json], scores: int) -> str:
    """For many scores it takes the slower way, since no other thread can run during `encode`."""
    return _ENCODER.encode(value) if scores <= FEW_SCORES else "".join(_ENCODER.iterencode(value))


def joined_pieces(pieces: Sequence[CallPiece]) -> list[CallPiece]:
    """One for each call."""
    groups = ([*group] for _, group in groupby(pieces, lambda piece: piece.id))
    return [replace(group[0], arguments="".join(piece.arguments for piece in group)) for group in groups]


@dataclass
class Choice:
    """One reply, and all that has come of it so far."""

    generation: Generation
    prompt_text: str | None = None  # what to echo, where the client sent text
    found: ParsedDelta = field(default_factory=ParsedDelta)
    scores: list[TokenScore] = field(default_factory=list)  # kept only for a whole answer
    end: End | None = None

    _echoed: int = 0  # characters

    @property
    def ended(self) -> End:
        assert self.end is not None
        return self.end

    @property
    def ends_in_calls(self) -> bool:
        return bool(self.found.calls) and self.ended.reason == "stop"

    def take(self, new: ParsedDelta) -> ParsedDelta:
        """Echoes the prompt as it was sent, and counts the reply's offsets from its end."""
        if new.echo:
            new = new if self.prompt_text is None else replace(new, answer=self.prompt_text)
            self._echoed = len(new.answer)
        elif self._echoed:
            new = replace(new, scores=[replace(score, offset=score.offset + self._echoed) for score in new.scores])
        self.found.add(new)
        return new


class Wire(ABC):
    """`model`, `fingerprint` and `choices` are set before any method is called."""

    media_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    model: str
    fingerprint: str
    choices: Sequence[Choice]

    @abstractmethod
    def whole(self) -> Json | list[Json]: ...

    def opening(self) -> list[str]:
        return []

    def waiting(self, event: Waiting) -> list[str]:
        return []

    @abstractmethod
    def part(self, index: int, found: ParsedDelta) -> list[str]: ...

    @abstractmethod
    def end(self, index: int) -> list[str]: ...

    def closing(self) -> list[str]:
        return []

    @abstractmethod
    def failure(self, error: LoadstoneError) -> list[str]: ...
