"""The little that a backend has to do. Everything else about generating is written once, above this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.tokenizers.base import Tokenizer
from loadstone.tasks import Report

FloatArray = NDArray[np.float32]
CPU_STEP, GPU_STEP = 128, 1024  # tokens


@dataclass(frozen=True)
class Span:
    """Input that continues a sequence at `position`: token ids, or embedding rows [count, width]."""

    sequence: int
    position: int
    content: Sequence[int] | FloatArray
    logits: int  # for how many of its last positions logits are wanted


@dataclass(frozen=True)
class RuntimeFacts:
    device: str
    context_length: int  # shared by all sequences; one may use all of it
    sequences: int
    step_tokens: int  # the most input for one step. A cancel waits for at most that much work
    vocab_size: int
    hidden_size: int  # of a soft prompt's rows. 0 if it takes none
    notes: tuple[str, ...] = ()
    checkpoint_bytes: int = 0  # the most that one takes, if it is also a `Checkpointing`
    verifies_drafts: bool = False  # a span gives what single steps would, and can always be cut back
    swaps: bool = False  # it is also a `Swapping`


@dataclass(frozen=True)
class Adapter:
    """A LoRA: a PEFT folder for torch, a GGUF file for ggml."""

    name: str
    path: Path
    scale: float
    fingerprint: str = ""  # of the files that it was made from


class Runtime(Protocol):
    facts: RuntimeFacts

    def run(self, spans: Sequence[Span]) -> list[FloatArray]:
        """Logits [span.logits, vocabulary] for each span. No two spans share a sequence."""

    def truncate(self, sequence: int, length: int) -> int:
        """Forget all but the first `length` positions. Returns how many are left: 0 if it cannot go back."""

    def copy(self, source: int, target: int) -> None:
        """Make the empty sequence `target` a copy of `source`."""

    def set_adapter(self, adapter: Adapter | None) -> None:
        """Raises, and keeps the one in use, if this one does not fit."""


class Snapshot(Protocol):
    @property
    def nbytes(self) -> int: ...


class Swapping(Protocol):
    """Copies a sequence out to RAM, and back."""

    def snapshot_bytes(self, sequence: int) -> int: ...

    def snapshot(self, sequence: int) -> Snapshot: ...

    def restore(self, sequence: int, snapshot: Any) -> bool:
        """Into an empty sequence, which stays empty if it fails."""


class Checkpointing(Protocol):
    """For a model with a recurrent state or a sliding window, which `truncate` cannot always take back."""

    def can_truncate(self, sequence: int, length: int) -> bool: ...

    def checkpoint(self, sequence: int) -> Snapshot:
        """A copy in RAM of those parts alone."""

    def roll_back(self, sequence: int, length: int, checkpoint: Any) -> bool:
        """Truncate to `length`, by a checkpoint of the same start. If it fails, the sequence must be emptied."""


OpenRuntime = Callable[[Report], tuple[Runtime, Tokenizer]]
