"""What this machine has. Found without torch, so that the web process can ask."""

import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from loadstone.units import GIB, MIB

_AMD_VENDOR = "0x1002"
_SMALLEST_USEFUL_VRAM = 2 * GIB  # below this it is a processor's built-in graphics


@dataclass(frozen=True)
class Gpu:
    kind: Literal["cuda", "rocm", "metal"]
    name: str
    total_memory: int
    free_memory: int


@dataclass(frozen=True)
class Hardware:
    cores: int
    total_memory: int
    free_memory: int
    gpus: tuple[Gpu, ...] = ()
    fast_bf16: bool = False
    huge_pages: bool = False
    free_disk: int = 2**50  # where offload files go


def detect_hardware(offload_folder: Path | None = None) -> Hardware:
    total, free = system_memory()
    flags = _read(Path("/proc/cpuinfo")).split()
    pages = _read(Path("/sys/kernel/mm/transparent_hugepage/enabled"))
    huge_pages = "[always]" in pages or "[madvise]" in pages
    disk = _free_disk(offload_folder or Path.cwd())
    return Hardware(usable_cores(), total, free, detect_gpus(), "avx512_bf16" in flags, huge_pages, disk)


def detect_gpus() -> tuple[Gpu, ...]:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        total, free = system_memory()
        share = total * 2 // 3  # what macOS lets Metal use, at the least
        return (Gpu("metal", "Apple GPU", share, min(share, free)),)
    return _nvidia_gpus() or amd_gpus()


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical cores that this process may use. ggml's threads spin, so more of them only fight."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        counts.append(len(os.sched_getaffinity(0)))
    elif sys.platform == "darwin" and (fast := _output("sysctl", "-n", "hw.perflevel0.physicalcpu").strip()).isdigit():
        counts.append(int(fast))
    quota = _read(cgroup / "cpu.max").split() or [_read(cgroup / f"cpu/cpu.cfs_{x}_us") for x in ("quota", "period")]
    if all(part.isdigit() for part in quota):
        counts.append(max(1, int(quota[0]) // int(quota[1])))
    return min(counts)


def system_memory(
    cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> tuple[int, int]:
    """Total and free bytes, within the container's limit if there is one."""
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    own = dict(line.split(":", 2)[1:] for line in _read(membership).splitlines())
    for root, group, limit_file, used_key in (
        (cgroup, own.get("", ""), "memory.max", "anon"),
        (cgroup / "memory", own.get("memory", ""), "memory.limit_in_bytes", "total_rss"),
    ):
        # systemd and Slurm limit a group below the root, and a limit holds for every group under it.
        inner = Path(group.lstrip("/"))
        for folder in (root / part for part in (inner, *inner.parents)):
            if (limit := _read(folder / limit_file)).isdigit() and int(limit) < memory.total:
                stats = dict(line.split(maxsplit=1) for line in _read(folder / "memory.stat").splitlines())
                total, free = min(total, int(limit)), min(free, max(0, int(limit) - int(stats.get(used_key, 0))))
    return total, free


def process_memory(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


def private_memory(pid: int) -> int:
    """Without mapped files, which the system already counts as free."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def peak_memory(pid: int) -> int:
    """Where the system keeps it. Otherwise, the memory now."""
    peak = re.search(r"VmHWM:\s*(\d+)", _read(Path(f"/proc/{pid}/status")))
    return 1024 * int(peak[1]) if peak else process_memory(pid)


def _free_disk(folder: Path) -> int:
    for path in (folder, *folder.parents):  # it need not exist yet
        with suppress(OSError):
            return shutil.disk_usage(path).free
    return 0


def _nvidia_gpus() -> tuple[Gpu, ...]:
    listing = _output("nvidia-smi", "--query-gpu=uuid,name,memory.total,memory.free", "--format=csv,noheader,nounits")
    return parse_nvidia_listing(listing, os.environ.get("CUDA_VISIBLE_DEVICES"))


def parse_nvidia_listing(listing: str, visible: str | None) -> tuple[Gpu, ...]:
    chosen = None if visible is None else [part.strip() for part in visible.split(",") if part.strip()]
    gpus = []
    for index, line in enumerate(listing.strip().splitlines()):
        uuid, *name, total, free = (field.strip() for field in line.split(","))
        names = [str(index)] if chosen is None else chosen
        if found := [
            at for at, part in enumerate(names) if part == str(index) or uuid.startswith(part) or "MIG-" in part
        ]:
            # Boards with unified memory report no figures of their own.
            sizes = (int(total) * MIB, int(free) * MIB) if total.isdigit() and free.isdigit() else system_memory()
            gpus.append((found[0], Gpu("cuda", ", ".join(name), *sizes)))
    return tuple(gpu for _, gpu in sorted(gpus, key=lambda pair: pair[0]))  # in the order in which CUDA numbers them


def amd_gpus(root: Path = Path("/")) -> tuple[Gpu, ...]:
    if not (root / "dev/kfd").exists():
        return ()
    gpus = []
    for device in sorted(root.glob("sys/class/drm/renderD*/device")):
        total, used = _read(device / "mem_info_vram_total"), _read(device / "mem_info_vram_used")
        if _read(device / "vendor") == _AMD_VENDOR and total.isdigit() and int(total) > _SMALLEST_USEFUL_VRAM:
            name = _read(device / "product_name") or "AMD GPU"
            gpus.append(Gpu("rocm", name, int(total), int(total) - int(used or 0)))
    return tuple(gpus)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def _output(program: str, *arguments: str) -> str:
    if shutil.which(program) is None:
        return ""
    try:
        return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
