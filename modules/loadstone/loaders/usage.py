"""What a loaded model really takes in each place, and what would be free without it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loadstone.catalog.hardware import Gpu, Hardware, detect_hardware, private_memory, process_memory
from loadstone.engine.model import Model
from loadstone.engine.placement import Place
from loadstone.engine.scratch import folder_size


def measure_usage(model: Model, gpus: Sequence[Gpu]) -> dict[Place, int]:
    """RAM is its processes' resident memory, and a GPU's is what has gone from the card's free memory."""
    if not model.pids:
        return {}
    route = model.route
    used: dict[Place, int] = {"cpu": sum(map(process_memory, model.pids))}
    if len(route.gpus_before) == len(gpus):
        pairs = enumerate(zip(route.gpus_before, gpus, strict=True))
        used |= {index: max(0, before.free_memory - now.free_memory) for index, (before, now) in pairs}
    in_own_files = max(0, route.memory.at("disk").total - route.memory.written)
    return used | {"disk": in_own_files + (folder_size(route.scratch) if route.scratch else 0)}


def hardware_without(resident: Model | None, offload_home: Path) -> Hardware:
    hardware = detect_hardware(offload_home)
    if resident is None or not resident.pids:
        return hardware
    free = min(hardware.total_memory, hardware.free_memory + sum(map(private_memory, resident.pids)))
    if (scratch := resident.route.scratch) and scratch.parent == offload_home:
        hardware = replace(hardware, free_disk=hardware.free_disk + folder_size(scratch))
    # A process's share of a GPU is hard to ask for. What was free before it started stands in for that.
    earlier = resident.route.gpus_before
    gpus = (
        earlier
        if not resident.runtime.device.startswith("CPU") and len(earlier) == len(hardware.gpus)
        else hardware.gpus
    )
    return replace(hardware, free_memory=free, gpus=gpus)
