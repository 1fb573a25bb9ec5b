"""Well-known models that fit a machine."""

from dataclasses import dataclass
from pathlib import Path

from loadstone.hardware import Hardware
from loadstone.models.catalog.entry import ModelEntry, Shape
from loadstone.models.catalog.layer_cache import LayerCache
from loadstone.models.memory.budget import make_budget
from loadstone.models.memory.cache import GgmlCache
from loadstone.models.memory.footprint import GGML_PROGRAM, Weights, ggml_footprint
from loadstone.models.memory.ggml_layers import place_ggml

_CONTEXT = 4096
_Q4_K_M = 4.9  # bits for each weight, over a whole file


@dataclass(frozen=True)
class Known:
    repository: str
    label: str
    billions: float
    layers: int
    shape: Shape
    key_width: int  # of all key heads together
    bits: float = _Q4_K_M

    @property
    def size(self) -> int:
        return int(self.billions * 1e9 * self.bits / 8)


# Smallest first. None is gated.
_KNOWN = (
    Known("HuggingFaceTB/SmolLM2-360M-Instruct", "SmolLM2 360M", 0.36, 32, Shape(960, 2560, 49152), 320, 16),
    Known("HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF", "SmolLM2 1.7B", 1.7, 24, Shape(2048, 8192, 49152), 2048),
    Known("Qwen/Qwen3-4B-GGUF", "Qwen3 4B", 4.0, 36, Shape(2560, 9728, 151936), 1024),
    Known("Qwen/Qwen3-8B-GGUF", "Qwen3 8B", 8.2, 36, Shape(4096, 12288, 151936), 1024),
    Known("Qwen/Qwen3-14B-GGUF", "Qwen3 14B", 14.8, 40, Shape(5120, 17408, 151936), 1024),
    Known("Qwen/Qwen3-32B-GGUF", "Qwen3 32B", 32.8, 64, Shape(5120, 25600, 151936), 1024),
    Known("bartowski/Llama-3.3-70B-Instruct-GGUF", "Llama 3.3 70B", 70.6, 80, Shape(8192, 28672, 128256), 1024),
)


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
    cache = GgmlCache([LayerCache(known.key_width, known.key_width)] * known.layers)
    footprint = ggml_footprint(ModelEntry("", Path(), "gguf", shape=known.shape), weights, cache)
    budget = make_budget(hardware, {}, GGML_PROGRAM, use_gpus=True)
    plan, offload = place_ggml(footprint, budget, _CONTEXT)
    if plan.overdrawn or known.size > budget.rooms["disk"]:
        return None
    return "GPU" if offload.layers > known.layers else "GPU and RAM" if offload.layers else "RAM"
