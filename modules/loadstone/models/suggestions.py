"""What to download: well-known models that fit a machine, and the best of a repository's files for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadstone.hardware import Hardware
from loadstone.models.catalog.abilities import Ability
from loadstone.models.catalog.quantizations import bits_of, plain_tag
from loadstone.models.catalog.repository import Variant, by_preference
from loadstone.models.fit import Fit, fit_of_size
from loadstone.models.memory.budget import DISK_HEADROOM

# A reply goes at the speed of memory. From ordinary RAM, more than this is too slow to read along with.
_LARGEST_IN_RAM = 3 * 10**9
_PROJECTOR = 700 * 10**6  # a usual one
_SMALL = 10**9  # up to this size at 8 bits, four would save little and cost a model much
_ALL: tuple[Ability, ...] = ("vision", "tools", "reasoning")


@dataclass(frozen=True)
class Known:
    repository: str
    label: str
    megabytes: int  # without its projector
    about: str
    abilities: tuple[Ability, ...] = _ALL
    quantization: str = "Q4_K_M"  # not a file's name, as publishers change those. Empty for a transformers folder
    has_experts: bool = False  # so it is quick enough with much of it in RAM

    @property
    def size(self) -> int:
        return self.megabytes * 10**6 + (_PROJECTOR if "vision" in self.abilities else 0)


# Smallest first. None is gated.
_FOR_CHAT = (
    Known("unsloth/Qwen3.5-2B-GGUF", "Qwen3.5 2B", 1280, "Quick on any computer"),
    Known("unsloth/Qwen3.5-4B-GGUF", "Qwen3.5 4B", 2740, "A good start with no GPU"),
    Known("unsloth/gemma-4-E4B-it-GGUF", "Gemma 4 E4B", 4980, "Google's model for laptops"),
    Known("unsloth/Qwen3.5-9B-GGUF", "Qwen3.5 9B", 5680, "An all-rounder for a card of 8 GB"),
    Known("unsloth/gemma-4-12b-it-GGUF", "Gemma 4 12B", 7120, "Google's model for a card of 12 GB"),
    Known("ggml-org/gpt-oss-20b-GGUF", "gpt-oss 20B", 12110, "OpenAI's open model", _ALL[1:], "MXFP4", True),
    Known("unsloth/Qwen3.8-27B-GGUF", "Qwen3.8 27B", 16460, "For code and hard questions, on a card of 24 GB"),
    Known("unsloth/gemma-4-26B-A4B-it-GGUF", "Gemma 4 26B A4B", 16950, "Large, yet quick", has_experts=True),
    Known("unsloth/Qwen3.6-35B-A3B-GGUF", "Qwen3.6 35B A3B", 22130, "For agents, and quick", has_experts=True),
)  # fmt: skip
_FOR_SEARCH = (
    Known("Qwen/Qwen3-Embedding-0.6B", "Qwen3 Embedding 0.6B", 1200, "To search your documents", ("embed",), ""),
)


def recommend(hardware: Hardware) -> tuple[Known, Fit] | None:
    """The best one that answers quickly here, with where it would run."""
    has_fast_memory = not any(gpu.integrated for gpu in hardware.gpus)
    quick = [
        (known, fit)
        for known, fit in _fitting(_FOR_CHAT, hardware)
        if not known.has_experts and (known.megabytes * 10**6 <= _LARGEST_IN_RAM or (fit == "gpu" and has_fast_memory))
    ]
    return quick[-1] if quick else None


def suggest(hardware: Hardware) -> list[tuple[Known, Fit]]:
    """Those that fit, with the recommended one first."""
    best = recommend(hardware)
    return sorted(_fitting(_FOR_CHAT + _FOR_SEARCH, hardware), key=lambda one: one != best)


def recommend_file(variants: Sequence[Variant], hardware: Hardware) -> Variant | None:
    """None if none fits. To stay on the GPU it goes down to three bits, and to fit at all, lower."""

    def rank(variant: Variant) -> tuple[bool, bool]:
        is_quick = fit_of_size(variant.size, hardware) == "gpu" and (bits_of(variant.quantization) or 16) >= 3
        return not is_quick, not (plain_tag(variant.quantization) == "Q8_0" and variant.size <= _SMALL)

    fitting = [one for one in by_preference(variants) if fit_of_size(one.size, hardware) != "none"]
    return min(fitting, key=rank, default=None)


def _fitting(models: Sequence[Known], hardware: Hardware) -> list[tuple[Known, Fit]]:
    fits = [(known, fit_of_size(known.size, hardware)) for known in models]
    return [(known, fit) for known, fit in fits if fit != "none" and known.size <= hardware.free_disk - DISK_HEADROOM]
