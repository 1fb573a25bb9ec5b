"""Several soft prompts as one `prompt_embeds`: stacked, blended and scaled."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from loadstone.errors import LoadstoneError
from loadstone.softprompts.soft_prompt import FloatArray, SoftPrompt
from loadstone.units import format_names

STRONGEST = 2


@dataclass(frozen=True)
class Part:
    name: str
    strength: float = 1.0
    blend_with: str = ""
    blend: float = 0.5  # the other one's share

    def __post_init__(self) -> None:
        for label, value, highest in (("strength", self.strength, STRONGEST), ("blend", self.blend, 1)):
            if not 0 <= value <= highest:
                raise LoadstoneError(f"A soft prompt's {label} must be from 0 to {highest}, not {value}.")

    @property
    def weights(self) -> list[tuple[str, float]]:
        """A soft prompt of no weight is left out: vectors of zeros would still take places, and draw attention."""
        share = self.blend if self.blend_with else 0
        weights = ((self.name, self.strength * (1 - share)), (self.blend_with, self.strength * share))
        return [(name, weight) for name, weight in weights if weight > 0]

    def __str__(self) -> str:
        blended = f" with {self.blend:.0%} {self.blend_with}" if self.blend_with else ""
        return self.name + blended + (f" at strength {self.strength:g}" if self.strength != 1 else "")


Mix = tuple[Part, ...]  # stacked, first to last


def names_in(mix: Mix) -> list[str]:
    return [*dict.fromkeys(name for part in mix for name in (part.name, part.blend_with or part.name))]


def mixed_embeds(mix: Mix, prompts: Mapping[str, SoftPrompt], model: str, context_length: int) -> FloatArray | None:
    parts = [[(prompts[name].prompt_embeds, weight) for name, weight in part.weights] for part in mix if part.weights]
    lengths = [max(len(embeds) for embeds, _ in part) for part in parts]
    if sum(lengths) >= context_length:
        raise LoadstoneError(
            f"The {sum(lengths)} rows of {format_names(names_in(mix))} fill the context of {model} "
            f"({context_length} tokens). Use fewer, or load the model with a larger context_length."
        )
    if not parts:
        return None
    mixed, end = np.zeros((sum(lengths), parts[0][0][0].shape[1]), np.float32), 0
    for part, length in zip(parts, lengths, strict=True):
        end += length
        for embeds, weight in part:  # of two lengths, the ends meet: each was trained right before the prompt
            mixed[end - len(embeds) : end] += np.float32(weight) * embeds
    return mixed
