"""A loaded model, as the web process sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loadstone.engine.events import Event
from loadstone.engine.pictures import Layout
from loadstone.engine.request import Request
from loadstone.engine.runtime import BLIND, RuntimeFacts
from loadstone.engine.sampling import SAMPLING_RANGES, Sampling
from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.errors import LoadstoneError, OutOfMemoryError
from loadstone.message import Image
from loadstone.models.plan import LoadPlan


@dataclass(frozen=True)
class Capabilities:
    """What a model can do beyond answering messages. Callers ask this, never what kind of model it is."""

    tokenizer: bool = True  # its prompts are rendered and tokenized here, so hooks see them and a reply can be begun
    soft_prompts: bool = True
    logits: bool = True  # each token's scores are at hand: for probabilities, grammars and logits hooks
    pictures: bool = False


class Model(ABC):
    """Any thread may call any method."""

    capabilities = Capabilities()
    load_plan: LoadPlan
    runtime: RuntimeFacts
    tokenizer: TokenizerInfo
    pid: int | None = None
    failure: LoadstoneError | None = None  # set once it can answer no more
    oom: OutOfMemoryError | None = None  # if that is why
    asleep: bool = False  # or if it was idle for too long, or has made room for a while

    @property
    def pids(self) -> list[int]:
        """Of its live processes on this machine."""
        return []

    @property
    def name(self) -> str:
        return self.load_plan.model_name

    @property
    def key(self) -> str:
        return self.load_plan.key

    @property
    def notes(self) -> tuple[str, ...]:
        adapter = self.load_plan.adapter
        adapted = (f"The LoRA {adapter.name} is applied, at scale {adapter.scale:g}.",) if adapter else ()
        return self.load_plan.notes + self.runtime.notes + adapted

    def sampling(self, **chosen: Any) -> Sampling:
        """The model's own defaults, under whatever the user chose."""
        values: dict[str, Any] = {
            name: min(max(value, SAMPLING_RANGES[name][0]), SAMPLING_RANGES[name][1])
            for name, value in self.load_plan.sampling_defaults.items()
        }
        return Sampling.of(values | {name: value for name, value in chosen.items() if value is not None})

    @property
    def most_counted(self) -> int:
        """A prompt with more tokens than this is so far past the context that the rest is not read."""
        return 2 * self.runtime.context_length + 16384

    @abstractmethod
    def encode(self, text: str, most: int | None = None) -> tuple[int, ...]:
        """With `most`, it may stop once it has more tokens than that."""

    def check_sees(self) -> None:
        if not self.capabilities.pictures:
            why = "".join(f"{note.removeprefix(BLIND)} " for note in self.notes if note.startswith(BLIND))
            raise self.cannot("pictures", f"{why}Choose a model that can see, or leave the picture out.")

    def picture_tokens(self, image: Image) -> int | None:
        """How much of the context it takes, if that is known here."""
        return None

    def layout(self, image: Image, mark: str) -> Layout:
        """What stands for a picture in a prompt. `mark` is what the chat template writes for one."""
        raise self.cannot("pictures in a prompt that is made here")

    def cannot(self, what: str, cure: str = "Leave that out, or use a local model.") -> LoadstoneError:
        """The error for something that is not among its capabilities."""
        return LoadstoneError(f"{self.name} cannot take {what}. {cure}")

    def end_if_hung(self, seconds: float) -> None:  # noqa: B027 (only a model with a process of its own can hang)
        pass

    @abstractmethod
    def pieces(self, tokens: tuple[int, ...]) -> tuple[bytes, ...]:
        """Each token's bytes."""

    @abstractmethod
    def adapt(self, load_plan: LoadPlan) -> None:
        """Take on a plan that differs from this one in its adapter alone."""

    @abstractmethod
    def responds(self, timeout: float) -> bool: ...

    @abstractmethod
    def check(self, request: Request) -> None:
        """Raises if it cannot be run."""

    @abstractmethod
    def generate(self, request: Request, listener: Callable[[Event], None]) -> Callable[[], None]:
        """Start a reply, and return the function that cancels it. `listener` must not block."""

    @abstractmethod
    def close(self, reason: LoadstoneError) -> None:
        """Returns when its memory is back. Replies in progress fail with `reason`."""
