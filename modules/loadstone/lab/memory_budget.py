"""The memory that a copy of a model is recommended for, as it is typed."""

from loadstone.errors import LoadstoneError
from loadstone.hardware import detect_gpus, system_memory
from loadstone.models.memory.budget import parse_size
from loadstone.units import format_bytes


def parse_budget(name: str, text: str | None) -> int | None:
    """A bare number is GiB, as in a loader's options. One that is more than the machine has may well mean MiB."""
    if not (text := (text or "").strip()):
        return None
    size = parse_size(name, text)
    most = max(system_memory()[0], sum(gpu.total_memory for gpu in detect_gpus()))
    if size > most and text[-1].isdigit():
        raise LoadstoneError(
            f"{name} of {text} would be {text} GiB, and this machine has {format_bytes(most)}. "
            f"Give its unit: {text}MiB or {text}GiB."
        )
    return size
