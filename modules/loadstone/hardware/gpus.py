"""The GPUs: as their drivers list them, as llama.cpp sees them, and whether the installed PyTorch can use them."""

import json
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from loadstone.hardware.system import output_of, system_memory, text_of
from loadstone.installed import Device, Libraries, read_libraries
from loadstone.units import GIB, MIB

_AMD_VENDOR = "0x1002"
_SMALLEST_USEFUL_VRAM = 2 * GIB  # below this it is a processor's built-in graphics
_NVIDIA_FIELDS = "driver_version,pci.bus_id,uuid,name,memory.total,memory.free"
_DRIVERS_OWN_BACKENDS = ("CUDA", "ROCm", "MTL")  # they number the cards as their drivers do
# In a process of its own, as a driver may crash, and keeps memory on the card.
_ASK_LLAMA_CPP = """import sys
if sys.argv[1] not in sys.path: sys.path.insert(0, sys.argv[1])
from loadstone.runtimes.llama_cpp.libraries import print_devices
print_devices()"""


@dataclass(frozen=True)
class Gpu:
    kind: Literal["cuda", "rocm", "metal", "vulkan"]
    name: str
    total_memory: int
    free_memory: int
    driver: int = 0  # NVIDIA's, such as 580
    capability: float = 0.0  # NVIDIA's compute capability, if the driver tells it
    integrated: bool = False
    torch_problem: str = ""  # why the installed PyTorch cannot use it
    bus_id: str = field(default="", compare=False)

    @property
    def shares_ram(self) -> bool:
        return self.integrated or self.kind == "metal"


def detect_gpus() -> tuple[Gpu, ...]:
    """In the order in which the runtimes number them."""
    if cards := driver_gpus():
        build = torch_build()
        cards = tuple(replace(card, torch_problem=torch_problem(build, card)) for card in cards)
    return as_llama_cpp_sees(cards, read_libraries(), _ask_llama_cpp)


def driver_gpus() -> tuple[Gpu, ...]:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        total, free = system_memory()
        share = total * 2 // 3  # what macOS lets Metal use, at the least
        return (Gpu("metal", "Apple GPU", share, min(share, free)),)
    return nvidia_gpus(os.environ.get("CUDA_VISIBLE_DEVICES")) or amd_gpus()


def as_llama_cpp_sees(
    cards: tuple[Gpu, ...], libraries: Libraries | None, ask: Callable[[], Sequence[Device]]
) -> tuple[Gpu, ...]:
    """`ask` gives its devices with the memory that is free now. It is slow, so a card's driver is believed first."""
    if not (libraries and libraries.devices) or libraries.devices[0].backend in _DRIVERS_OWN_BACKENDS:
        return cards
    if libraries.cpu_is_faster:
        return ()
    devices: Sequence[Device] = libraries.devices
    if len(cards) == len(devices) and all(map(is_same, cards, devices)):
        return cards
    if not devices[0].integrated:
        devices = ask()
    gpus = []
    for index, device in enumerate(devices):
        if index < len(cards) and is_same(cards[index], device):
            gpus.append(cards[index])
            continue
        free = min(device.total_memory, system_memory()[1]) if device.integrated else device.free_memory
        problem = f"Only llama.cpp can use the {device.name}."
        gpus.append(
            Gpu("vulkan", device.name, device.total_memory, free, integrated=device.integrated, torch_problem=problem)
        )
    return tuple(gpus)


def is_same(card: Gpu, device: Device) -> bool:
    return card.bus_id == device.bus_id if device.bus_id else card.name == device.name


def torch_build() -> str | None:
    """Such as "cpu", "rocm" or "cu130". None if PyTorch is not installed."""
    if not ((package := find_spec("torch")) and package.origin):
        return None
    versions = dict(
        re.findall(r"^(cuda|hip)\b.*= '([\d.]+)", text_of(Path(package.origin).with_name("version.py")), re.M)
    )
    return "rocm" if "hip" in versions else f"cu{versions['cuda'].replace('.', '')}" if "cuda" in versions else "cpu"


def torch_problem(build: str | None, card: Gpu) -> str:
    """Why that build cannot use that card, if it cannot."""
    if build is None or card.kind == "metal" or (build, card.kind) == ("rocm", "rocm"):
        return ""
    start = f"This PyTorch ({build}) cannot use the {card.name}"
    if card.kind != "cuda" or not build.startswith("cu"):
        return f"{start}."
    cuda = int(build[2:])
    driver, oldest = (580, 7.5) if cuda >= 130 else (525 if cuda >= 120 else 450, 5.0)
    if 0 < card.capability < oldest:
        return f"{start}: it needs compute capability {oldest}, and the card has {card.capability}."
    if cuda < 128 and card.capability >= 10:
        return f"{start}: the card is newer than its CUDA."
    return f"{start}: it needs driver {driver}, and this is {card.driver}." if card.driver < driver else ""


def nvidia_gpus(visible: str | None = None) -> tuple[Gpu, ...]:
    plain = "--format=csv,noheader,nounits"
    listing = output_of("nvidia-smi", f"--query-gpu=compute_cap,{_NVIDIA_FIELDS}", plain)
    if not listing:  # a driver before 510 refuses that first field
        lines = output_of("nvidia-smi", f"--query-gpu={_NVIDIA_FIELDS}", plain).splitlines()
        listing = "\n".join(f"0, {line}" for line in lines)
    return parse_nvidia_listing(listing, visible)


def parse_nvidia_listing(listing: str, visible: str | None) -> tuple[Gpu, ...]:
    chosen = None if visible is None else [part.strip() for part in visible.split(",") if part.strip()]
    gpus = []
    for index, line in enumerate(listing.strip().splitlines()):
        capability, driver, bus_id, uuid, *name, total, free = (field.strip() for field in line.split(","))
        names = [str(index)] if chosen is None else chosen
        if found := [
            at for at, part in enumerate(names) if part == str(index) or uuid.startswith(part) or "MIG-" in part
        ]:
            # Boards with unified memory report no figures of their own.
            sizes = (int(total) * MIB, int(free) * MIB) if total.isdigit() and free.isdigit() else system_memory()
            facts = int(_number(driver)), _number(capability)
            gpus.append((found[0], Gpu("cuda", ", ".join(name), *sizes, *facts, bus_id=bus_id[-12:].lower())))
    return tuple(gpu for _, gpu in sorted(gpus, key=lambda pair: pair[0]))  # in the order in which CUDA numbers them


def amd_gpus(root: Path = Path("/")) -> tuple[Gpu, ...]:
    if not (root / "dev/kfd").exists():
        return ()
    gpus = []
    for device in sorted(root.glob("sys/class/drm/renderD*/device")):
        total, used = text_of(device / "mem_info_vram_total"), text_of(device / "mem_info_vram_used")
        if text_of(device / "vendor") == _AMD_VENDOR and total.isdigit() and int(total) > _SMALLEST_USEFUL_VRAM:
            name = text_of(device / "product_name") or "AMD GPU"
            gpus.append(Gpu("rocm", name, int(total), int(total) - int(used or 0), bus_id=device.resolve().name))
    return tuple(gpus)


def _number(text: str) -> float:
    """0 for nvidia-smi's [N/A]."""
    return float(match[0]) if (match := re.match(r"\d+(\.\d+)?", text)) else 0.0


def _ask_llama_cpp() -> list[Device]:
    lines = output_of(sys.executable, "-P", "-c", _ASK_LLAMA_CPP, str(Path(__file__).parents[2])).splitlines()
    return [Device(**device) for line in lines if line.startswith("[{") for device in json.loads(line)]
