"""What every benchmark prints."""

import platform
import statistics
from collections.abc import Sequence

from loadstone.hardware import detect_hardware
from loadstone.hardware.system import processor_name
from loadstone.units import format_bytes


def print_machine() -> None:
    hardware = detect_hardware()
    gpus = ", ".join(gpu.name for gpu in hardware.gpus) or "no GPU"
    memory = format_bytes(hardware.total_memory)
    print(f"{platform.system()} {platform.machine()}, {hardware.cores} cores of {processor_name()}, {memory}, {gpus}")


def spread(values: Sequence[float], digits: int = 1) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def verdict(measure: str, met: bool) -> int:
    """Prints the outcome, and returns the exit status."""
    print(f"{measure}: {'met' if met else 'MISSED'}")
    return 0 if met else 1
