"""What this machine has. Found without torch, so that the web process can ask."""

from dataclasses import dataclass
from pathlib import Path

from loadstone.hardware.gpus import Gpu, detect_gpus
from loadstone.hardware.system import (
    free_disk,
    peak_memory,
    private_memory,
    process_memory,
    system_memory,
    text_of,
    usable_cores,
)

__all__ = [
    "Gpu",
    "Hardware",
    "detect_gpus",
    "detect_hardware",
    "peak_memory",
    "private_memory",
    "process_memory",
    "system_memory",
    "usable_cores",
]


@dataclass(frozen=True)
class Hardware:
    cores: int
    total_memory: int
    free_memory: int
    gpus: tuple[Gpu, ...] = ()
    fast_bf16: bool = False
    huge_pages: bool = False
    free_disk: int = 2**50  # where offload files go

    @property
    def torch_gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if not gpu.torch_problem)


def detect_hardware(offload_folder: Path | None = None) -> Hardware:
    total, free = system_memory()
    flags = text_of(Path("/proc/cpuinfo")).split()
    pages = text_of(Path("/sys/kernel/mm/transparent_hugepage/enabled"))
    huge_pages = "[always]" in pages or "[madvise]" in pages
    disk = free_disk(offload_folder or Path.cwd())
    return Hardware(usable_cores(), total, free, detect_gpus(), "avx512_bf16" in flags, huge_pages, disk)
