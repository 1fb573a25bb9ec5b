"""Well-known models that fit a machine."""

from dataclasses import dataclass
from pathlib import Path

from loadstone.hardware import Hardware
from loadstone.models.catalog.entry import ModelEntry, Shape
from loadstone.models.catalog.layer_cache import LayerCache, ssm_state
from loadstone.models.memory.budget import make_budget
from loadstone.models.memory.cache import ggml_caches
from loadstone.models.memory.footprint import GGML_PROGRAM, Weights, ggml_footprint
from loadstone.models.memory.ggml_layers import place_ggml

_CONTEXT = 4096


@dataclass(frozen=True)
class Known:
    repository: str
    file: str  # empty for a folder of transformers weights
    label: str
    megabytes: int
    shape: Shape
    cache: tuple[LayerCache, ...]  # of each layer
    bits: float = 5.0  # for each weight, over the whole file

    @property
    def size(self) -> int:
        return self.megabytes * 10**6

    @property
    def layers(self) -> int:
        return len(self.cache)


def _qwen(name: str, megabytes: int, layers: int, hidden: int, inner: int, key_width: int, value_heads: int) -> Known:
    """Three recurrent layers come before each one of attention."""
    recurrent = LayerCache(state=ssm_state(4, 128 * value_heads, 128, 16))
    cache = (recurrent, recurrent, recurrent, LayerCache(key_width, key_width)) * (layers // 4)
    shape = Shape(hidden, inner, 248320)
    return Known(f"unsloth/{name}-GGUF", f"{name}-Q4_K_M.gguf", name.replace("-", " "), megabytes, shape, cache)


# Smallest first. None is gated.
_KNOWN = (
    Known(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "",
        "SmolLM2 360M",
        720,
        Shape(960, 2560, 49152),
        (LayerCache(320, 320),) * 32,
        16,
    ),
    _qwen("Qwen3.5-2B", 1280, 24, 2048, 6144, 512, 16),
    _qwen("Qwen3.5-4B", 2740, 32, 2560, 9216, 1024, 32),
    _qwen("Qwen3.5-9B", 5680, 32, 4096, 12288, 1024, 32),
    _qwen("Qwen3.6-27B", 16820, 64, 5120, 17408, 1024, 48),
)
# A reply goes at the speed of memory. From ordinary RAM, more than this is too slow to read along with.
_LARGEST_IN_RAM = 3 * 10**9


def recommend(hardware: Hardware) -> tuple[Known, str] | None:
    """The best one that answers quickly here, with where it would run."""
    fitting = [(known, where) for known in _KNOWN if known.file and (where := _where(known, hardware))]
    has_fast_memory = not any(gpu.integrated for gpu in hardware.gpus)
    quick = [
        (known, where)
        for known, where in fitting
        if known.size <= _LARGEST_IN_RAM or (where == "GPU" and has_fast_memory)
    ]
    return quick[-1] if quick else None


def suggest(hardware: Hardware) -> list[tuple[Known, str]]:
    """Each with where it would run: the smallest, a middling one and the two largest that fit."""
    fitting = [(known, where) for known in _KNOWN if (where := _where(known, hardware))]
    split = [one for one in fitting if one[1] == "GPU and RAM"]
    fitting = [one for one in fitting if one not in split[1:]]  # each further one would be slower still
    shown = {0, len(fitting) // 2 - 1, len(fitting) - 2, len(fitting) - 1}
    return [one for at, one in enumerate(fitting) if at in shown]


def _where(known: Known, hardware: Hardware) -> str | None:
    table = int(known.shape.vocab_size * known.shape.hidden_size * known.bits / 8)
    weights = Weights((((known.size - 2 * table) // known.layers,),) * known.layers, 2 * table, table, table)
    cache = ggml_caches(known.cache, "auto", "f16")[-1]
    footprint = ggml_footprint(ModelEntry("", Path(), "gguf", shape=known.shape), weights, cache)
    budget = make_budget(hardware, {}, GGML_PROGRAM, use_gpus=True)
    plan, offload = place_ggml(footprint, budget, _CONTEXT)
    if plan.overdrawn or known.size > budget.rooms["disk"]:
        return None
    return "GPU" if offload.layers > known.layers else "GPU and RAM" if offload.layers else "RAM"
