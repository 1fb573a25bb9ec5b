"""The memory bars: how much of each place's capacity the models take, and how much other programs do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loadstone.hardware import Gpu, Hardware, private_memory, system_memory
from loadstone.models.model import Model
from loadstone.runtimes.placement import MemoryPlan, Place


@dataclass(frozen=True)
class Bar:
    name: str
    capacity: int
    others: int  # the system and other programs
    ours: int
    is_over: bool = False

    @property
    def free(self) -> int:
        return max(0, self.capacity - self.others - self.ours)

    def percent(self, size: int) -> float:
        """What does not fit still shows in proportion."""
        return round(100 * size / max(1, self.capacity, self.others + self.ours), 1)


def planned_bars(plan: MemoryPlan, hardware: Hardware) -> list[Bar]:
    """`hardware` is as it would be with no model loaded."""
    bars = []
    for share in plan.shares:
        is_over = plan.needs(share) > share.room
        if share.total and share.place == "cpu":
            others = hardware.total_memory - hardware.free_memory
            bars.append(Bar(share.name, hardware.total_memory, others, share.total + plan.program, is_over))
        elif share.total and isinstance(share.place, int) and share.place < len(hardware.gpus):
            gpu = hardware.gpus[share.place]
            bars.append(Bar(share.name, gpu.total_memory, gpu.total_memory - gpu.free_memory, share.total, is_over))
    return bars


def measured_bars(usage: Mapping[Model, Mapping[Place, int]], gpus: Sequence[Gpu]) -> list[Bar]:
    bars = []
    for index, gpu in enumerate(gpus):
        if not gpu.shares_ram:
            used = gpu.total_memory - gpu.free_memory
            ours = min(used, sum(one.get(index, 0) for one in usage.values()))
            bars.append(Bar(gpu.name, gpu.total_memory, used - ours, ours))
    total, free = system_memory()
    # The system counts a model's mapped file as free, since it could read that again.
    others = max(0, total - free - sum(private_memory(pid) for model in usage for pid in model.pids))
    return [*bars, Bar("RAM", total, others, min(total - others, sum(one.get("cpu", 0) for one in usage.values())))]
