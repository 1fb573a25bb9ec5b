"""The little that a backend has to do. Everything else about generating is written once, above this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.kv_prefix import KvPrefix, KvShape
from loadstone.engine.pictures import PictureEncoder, Positions
from loadstone.engine.tokenizers.base import Tokenizer
from loadstone.tasks import Report

FloatArray = NDArray[np.float32]
CPU_STEP, LONG_CPU_STEP, GPU_STEP = 128, 512, 1024  # tokens
BLIND = "It cannot see. "  # opens the note that says why, for a model that was made to


@dataclass(frozen=True)
class Span:
    """Input that continues a sequence at `position`: token ids, or embedding rows [count, width]."""

    sequence: int
    position: int
    content: Sequence[int] | FloatArray
    logits: int  # for how many of its last positions logits are wanted
    is_picture: bool = False  # its rows are as the runtime's own encoder gave them
    bidirectional: bool = False  # its rows see one another
    positions: Positions | None = None  # M-RoPE's, from a sequence's first picture on

    def part(self, start: int, stop: int, logits: int) -> "Span":
        positions = None if self.positions is None else self.positions[:, start:stop]
        content = self.content[start:stop]
        return replace(self, position=self.position + start, content=content, logits=logits, positions=positions)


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
    verifies_drafts: bool = False  # a span gives what single steps would
    takes_back: int | None = None  # how much of a draft `truncate` can take back, if not all. More needs a checkpoint
    head_tokens: int = 0  # the most that it drafts by itself, if it is also a `Drafting`
    long_step_tokens: int = 0  # the most for one step, if it is also an `Interruptible`
    attends_to_idle: bool = False  # a step takes longer for every token in the context, whichever sequence holds it
    overlaps: bool = False  # it is also an `Overlapping`
    threads: int = 0  # the most, if it is also a `Threaded`
    build: str = ""  # of the libraries that compute
    swaps: bool = False  # it is also a `Swapping`
    sees: bool = False  # it is also a `Seeing`
    kv_shape: KvShape | None = None  # of a deep prefix, if it is also a `Prefixing`
    why_no_prefix: str = "It keeps no keys and values that can be set."
    residual_shape: tuple[int, int] | None = None  # its layers, and their outputs' width, if it is also a `Steerable`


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


class Interruptible(Protocol):
    def run_unless(self, spans: Sequence[Span], is_wanted_back: Callable[[], bool]) -> list[FloatArray] | None:
        """As `run`, for tokens. It asks all the while, and if it gives up, it leaves every sequence as it was."""


class Overlapping(Protocol):
    """Its steps run on a GPU, and leave this thread free."""

    meanwhile: Callable[[], None]  # it calls this once a step has been launched, and before it waits for the logits


class Attending(Protocol):
    def time_attention(self, is_wanted_back: Callable[[], bool]) -> dict[str, float] | None:
        """With flash attention and without. Empty if it cannot tell, and None if it has had to give way."""


class Threaded(Protocol):
    def use_threads(self, count: int) -> None: ...


class Drafting(Protocol):
    """It has a multi-token head."""

    def draft(self, wanted: Mapping[int, tuple[int, int]]) -> dict[int, list[int]]:
        """By sequence: from the token that it will read next, and a count, to the tokens that may follow that one."""


class Seeing(Protocol):
    pictures: PictureEncoder


class Prefixing(Protocol):
    def get_prefix(self, sequence: int, length: int) -> KvPrefix:
        """The keys and values of a sequence that holds so many positions. It is called before any `set_prefix`."""

    def set_prefix(self, sequence: int, prefix: KvPrefix) -> None:
        """Into an empty sequence."""


class Steerable(Protocol):
    def steer(self, directions: FloatArray | None) -> None:
        """For every step from now on, add these to the outputs of all layers but the first."""

    def layer_outputs(self, texts: Sequence[Sequence[int]]) -> list[FloatArray]:
        """Of all layers but the last, as [layers - 1, tokens, width] for each short text. Sequence 0 is empty."""


class Snapshot(Protocol):
    @property
    def nbytes(self) -> int: ...


class Swapping(Protocol):
    """Copies a sequence out to RAM, and back."""

    def snapshot_bytes(self, sequence: int) -> int: ...

    def snapshot(self, sequence: int) -> Snapshot: ...

    def restore(self, sequence: int, snapshot: Any) -> bool:
        """Into an empty sequence, which stays empty if it fails."""

    def write_bytes(self, snapshot: Any, file: IO[bytes]) -> None:
        """Of a snapshot or a checkpoint."""

    def from_bytes(self, data: bytes) -> Snapshot: ...


class Checkpointing(Protocol):
    """For a model with a recurrent state or a sliding window, which `truncate` cannot always take back."""

    def can_truncate(self, sequence: int, length: int) -> bool: ...

    def checkpoint(self, sequence: int) -> Snapshot:
        """A copy in RAM of those parts alone."""

    def roll_back(self, sequence: int, length: int, checkpoint: Any) -> bool:
        """Truncate to `length`, by a checkpoint of the same start. If it fails, the sequence must be emptied."""


OpenRuntime = Callable[[Report], tuple[Runtime, Tokenizer]]
