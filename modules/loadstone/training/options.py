"""Training options, declared once for the UI and the command line. One left unset is chosen for you."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.models.loaders.options import DEVICE, THREADS, Option

PRECISION = Option(
    "precision", "The model's precision", "auto takes the best that fits.",
    choices=("auto", "fp32", "bf16", "fp16", "8bit", "4bit", "packed"),
)  # fmt: skip
START_FROM = Option("start_from", "Or from a soft prompt", "It is left as it is.")

TRAINING_OPTIONS = (
    Option("vectors", "Vectors", "Default: 16.", (1, 2047)),  # KoboldAI takes no more
    Option("steps", "Steps", "Default: 60, or 120 for a system prompt.", (1, 10**6)),
    Option("batch_size", "Examples in a step", "Default: 4.", (1, 4096)),
    Option("learning_rate", "Learning rate", "Default: to suit the embeddings.", (0, 10**6), fractional=True),
    Option("start", "Start from", "data: the first words of what is learnt.", choices=("data", "vocabulary")),
    Option("start_text", "Or from a text", "Its tokens' embeddings."),
    START_FROM,
    Option("held_out", "Examples held out", "Default: a sixth, up to 16.", (1, 10**6)),
    Option("seed", "Seed", "Default: 0.", (0, 2**32 - 1)),
    Option("max_length", "Longest example", "In tokens. Default: 1,024.", (2, 2**20)),
    Option("reply_length", "Tokens of each reply", "For a system prompt. Default: 32.", (2, 1024)),
    Option("pass_tokens", "Tokens in one pass", "Fewer take less memory.", (1, 2**20)),
    Option("checkpointing", "Gradient checkpointing", "Less memory, more time.", choices=("auto", "on", "off")),
    PRECISION,
    DEVICE,
    THREADS,
    Option("author", "Author", "Saved in the file."),
    Option("description", "Description", "Saved in the file."),
)
# What a resumed run may change: how it is computed, not what is.
MACHINE_OPTIONS = ("pass_tokens", "checkpointing", "precision", "device", "threads")


@dataclass(frozen=True)
class TrainingOptions:
    steps: int
    vectors: int = 16
    batch_size: int = 4
    learning_rate: float | None = None
    start: str = "data"
    start_text: str = ""
    start_from: str = ""
    held_out: int | None = None
    seed: int = 0
    max_length: int = 1024
    reply_length: int = 32
    pass_tokens: int | None = None
    checkpointing: str = "auto"
    precision: str = "auto"
    device: str | None = None
    threads: int | None = None
    author: str = ""
    description: str = ""


def parse_options(given: Mapping[str, object]) -> dict[str, Any]:
    known = {option.name: option for option in TRAINING_OPTIONS}
    chosen = {name: known[name].parse(value) for name, value in given.items() if value not in (None, "")}
    if len(starts := sorted(chosen.keys() & {"start", "start_text", "start_from"})) > 1:
        raise LoadstoneError(f"A run starts from one thing, and {' and '.join(starts)} are set. Keep one.")
    if chosen.get("learning_rate") == 0:
        raise LoadstoneError("At a learning_rate of 0 nothing is learnt. Raise it, or leave it unset.")
    return chosen
