"""Loads llama.cpp's prebuilt libraries for the binding, and asks ggml what the binding cannot."""

import ctypes
import json
import os
import sys
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loadstone.installed import Device, binding_dir, own_libraries, read_libraries

_GPU, _INTEGRATED_GPU = 1, 2  # of ggml_backend_dev_type
_FILE_NAME = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so")


class _DeviceProps(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        ("caps", ctypes.c_bool * 64),  # more than it has
    )


def load_prebuilt() -> None:
    """A compiled binding finds its own libraries, and needs none of this."""
    if (folder := _prebuilt_folder()) is None:
        return
    os.environ["LLAMA_CPP_LIB_PATH"] = os.environ["MTMD_CPP_LIB"] = str(folder)
    if binding_dir().is_dir():
        sys.path.insert(0, str(binding_dir()))
    if sys.platform == "win32":  # ggml opens its backends the old way, which looks on the PATH for what they need
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    # Left to itself, llama.cpp would look for its backends beside Python, and in the working folder.
    if not _call("ggml_backend_reg_count", ctypes.c_size_t):
        _call("ggml_backend_load_all_from_path", None, os.fsencode(folder))


def commit() -> str:
    return str(_call("ggml_commit", ctypes.c_char_p).decode())


def has_cpu_backend() -> bool:
    return bool(_call("ggml_backend_dev_by_type", ctypes.c_void_p, 0))


def gpu_devices() -> list[Device]:
    return [device for _, device in _gpus()]


def gpu_handles() -> list[int]:
    return [handle for handle, _ in _gpus()]


def device_list() -> ctypes.c_void_p | None:
    """For `llama_model_params.devices`, so that the cards are numbered as in a memory plan."""
    handles = gpu_handles()
    return ctypes.cast((ctypes.c_void_p * (len(handles) + 1))(*handles), ctypes.c_void_p) if handles[1:] else None


def print_devices() -> None:
    print(json.dumps([asdict(device) for device in gpu_devices()]))


def why_backends_fail() -> list[str]:
    """ggml passes over a backend that does not load, without a word."""
    reasons: dict[str, None] = {}
    for path in sorted(library_folder().glob("*ggml-*")):
        if path.suffix in (".so", ".dll"):
            try:
                ctypes.CDLL(str(path))
            except OSError as error:
                reasons[str(error).replace(f"{path.parent}{os.sep}", "")] = None
    return [*reasons]


def _gpus() -> list[tuple[int, Device]]:
    """Those that llama.cpp would use: each card once, and integrated graphics only where there is no card."""
    found: dict[object, tuple[int, Device]] = {}
    for index in range(_call("ggml_backend_dev_count", ctypes.c_size_t)):
        handle = ctypes.c_void_p(_call("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t(index)))
        if _call("ggml_backend_dev_type", ctypes.c_int, handle) not in (_GPU, _INTEGRATED_GPU):
            continue
        _call("ggml_backend_dev_get_props", None, handle, ctypes.byref(props := _DeviceProps()))
        registry = ctypes.c_void_p(_call("ggml_backend_dev_backend_reg", ctypes.c_void_p, handle))
        device = Device(
            backend=_call("ggml_backend_reg_name", ctypes.c_char_p, registry).decode(),
            name=props.description.decode(errors="replace"),
            total_memory=props.memory_total,
            free_memory=props.memory_free,
            integrated=props.type == _INTEGRATED_GPU,
            bus_id=(props.device_id or b"").decode(),
        )
        found.setdefault(device.bus_id or index, (handle.value or 0, device))
    gpus = [one for one in found.values() if not one[1].integrated] or [*found.values()]
    # Vulkan puts the desktop's card first. The drivers' own tools, and PyTorch, go by the bus.
    return sorted(gpus, key=lambda one: one[1].bus_id if one[1].backend == "Vulkan" else "")


def _prebuilt_folder() -> Path | None:
    return own_libraries() or (libraries.folder if (libraries := read_libraries()) else None)


@cache
def library_folder() -> Path:
    if folder := _prebuilt_folder() or os.environ.get("LLAMA_CPP_LIB_PATH"):
        return Path(folder)
    binding = find_spec("llama_cpp")
    assert binding is not None
    return Path(str(binding.origin)).with_name("lib")


@cache
def _ggml() -> list[ctypes.CDLL]:
    return [ctypes.CDLL(str(library_folder() / _FILE_NAME.format(name))) for name in ("ggml-base", "ggml")]


def _call(name: str, result: Any, *arguments: object) -> Any:
    base, registry = _ggml()
    function = getattr(base if hasattr(base, name) else registry, name)
    function.restype = result
    return function(*arguments)
