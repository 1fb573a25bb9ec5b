"""The little that a backend has to do. Everything else about generating is written once, above this."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.tokenizers.base import Vocabulary
from loadstone.tasks import Report

Rows = NDArray[np.float32]
CPU_STEP, GPU_STEP = 128, 1024  # tokens


@dataclass(frozen=True)
class Span:
    """Input that continues a sequence at `position`: token ids, or embedding rows [count, width]."""

    sequence: int
    position: int
    content: Sequence[int] | Rows
    logits: int  # for how many of its last positions logits are wanted


@dataclass(frozen=True)
class RuntimeFacts:
    device: str
    context_length: int  # shared by all sequences; one may use all of it
    sequences: int
    step_tokens: int  # the most input for one step. A cancel waits for at most that much work
    vocabulary_size: int
    width: int  # of a soft prompt's rows. 0 if it takes none
    notes: tuple[str, ...] = ()
    recurrent: bool = False  # it cannot cut a sequence back
    checks_guesses: bool = False  # a span gives what single steps would, and can always be cut back
    parks: bool = False  # it is also a `Parking`


@dataclass(frozen=True)
class Adapter:
    """A LoRA: a PEFT folder for torch, a GGUF file for ggml."""

    name: str
    path: Path
    scale: float
    stamp: str = ""  # of the files that it was made from


class Runtime(Protocol):
    facts: RuntimeFacts

    def run(self, spans: Sequence[Span]) -> list[Rows]:
        """Logits [span.logits, vocabulary] for each span. No two spans share a sequence."""

    def cut(self, sequence: int, length: int) -> int:
        """Forget all but the first `length` positions. Returns how many are left: 0 if it cannot go back."""

    def copy(self, source: int, target: int) -> None:
        """Make the empty sequence `target` a copy of `source`."""

    def set_adapter(self, adapter: Adapter | None) -> None:
        """Raises, and keeps the one in use, if this one does not fit."""


class Snapshot(Protocol):
    @property
    def nbytes(self) -> int: ...


class Parking(Protocol):
    """Copies a sequence out to RAM, and back."""

    def snapshot_bytes(self, sequence: int) -> int: ...

    def snapshot(self, sequence: int) -> Snapshot: ...

    def restore(self, sequence: int, snapshot: Any) -> bool:
        """Into an empty sequence, which stays empty if it fails."""


class Recipe(Protocol):
    """Made by a loader in the web process, and opened in the worker."""

    def open(self, report: Report) -> tuple[Runtime, Vocabulary]: ...
