"""The options of a training run."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic.dataclasses import dataclass

from loadstone.errors import LoadstoneError
from loadstone.models.loaders.options import Device, loader_options
from loadstone.options import STRICT, Whole, option, options_of, parse_values

Kind = Literal["shallow", "deep", "lora"]  # embeddings; keys and values for every layer; a low-rank adapter
Method = Literal["examples", "text", "system prompt", "document"]  # what is learnt from

_DEVICE, _THREADS = loader_options("device", "threads")
# What a resumed run may change: how it is computed, not what is.
MACHINE_OPTIONS = ("pass_tokens", "checkpointing", "precision", "device", "threads")
_STARTS = ("start", "start_text", "start_from")


@dataclass(frozen=True, config=STRICT)
class TrainingOptions:
    kind: Kind = option("shallow", "Kind", "shallow holds a manner, deep also facts. Default for a document: deep.")
    vectors: Whole = option(16, "Vectors", "Default: 16, or 64 and up for a document.", (1, 2047))  # KoboldAI's most
    rank: Whole = option(8, "Rank", "Of a LoRA. Default: 8.", (1, 256))
    steps: Whole = option(60, "Steps", "Default: 60, 120 for a system prompt, or to suit a document.", (1, 10**6))
    batch_size: Whole = option(4, "Examples in a step", "Default: 4, or 8 for a document.", (1, 4096))
    rehearsal: Whole = option(
        0, "General questions", "To keep its knowledge. Default: 2, or 3 for a document.", (0, 4096)
    )
    learning_rate: float | None = option(None, "Learning rate", "Default: to suit the kind and model.", (0, 10**6))
    start: Literal["data", "vocabulary"] = option("data", "Start from", "data: the text that is learnt.")
    start_text: str = option("", "Or from a text", "Its first tokens.")
    start_from: str = option("", "Or from a soft prompt", "It is left as it is.")
    held_out: Whole | None = option(None, "Examples held out", "Default: a sixth, up to 16.", (1, 10**6))
    seed: Whole = option(0, "Seed", "Default: 0.", (0, 2**32 - 1))
    split_seed: Whole | None = option(None, "Seed of what is held out", "Default: the seed.", (0, 2**32 - 1))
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


def options_for(kind: str, method: str) -> frozenset[str]:
    """The names of those that bear on such a run."""
    return frozenset(option.name for option in TRAINING_OPTIONS if not _why_not(option.name, kind, method))


def check_all_apply(options: Mapping[str, object], kind: Kind, method: Method) -> None:
    for name in options:
        if why := _why_not(name, kind, method):
            raise LoadstoneError(f"{name} is {why}. Unset it.")


def _why_not(name: str, kind: str, method: str) -> str:
    if name == "reply_length" and method != "system prompt":
        return "only for learning a system prompt"
    if name == "rehearsal" and method not in ("examples", "document"):
        return "only for learning examples or a document"
    if name == "rank" and kind != "lora":
        return "only for a LoRA"
    if name in ("vectors", *_STARTS, "author", "description") and kind == "lora":
        return "only for a soft prompt, and this is a LoRA"
    return ""


def parse_options(given: Mapping[str, object]) -> dict[str, Any]:
    """The options that are set, which is what a run's record keeps."""
    chosen = parse_values(TRAINING_OPTIONS, given, "Training has no option")
    if len(starts := sorted(chosen.keys() & {*_STARTS})) > 1:
        raise LoadstoneError(f"A run starts from one thing, and {' and '.join(starts)} are set. Keep one.")
    if chosen.get("learning_rate") == 0:
        raise LoadstoneError("At a learning_rate of 0 nothing is learnt. Raise it, or leave it unset.")
    return chosen
