"""The processor, the memory and the disk."""

import os
import platform
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical cores that this process may use. ggml's threads spin, so more of them only fight."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        counts.append(len(os.sched_getaffinity(0)))
    elif (
        sys.platform == "darwin" and (fast := output_of("sysctl", "-n", "hw.perflevel0.physicalcpu").strip()).isdigit()
    ):
        counts.append(int(fast))
    quota = text_of(cgroup / "cpu.max").split() or [
        text_of(cgroup / f"cpu/cpu.cfs_{x}_us") for x in ("quota", "period")
    ]
    if all(part.isdigit() for part in quota):
        counts.append(max(1, int(quota[0]) // int(quota[1])))
    return min(counts)


def others_cpu_seconds() -> float:
    """A clock of the processor time that other programs have had, and other virtual machines in this one's place."""
    times = psutil.cpu_times()
    return float(
        times.user + times.system + getattr(times, "nice", 0) + getattr(times, "steal", 0) - time.process_time()
    )


def processor_name() -> str:
    named = re.search(r"model name\s*: (.*)", info := text_of(Path("/proc/cpuinfo")))
    model = re.search(r"\bmodel\s*: (.*)", info)  # a virtual machine may give all generations one name
    return f"{named[1]}, model {model[1]}" if named and model else platform.processor() or platform.machine()


def system_memory(
    cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> tuple[int, int]:
    """Total and free bytes, within the container's limit if there is one."""
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    own = dict(line.split(":", 2)[1:] for line in text_of(membership).splitlines())
    for root, group, limit_file, used_key in (
        (cgroup, own.get("", ""), "memory.max", "anon"),
        (cgroup / "memory", own.get("memory", ""), "memory.limit_in_bytes", "total_rss"),
    ):
        # systemd and Slurm limit a group below the root, and a limit holds for every group under it.
        inner = Path(group.lstrip("/"))
        for folder in (root / part for part in (inner, *inner.parents)):
            if (limit := text_of(folder / limit_file)).isdigit() and int(limit) < memory.total:
                stats = dict(line.split(maxsplit=1) for line in text_of(folder / "memory.stat").splitlines())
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
    peak = re.search(r"VmHWM:\s*(\d+)", text_of(Path(f"/proc/{pid}/status")))
    return 1024 * int(peak[1]) if peak else process_memory(pid)


def free_disk(folder: Path) -> int:
    for path in (folder, *folder.parents):  # it need not exist yet
        with suppress(OSError):
            return shutil.disk_usage(path).free
    return 0


def text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def output_of(program: str, *arguments: str) -> str:
    if shutil.which(program) is None:
        return ""
    try:
        return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
