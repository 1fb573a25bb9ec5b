"""What DeepSpeed's ZeRO-3 takes on this machine."""

from collections.abc import Sequence

from loadstone.models.memory.budget import Budget
from loadstone.models.memory.footprint import Footprint
from loadstone.models.memory.ledger import Ledger
from loadstone.runtimes.configs import Zero
from loadstone.runtimes.placement import MemoryPlan, Place
from loadstone.units import MIB

_SMALLEST_SWAPPED = MIB  # DeepSpeed keeps a smaller part of a tensor in RAM


def place_zero(
    footprint: Footprint, budget: Budget, zero: Zero, devices: Sequence[Place], converted: int, context: int
) -> MemoryPlan:
    """`devices` are where this machine's ranks compute. Each rank has the whole cache."""
    ledger, weights = Ledger(budget, context, footprint.checkpoints(context)), footprint.weights
    offloaded: Place = "disk" if zero.offload == "nvme" else "cpu"
    homes = [device if zero.offload == "none" else offloaded for device in devices]
    small = sum(size for sizes in weights.tensors for size in sizes if size < _SMALLEST_SWAPPED * zero.ranks)
    unswapped = small if zero.offload == "nvme" else 0
    for device, home in zip(devices, homes, strict=True):
        ledger.add(home, (weights.total - unswapped) // zero.ranks)
        ledger.add("cpu", unswapped // zero.ranks)
        # A weight is gathered whole to compute. On a GPU the next one is fetched meanwhile.
        gathered = weights.largest * (3 if device != "cpu" else 2 if zero.ranks > 1 else 1)
        on_gpu = device != "cpu"
        cache = sum(footprint.caches(context, on_gpu))
        ledger.add(device, cache=cache, working=footprint.working(context, on_gpu) + gathered)
        if zero.offload == "nvme":
            ledger.add("cpu", working=zero.BUFFERS * weights.largest // zero.ranks + 48 * MIB)
        ledger.add("disk", working=converted)
    for home in dict.fromkeys(homes):
        whole = homes.count(home) == zero.ranks
        ledger.add(home, holds="every weight" if whole else f"{homes.count(home)}/{zero.ranks} of every weight")
    ledger.make_room_to_load(len(devices) * footprint.loading)
    return ledger.plan(ledger.plan().at("disk").total)
