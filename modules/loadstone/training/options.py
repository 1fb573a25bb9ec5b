"""The options of a training run."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic.dataclasses import dataclass

from loadstone.errors import LoadstoneError
from loadstone.models.loaders.options import Device, loader_options
from loadstone.options import STRICT, Whole, option, options_of, parse_values

_DEVICE, _THREADS = loader_options("device", "threads")
# What a resumed run may change: how it is computed, not what is.
MACHINE_OPTIONS = ("pass_tokens", "checkpointing", "precision", "device", "threads")


@dataclass(frozen=True, config=STRICT)
class TrainingOptions:
    vectors: Whole = option(16, "Vectors", "Default: 16.", (1, 2047))  # KoboldAI takes no more
    steps: Whole = option(60, "Steps", "Default: 60, or 120 for a system prompt.", (1, 10**6))
    batch_size: Whole = option(4, "Examples in a step", "Default: 4.", (1, 4096))
    learning_rate: float | None = option(None, "Learning rate", "Default: to suit the embeddings.", (0, 10**6))
    start: Literal["data", "vocabulary"] = option("data", "Start from", "data: the first words of what is learnt.")
    start_text: str = option("", "Or from a text", "Its tokens' embeddings.")
    start_from: str = option("", "Or from a soft prompt", "It is left as it is.")
    held_out: Whole | None = option(None, "Examples held out", "Default: a sixth, up to 16.", (1, 10**6))
    seed: Whole = option(0, "Seed", "Default: 0.", (0, 2**32 - 1))
    max_length: Whole = option(1024, "Longest example", "In tokens. Default: 1,024.", (2, 2**20))
    reply_length: Whole = option(32, "Tokens of each reply", "For a system prompt. Default: 32.", (2, 1024))
    pass_tokens: Whole | None = option(None, "Tokens in one pass", "Fewer take less memory.", (1, 2**20))
    checkpointing: Literal["auto", "on", "off"] = option("auto", "Gradient checkpointing", "Less memory, more time.")
    precision: Literal["auto", "fp32", "bf16", "fp16", "8bit", "4bit", "packed"] = option(
        "auto", "The model's precision", "auto takes the best that fits."
    )
    device: Device | None = option(None, _DEVICE.label, _DEVICE.help)
    threads: Whole | None = option(None, _THREADS.label, _THREADS.help, _THREADS.bounds)
    author: str = option("", "Author", "Saved in the file.")
    description: str = option("", "Description", "Saved in the file.")


TRAINING_OPTIONS = options_of(TrainingOptions)


def parse_options(given: Mapping[str, object]) -> dict[str, Any]:
    """The options that are set, which is what a run's record keeps."""
    chosen = parse_values(TRAINING_OPTIONS, given, "Training has no option")
    if len(starts := sorted(chosen.keys() & {"start", "start_text", "start_from"})) > 1:
        raise LoadstoneError(f"A run starts from one thing, and {' and '.join(starts)} are set. Keep one.")
    if chosen.get("learning_rate") == 0:
        raise LoadstoneError("At a learning_rate of 0 nothing is learnt. Raise it, or leave it unset.")
    return chosen
