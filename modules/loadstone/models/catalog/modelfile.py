"""What an Ollama model has beside its weights. Each part holds wherever the user has said nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loadstone.message import Message


@dataclass(frozen=True)
class Modelfile:
    """Its sampling parameters are among the entry's `sampling_defaults`."""

    system: str = ""
    examples: tuple[Message, ...] = ()  # turns that go before each conversation
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    seed: int | None = None
    context_length: int | None = None
    adapter: Path | None = None
    template: str | None = None  # in Jinja, for a GGUF that has none of its own
    notes: tuple[str, ...] = ()
    sources: tuple[Path, ...] = ()  # its manifest, and the blobs that this names

    def around(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A conversation's own system message takes the place of ours, and an empty one leaves it with none."""
        if not (self.system or self.examples):
            return messages
        if messages and messages[0].role == "system":
            system, messages = messages[0], messages[1:]
        else:
            system = Message("system", self.system)
        return [*[system] * bool(system.content.strip()), *self.examples, *messages]
