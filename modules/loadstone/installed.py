"""What Loadstone has fetched for itself, and where. It belongs to the environment, not to a data folder."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BINDING_VERSION = "0.3.38"  # of llama-cpp-python. Its structures must match the libraries' to the byte
RECORD_VERSION = 1
# `--llama-cpp` and `--llama-cpp-mirror` set these, so that every child process agrees.
OWN_LIBRARIES, MIRROR = "LOADSTONE_LLAMA_CPP", "LOADSTONE_LLAMA_CPP_MIRROR"


@dataclass(frozen=True)
class Device:
    """A GPU, as llama.cpp sees it."""

    backend: str  # such as CUDA or Vulkan
    name: str
    total_memory: int
    free_memory: int
    integrated: bool = False
    bus_id: str = ""


@dataclass(frozen=True)
class Libraries:
    """Prebuilt libraries of llama.cpp that have passed their trial."""

    folder: Path
    devices: tuple[Device, ...] = ()
    cpu_is_faster: bool = False  # than those devices, which are integrated


def install_home() -> Path:
    """Inside the .venv that server.py made. Any other environment is its owner's, and is never written to."""
    if (own := Path(sys.prefix) / "loadstone").is_dir():
        return own
    import platformdirs  # not at the top: the first run's installer needs this module before anything is installed

    return platformdirs.user_data_path("loadstone", appauthor=False) / "installed"


def source_dir() -> Path:
    return install_home() / f"source-{BINDING_VERSION}"


def binding_dir() -> Path:
    """Holds the `llama_cpp` package, without libraries."""
    return source_dir() / "binding"


def own_libraries() -> Path | None:
    return Path(folder).absolute() if (folder := os.environ.get(OWN_LIBRARIES)) else None


def libraries_record() -> Path:
    return install_home() / f"llama.cpp-{'own' if own_libraries() else BINDING_VERSION}.json"


def read_record(path: Path) -> dict[str, Any]:
    """One that is damaged, or from another release, counts as none: what it notes can be found out again."""
    try:
        record = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    return record if record.get("version") == RECORD_VERSION else {}


def read_libraries() -> Libraries | None:
    """None where llama.cpp is compiled into the environment, or is absent."""
    record = read_record(libraries_record())
    if not record.get("folder"):
        return None
    folder = install_home() / record["folder"]  # a user's own is absolute
    if not folder.is_dir() or own_libraries() not in (None, folder):
        return None
    return Libraries(folder, tuple(Device(**device) for device in record["devices"]), record["cpu_is_faster"])
