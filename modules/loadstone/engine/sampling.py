"""The parameters by which a token is chosen. The API's bodies, the chat's sliders and the presets are made from them.

This is a plain dataclass, because every worker imports it, and pydantic would add about 0.2 s to a worker's start.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from loadstone.errors import LoadstoneError

BREAKERS = "dry_sequence_breakers"
RANDOM_SEED = -1  # as in llama.cpp, Ollama and text-generation-webui
_MOST_BREAKERS = 64


@dataclass(frozen=True)
class Parameter:
    """What is declared of a field of `Sampling` that is a number."""

    label: str
    bounds: tuple[float, float]
    slider: tuple[float, float, float]  # the useful part of the bounds, and a step
    is_whole: bool


def _number(
    default: float, label: str, bounds: tuple[float, float], slider: tuple[float, float, float], switched_by: str = ""
) -> Any:
    parameter = Parameter(label, bounds, slider, is_whole=isinstance(default, int))
    return field(default=default, metadata={"number": parameter, "switched_by": switched_by})


@dataclass(frozen=True)
class Sampling:
    """The defaults leave the model's distribution as it is."""

    temperature: float = _number(1.0, "Temperature", (0, 100), (0, 2, 0.05))
    top_k: int = _number(0, "Top-k", (0, 2**31), (0, 200, 1))
    top_p: float = _number(1.0, "Top-p", (0, 1), (0, 1, 0.01))
    min_p: float = _number(0.0, "Min-p", (0, 1), (0, 1, 0.01))
    typical_p: float = _number(1.0, "Typical-p", (0, 1), (0, 1, 0.01))
    repetition_penalty: float = _number(1.0, "Repetition penalty", (0.01, 100), (1, 2, 0.01))
    presence_penalty: float = _number(0.0, "Presence penalty", (-2, 2), (-2, 2, 0.05))
    frequency_penalty: float = _number(0.0, "Frequency penalty", (-2, 2), (-2, 2, 0.05))
    logit_bias: tuple[tuple[int, float], ...] = ()
    ban_eos_token: bool = False  # the model may not end its reply
    seed: int | None = None
    dry_multiplier: float = _number(0.0, "DRY multiplier", (0, 100), (0, 5, 0.05))
    dry_base: float = _number(1.75, "DRY base", (0, 100), (1, 4, 0.05), switched_by="dry_multiplier")
    dry_allowed_length: int = _number(2, "DRY allowed length", (0, 2**31), (1, 20, 1), switched_by="dry_multiplier")
    dry_sequence_breakers: tuple[str, ...] = field(
        default=("\n", ":", '"', "*"), metadata={"switched_by": "dry_multiplier"}
    )
    xtc_probability: float = _number(0.0, "XTC probability", (0, 1), (0, 1, 0.01))
    xtc_threshold: float = _number(0.1, "XTC threshold", (0, 1), (0, 0.5, 0.01), switched_by="xtc_probability")
    mirostat_mode: int = _number(0, "Mirostat mode", (0, 2), (0, 2, 1))
    mirostat_tau: float = _number(5.0, "Mirostat tau", (0, 100), (0, 10, 0.1), switched_by="mirostat_mode")
    mirostat_eta: float = _number(0.1, "Mirostat eta", (0, 100), (0, 1, 0.01), switched_by="mirostat_mode")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Sampling":
        """From values as JSON or a form holds them."""
        typed = dict(values)
        for name in typed.keys() & NUMBERS.keys():
            if isinstance(typed[name], bool) or not isinstance(typed[name], int | float):
                raise LoadstoneError(f"{name} needs a number.")
            if NUMBERS[name].is_whole and math.isfinite(typed[name]):
                typed[name] = int(typed[name])
        if typed.get("seed") == RANDOM_SEED:
            typed["seed"] = None
        if BREAKERS in typed:
            typed[BREAKERS] = parse_breakers(typed[BREAKERS])
        return cls(**typed)

    def __post_init__(self) -> None:
        for name, (lowest, highest) in SAMPLING_RANGES.items():
            if not lowest <= getattr(self, name) <= highest:
                raise LoadstoneError(f"{name} must be from {lowest} to {highest:,}, not {getattr(self, name)}.")
        if not all(math.isfinite(bias) and abs(bias) <= 100 for _, bias in self.logit_bias):
            raise LoadstoneError("Each logit_bias must be from -100 to 100.")


_DECLARED = {one.name: one.metadata for one in fields(Sampling)}
NUMBERS: dict[str, Parameter] = {
    name: declared["number"] for name, declared in _DECLARED.items() if "number" in declared
}
SAMPLING_RANGES = {name: parameter.bounds for name, parameter in NUMBERS.items()}
PARAMETERS = (*NUMBERS, BREAKERS)  # what a preset holds: all but the seed, the biases and the ban
# Each of these has no effect while the one that it names is 0.
SWITCHED_BY: dict[str, str] = {name: one["switched_by"] for name, one in _DECLARED.items() if one.get("switched_by")}
LLAMA_CPP_NAMES = {"repetition_penalty": "repeat_penalty", "mirostat_mode": "mirostat"}  # Ollama's too


def parse_breakers(value: object) -> tuple[str, ...]:
    """From a list, or from quoted texts with commas between them, as text-generation-webui writes them."""
    try:
        if isinstance(value, str):
            value = json.loads(value if value.lstrip().startswith("[") else f"[{value.strip(', ')}]", strict=False)
        if isinstance(value, list | tuple) and len(value) <= _MOST_BREAKERS:
            "".join(value).encode()  # raises on anything that is not text
            return tuple(value)
    except (ValueError, TypeError, RecursionError):
        pass
    raise LoadstoneError(f'{BREAKERS} must be at most {_MOST_BREAKERS} quoted texts, such as "\\n", ":", "*".')
