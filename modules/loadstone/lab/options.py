"""The options of the lab's jobs: quantizing, calibrating and measuring."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic.dataclasses import dataclass

from loadstone.errors import LoadstoneError
from loadstone.models.loaders.options import loader_options
from loadstone.options import STRICT, Option, Switch, Whole, option, options_of, parse_values

KEEP = "keep"
_GgufType = Literal[
    "auto", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q4_0", "Q3_K_M", "Q3_K_S", "Q2_K", "keep"
]


@dataclass(frozen=True, config=STRICT)
class LabOptions:
    type: _GgufType = option("auto", "GGUF type", "auto is Q4_K_M, or keep for GPTQ and AWQ.")
    bits: Whole = option(4, "Bits", "2, 3, 4 or 8. Default: 4.", (2, 8))
    group_size: Whole | None = option(None, "Group size", "Default: 128, if it fits. -1 is a whole row.", (-1, 2**20))
    act_order: Switch = option("off", "Act-order", "Slower to run, and llama.cpp cannot keep it.")
    symmetric: Literal["auto", "on", "off"] = option("auto", "Symmetric", "auto is on for GPTQ, and off for AWQ.")
    samples: Whole | None = option(None, "Samples", "Default: 32, or 128 on a GPU.", (1, 10**5))
    length: Whole | None = option(None, "Tokens in a sample", "Default: 256, or 512 on a GPU.", (16, 2**20))
    seed: Whole = option(0, "Seed", "Chooses the samples. Default: 0.", (0, 2**32 - 1))
    kv_bits: Whole = option(8, "Bits of the exported scales", "Default: 8.", (2, 8))
    kv_sym: Switch = option("off", "Symmetric scales", "They have no zero points.")
    num_tp: Whole = option(1, "Ranks to export for", "Default: 1.", (1, 1024))
    window: Whole = option(512, "Tokens in a window", "Default: 512.", (3, 2**24))
    windows: Whole = option(8, "Windows", "The most to score. Default: 8.", (1, 10**6))
    skip: Whole = option(0, "Predictions to skip", "At each window's start. Default: 0.", (0, 2**24))


SAMPLING = options_of(LabOptions, "samples", "length", "seed")  # of the calibration text
SAMPLES = SAMPLING[0]
_MACHINE = loader_options("device", "threads")
_FOUR_BIT = loader_options("quant_type", "double_quant")
DEFAULT_QUANT_TYPE = _FOUR_BIT[0].choices[0]
_GPTQ = options_of(LabOptions, "bits", "group_size", "act_order", "symmetric")

METHODS: dict[str, tuple[Option, ...]] = {
    "gguf": options_of(LabOptions, "type") + loader_options("threads"),
    "gptq": _GPTQ + SAMPLING + _MACHINE,
    "awq": options_of(LabOptions, "bits", "group_size", "symmetric") + SAMPLING + _MACHINE,
    "8bit": _MACHINE,
    "4bit": _FOUR_BIT + _MACHINE,
}
QUANTIZING = options_of(LabOptions, "type") + _GPTQ + _FOUR_BIT + SAMPLING + _MACHINE
CALIBRATING = SAMPLING + options_of(LabOptions, "kv_bits", "kv_sym", "num_tp") + _MACHINE
WINDOWING = options_of(LabOptions, "window", "windows", "skip")


def parse_loader_options(text: str) -> dict[str, object]:
    """Reads a loader's options from a text such as "cache_8bit=on threads=4". The loader checks the values."""
    pairs = [pair.partition("=") for pair in text.replace(",", " ").split()]
    if not all(name and value for name, _, value in pairs):
        raise LoadstoneError(f"Write options as name=value, such as cache_8bit=on, not '{text[:80]}'.")
    numbers = {
        value: json.loads(value)
        for _, _, value in pairs
        if re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d+)?", value, re.ASCII)
    }
    return {name.lower().replace("-", "_"): numbers.get(value, value) for name, _, value in pairs}


def parse_options(what: str, declared: Sequence[Option], given: Mapping[str, object]) -> dict[str, Any]:
    """The options that are set. `what` names the job, for an error."""
    chosen = {name: value for name, value in given.items() if value not in (None, "", "auto")}
    return parse_values(declared, chosen, f"{what} has no use for")


def method_options(method: str, given: Mapping[str, object]) -> dict[str, Any]:
    return parse_options(f"The method {method}", METHODS[method], given)
