"""The parameters by which a token is chosen."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.errors import LoadstoneError

# name -> lowest, highest
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_k": (0, 2**31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "dry_multiplier": (0, 100),
    "dry_base": (0, 100),
    "dry_allowed_length": (0, 2**31),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "mirostat_mode": (0, 2),
    "mirostat_tau": (0, 100),
    "mirostat_eta": (0, 100),
}
BREAKERS = "dry_sequence_breakers"
WHOLE_NUMBERS = ("top_k", "dry_allowed_length", "mirostat_mode")
# Each of these has no effect while the one that it names is 0.
SWITCHED_BY = {
    "dry_base": "dry_multiplier", "dry_allowed_length": "dry_multiplier", BREAKERS: "dry_multiplier",
    "xtc_threshold": "xtc_probability", "mirostat_tau": "mirostat_mode", "mirostat_eta": "mirostat_mode",
}  # fmt: skip
RANDOM_SEED = -1  # as in llama.cpp, Ollama and text-generation-webui
_MOST_BREAKERS = 64


@dataclass(frozen=True)
class Sampling:
    """The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat_mode: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Sampling":
        """From values as JSON or a form holds them."""
        typed = dict(values)
        for name in typed.keys() & SAMPLING_RANGES.keys():
            if isinstance(typed[name], bool) or not isinstance(typed[name], int | float):
                raise LoadstoneError(f"{name} needs a number.")
            if name in WHOLE_NUMBERS and math.isfinite(typed[name]):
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
