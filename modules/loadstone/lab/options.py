"""The lab's options, declared once for the UI and the command line. One left unset is chosen for you."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.models.loaders.options import DEVICE, DOUBLE_QUANT, QUANT_TYPE, THREADS, Option

KEEP = "keep"
GGUF_TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q4_0", "Q3_K_M", "Q3_K_S", "Q2_K", KEEP)

TYPE = Option("type", "GGUF type", "auto is Q4_K_M, or keep for GPTQ and AWQ.", choices=("auto", *GGUF_TYPES))
BITS = Option("bits", "Bits", "2, 3, 4 or 8. Default: 4.", (2, 8))
GROUP_SIZE = Option("group_size", "Group size", "Default: 128, if it fits. -1 is a whole row.", (-1, 2**20))
ACT_ORDER = Option("act_order", "Act-order", "Slower to run, and llama.cpp cannot keep it.", choices=("off", "on"))
SYMMETRIC = Option("symmetric", "Symmetric", "auto is on for GPTQ, and off for AWQ.", choices=("auto", "on", "off"))
SAMPLES = Option("samples", "Samples", "Default: 32, or 128 on a GPU.", (1, 10**5))
LENGTH = Option("length", "Tokens in a sample", "Default: 256, or 512 on a GPU.", (16, 2**20))
SEED = Option("seed", "Seed", "Chooses the samples. Default: 0.", (0, 2**32 - 1))
KV_BITS = Option("kv_bits", "Bits of the exported scales", "Default: 8.", (2, 8))
KV_SYM = Option("kv_sym", "Symmetric scales", "They have no zero points.", choices=("off", "on"))
NUM_TP = Option("num_tp", "Ranks to export for", "Default: 1.", (1, 1024))
WINDOW = Option("window", "Tokens in a window", "Default: 512.", (3, 2**24))
WINDOWS = Option("windows", "Windows", "The most to score. Default: 8.", (1, 10**6))
SKIP = Option("skip", "Predictions to skip", "At each window's start. Default: 0.", (0, 2**24))

SAMPLING, MACHINE = (SAMPLES, LENGTH, SEED), (DEVICE, THREADS)
METHODS: dict[str, tuple[Option, ...]] = {
    "gguf": (TYPE, THREADS),
    "gptq": (BITS, GROUP_SIZE, ACT_ORDER, SYMMETRIC, *SAMPLING, *MACHINE),
    "awq": (BITS, GROUP_SIZE, SYMMETRIC, *SAMPLING, *MACHINE),
    "8bit": MACHINE,
    "4bit": (QUANT_TYPE, DOUBLE_QUANT, *MACHINE),
}
QUANTIZING = (TYPE, BITS, GROUP_SIZE, ACT_ORDER, SYMMETRIC, QUANT_TYPE, DOUBLE_QUANT, *SAMPLING, *MACHINE)
CALIBRATING = (*SAMPLING, KV_BITS, KV_SYM, NUM_TP, *MACHINE)
WINDOWING = (WINDOW, WINDOWS, SKIP)


def parse_loader_options(text: str) -> dict[str, object]:
    """Such as "cache_8bit=on threads=4". The loader checks them."""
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
    known = {option.name: option for option in declared}
    chosen = {name: value for name, value in given.items() if value not in (None, "", "auto")}
    if idle := sorted(chosen.keys() - known.keys()):
        raise LoadstoneError(f"{what} has no use for {', '.join(idle)}. Its options are {', '.join(known)}.")
    return {name: known[name].parse(value) for name, value in chosen.items()}
