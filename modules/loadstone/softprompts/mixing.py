"""Several soft prompts as one input to the engine: stacked, blended and scaled."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from loadstone.engine.control_vector import ControlVector
from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.runtime import RuntimeFacts
from loadstone.engine.soft_input import SoftInput, Steered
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
        if not -STRONGEST <= self.strength <= STRONGEST:
            raise bad_strength(self.strength)
        if not 0 <= self.blend <= 1:
            raise LoadstoneError(f"A soft prompt's blend must be from 0 to 1, not {self.blend}.")

    @property
    def weights(self) -> list[tuple[str, float]]:
        """A soft prompt of no weight is left out: vectors of zeros would still take places, and draw attention."""
        share = self.blend if self.blend_with else 0
        weights = ((self.name, self.strength * (1 - share)), (self.blend_with, self.strength * share))
        return [(name, weight) for name, weight in weights if weight]

    def __str__(self) -> str:
        blended = f" with {self.blend:.0%} {self.blend_with}" if self.blend_with else ""
        return self.name + blended + (f" at strength {self.strength:g}" if self.strength != 1 else "")


Mix = tuple[Part, ...]  # stacked, first to last


def names_in(mix: Mix) -> list[str]:
    return [*dict.fromkeys(name for part in mix for name in (part.name, part.blend_with or part.name))]


def bad_strength(value: float) -> LoadstoneError:
    return LoadstoneError(
        f"A soft prompt's strength must be from 0 to {STRONGEST}, and a control vector's from -{STRONGEST} to "
        f"{STRONGEST}, not {value}."
    )


def soft_input(mix: Mix, prompts: Mapping[str, SoftPrompt], model: str, runtime: RuntimeFacts) -> SoftInput | None:
    for prompt in prompts.values():
        prompt.check_runs_on(model, runtime)
    for part in mix:
        first, second = prompts[part.name], prompts[part.blend_with or part.name]
        if first.kind != second.kind:
            raise LoadstoneError(
                f"{first.name} is a {first.kind} and {second.name} is a {second.kind}, so they cannot be blended."
                + (" Stack them." if first.is_control_vector or second.is_control_vector else " Choose one.")
            )
        if part.strength < 0 and not first.is_control_vector:
            raise bad_strength(part.strength)
    in_front = tuple(part for part in mix if not prompts[part.name].is_control_vector)
    front = mixed_embeds(in_front, prompts, model, runtime.context_length)
    if not (steering := [one for part in mix if part not in in_front for one in part.weights]):
        return front
    assert runtime.residual_shape
    layers, width = runtime.residual_shape
    directions = np.zeros((layers - 1, width), np.float32)
    for name, weight in steering:
        own = prompts[name].prompt_embeds[: layers - 1]
        directions[: len(own)] += np.float32(weight) * own
    return Steered(ControlVector(directions), front)


def mixed_embeds(
    mix: Mix, prompts: Mapping[str, SoftPrompt], model: str, context_length: int
) -> FloatArray | KvPrefix | None:
    """Of those that go in front of the prompt."""
    parts = [[(prompts[name].prompt_embeds, weight) for name, weight in part.weights] for part in mix if part.weights]
    lengths = [max(len(embeds) for embeds, _ in part) for part in parts]
    if sum(lengths) >= context_length:
        raise LoadstoneError(
            f"The {sum(lengths)} rows of {format_names(names_in(mix))} fill the context of {model} "
            f"({context_length} tokens). Use fewer, or load the model with a larger context_length."
        )
    if not parts:
        return None
    if deep := next((one for part in mix for name, _ in part.weights if (one := prompts[name]).kv_shape), None):
        if [weight for part in parts for _, weight in part] != [1]:
            raise LoadstoneError(
                f"{deep.name} is a deep prefix, whose keys hold their positions. "
                "Use it alone, at strength 1, or with a control vector."
            )
        return deep.kv_prefix
    mixed, end = np.zeros((sum(lengths), parts[0][0][0].shape[1]), np.float32), 0
    for part, length in zip(parts, lengths, strict=True):
        end += length
        for embeds, weight in part:  # of two lengths, the ends meet: each was trained right before the prompt
            mixed[end - len(embeds) : end] += np.float32(weight) * embeds
    return mixed
