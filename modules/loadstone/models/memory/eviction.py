"""Which loaded models may stay beside a new one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loadstone.hardware import Hardware
from loadstone.runtimes.placement import MemoryPlan, Place

# Of all RAM. Models that are only kept in case must not crowd out the user's other programs.
_LEFT_TO_OTHERS = 0.2


@dataclass(frozen=True)
class Tenant:
    name: str
    plan: MemoryPlan
    extra: int = 0  # RAM that it may come to use beyond its plan
    needs_all: bool = False  # it has offload files or other ranks


def who_stays(new: Tenant, residents: Sequence[Tenant], hardware: Hardware, most: int) -> list[str]:
    """`residents` are in order of use, the latest first. `new` was planned as if there were none."""
    if new.needs_all or new.plan.at("disk").total:
        return []
    unified = any(gpu.shares_ram for gpu in hardware.gpus)
    needs = _needs(new, unified)
    left = {share.place: share.room - needs[share.place] for share in new.plan.shares if needs[share.place]}
    if "cpu" in left:
        generous = hardware.free_memory - int(hardware.total_memory * _LEFT_TO_OTHERS) - needs["cpu"]
        left["cpu"] = min(left["cpu"] + new.plan.program, generous)
    staying: list[str] = []
    for resident in residents:
        if resident.name == new.name or resident.needs_all or resident.plan.at("disk").total:
            continue
        own = _needs(resident, unified)
        if len(staying) < most - 1 and all(own[place] <= room for place, room in left.items() if own[place]):
            left = {place: room - own[place] for place, room in left.items()}
            staying.append(resident.name)
    return staying


def _needs(tenant: Tenant, unified: bool) -> Mapping[Place, int]:
    needs = Counter[Place]({share.place: share.total for share in tenant.plan.shares})
    needs["cpu"] += tenant.plan.program + tenant.extra
    needs["cpu"] += sum(size for place, size in needs.items() if unified and isinstance(place, int))
    return needs
