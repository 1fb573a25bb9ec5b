"""What a loaded model really takes in each place, and what would be free without it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loadstone.hardware import Gpu, Hardware, detect_hardware, private_memory, process_memory
from loadstone.models.model import Model
from loadstone.process.scratch import folder_size
from loadstone.runtimes.placement import Place


def measure_usage(model: Model, gpus: Sequence[Gpu], residents: Sequence[Model]) -> dict[Place, int]:
    """RAM is its processes' resident memory. A GPU's is what has gone from the card, less the other models' plans."""
    if not model.pids:
        return {}
    load_plan = model.load_plan
    used: dict[Place, int] = {"cpu": sum(map(process_memory, model.pids))}
    if len(load_plan.gpus_before) == len(gpus):
        pairs = enumerate(zip(load_plan.gpus_before, gpus, strict=True))
        others = [other.load_plan.memory for other in residents if other is not model and other.pids]
        used |= {
            index: max(0, before.free_memory - now.free_memory - sum(plan.at(index).total for plan in others))
            for index, (before, now) in pairs
        }
    in_own_files = max(0, load_plan.memory.at("disk").total - load_plan.memory.written)
    return used | {"disk": in_own_files + (folder_size(load_plan.scratch) if load_plan.scratch else 0)}


def hardware_without(residents: Sequence[Model], offload_home: Path) -> Hardware:
    hardware = detect_hardware(offload_home)
    for resident in (model for model in residents if model.pids):
        free = min(hardware.total_memory, hardware.free_memory + sum(map(private_memory, resident.pids)))
        hardware = replace(hardware, free_memory=free)
        if (scratch := resident.load_plan.scratch) and scratch.parent == offload_home:
            hardware = replace(hardware, free_disk=hardware.free_disk + folder_size(scratch))
        # A process's share of a GPU is hard to ask for. What was free with no model there stands in for that.
        earlier = resident.load_plan.gpus_before
        if not resident.runtime.device.startswith("CPU") and len(earlier) == len(hardware.gpus):
            hardware = replace(hardware, gpus=earlier)
    return hardware
