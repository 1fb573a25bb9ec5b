"""Whether a model fits a machine, in a word: from its plan, or from its size alone before it is downloaded."""

from typing import Literal

from loadstone.hardware import Hardware
from loadstone.models.memory.budget import make_budget
from loadstone.models.memory.footprint import GGML_PROGRAM
from loadstone.models.plan import LoadPlan
from loadstone.units import MIB

# tight: a long chat may not fit. rounded: only with fewer bits than it is stored in. disk: part is read for each step.
Fit = Literal["gpu", "ram", "split", "rounded", "tight", "disk", "none", "remote"]
_ROUNDED = "Its weights are rounded to"  # how `auto` begins its note
_SHORT_CHAT = 400 * MIB  # the cache of 4,096 tokens and the working memory, less the part that grows with the weights


def fit_of_plan(plan: LoadPlan) -> Fit:
    if plan.runtime == "remote":
        return "remote"
    if plan.memory.at("disk").total:
        return "disk"
    if plan.memory.overdrawn:
        return "tight"
    return "rounded" if any(note.startswith(_ROUNDED) for note in plan.notes) else place_of(plan)


def place_of(plan: LoadPlan) -> Literal["gpu", "ram", "split"]:
    config, memory = plan.runtime_config, plan.memory
    if (layers := getattr(config, "gpu_layers", None)) is not None:  # llama.cpp keeps the embeddings in RAM regardless
        return "ram" if layers == 0 else "gpu" if layers == -1 and not getattr(config, "n_cpu_moe", 0) else "split"
    if not any(share.total for share in memory.shares if isinstance(share.place, int)):
        return "ram"
    return "split" if memory.at("cpu").weights or memory.at("disk").total else "gpu"


def fit_of_size(size: int, hardware: Hardware) -> Literal["gpu", "ram", "split", "none"]:
    """For weights of so many bytes, and a short chat."""
    budget = make_budget(hardware, {}, GGML_PROGRAM, use_gpus=True)
    needed = size + size // 10 + min(size, _SHORT_CHAT)
    on_gpus, in_ram = sum(budget.rooms[gpu] for gpu in budget.gpus), budget.rooms["cpu"]
    if needed > (in_ram if budget.unified else on_gpus + in_ram):
        return "none"
    return "gpu" if needed <= on_gpus else "split" if on_gpus else "ram"
