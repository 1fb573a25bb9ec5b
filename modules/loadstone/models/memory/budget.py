"""The memory that a plan may use in each place: what is free, less headroom, within the user's caps."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from loadstone.errors import LoadstoneError
from loadstone.hardware import Gpu, Hardware
from loadstone.runtimes.placement import Place
from loadstone.units import GIB, MIB

RAM_HEADROOM = 256 * MIB
DISK_HEADROOM = 256 * MIB  # so that chats can still be saved
_GPU_HEADROOM = 768 * MIB  # the driver's share of a process, and a desktop that opens a window
_SIZE = re.compile(r"(\d{1,15}(?:[.,]\d{1,6})?) ?([kmgt]i?b?)?(?:[,;]? +|[;]|,(?=\d)|$)")
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Reserved:
    """For a part that runs beside the language model."""

    place: Place
    weights: int
    working: int
    holds: str = ""


@dataclass(frozen=True)
class Budget:
    rooms: Mapping[Place, int]  # the GPUs that may be used, "cpu" and "disk"
    names: Mapping[Place, str]
    program: int = 0  # the idle worker's RAM, which the room leaves out
    unified: bool = False  # what the GPU takes comes out of RAM
    capped: frozenset[Place] = field(default_factory=frozenset)  # by the user, or after memory ran out
    reserved: tuple[Reserved, ...] = ()  # every plan starts with these

    @property
    def gpus(self) -> list[int]:
        """Those with the most room first."""
        return sorted((place for place in self.rooms if isinstance(place, int)), key=lambda gpu: -self.rooms[gpu])

    @property
    def main(self) -> Place:
        return self.gpus[0] if self.gpus else "cpu"


def make_budget(hardware: Hardware, caps: Mapping[Place, int], program: int, *, use_gpus: bool) -> Budget:
    gpus = dict(enumerate(hardware.gpus if use_gpus else ()))
    free: dict[Place, int] = {index: gpu_room(gpu) for index, gpu in gpus.items() if caps.get(index) != 0}
    free |= {"cpu": hardware.free_memory - RAM_HEADROOM - program, "disk": hardware.free_disk - DISK_HEADROOM}
    names: dict[Place, str] = {
        index: f"{gpu.name} ({index})" if len(gpus) > 1 else gpu.name for index, gpu in gpus.items()
    }
    return Budget(
        {place: max(0, min(room, caps.get(place, room))) for place, room in free.items()},
        names | {"cpu": "RAM", "disk": "Disk"},
        program,
        any(gpus[place].shares_ram for place in free if isinstance(place, int)),
        frozenset(caps.keys() & free.keys()),
    )


def gpu_room(gpu: Gpu) -> int:
    # What macOS lets Metal use leaves the system its share already.
    return max(0, gpu.free_memory - (0 if gpu.kind == "metal" else max(_GPU_HEADROOM, gpu.total_memory // 32)))


def parse_size(name: str, text: str) -> int:
    first, *more = parse_sizes(name, text)
    if more:
        raise LoadstoneError(f"{name} takes one size, not '{text[:60]}'.")
    return first


def parse_sizes(name: str, text: str) -> list[int]:
    """A bare number is GiB. GB is 10^9 bytes, as accelerate has it, and G is GiB."""
    rest, sizes = " ".join(text.lower().split()), []
    while rest and (match := _SIZE.match(rest)):
        number, unit = match[1], match[2]
        if "," in number:  # one size with a decimal comma, or two sizes?
            break
        scale = (1000 if unit[1:] == "b" else 1024) ** _UNITS[unit[0]] if unit else GIB
        sizes.append(round(float(number) * scale))
        rest = rest[match.end() :]
    if rest or not sizes:
        raise LoadstoneError(
            f"{name} cannot be '{text[:60]}'. Write a size like 10, 7.5GiB or 3500MiB, with spaces between several."
        )
    return sizes
