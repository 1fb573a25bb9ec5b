"""Report the hardware, which loaders work, and how to mend the others."""

import argparse
import os
import platform
import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from loadstone import __version__
from loadstone.cli.common import common_settings
from loadstone.errors import LoadstoneError
from loadstone.hardware.gpus import detect_gpus, driver_gpus
from loadstone.install.builds import torch_advice
from loadstone.install.packages import BACKENDS, LLAMA_CPP, TORCH
from loadstone.install.releases import this_machine, ways_for
from loadstone.installed import own_libraries
from loadstone.preferences import Preferences
from loadstone.settings import Settings
from loadstone.tasks import Report, Task
from loadstone.units import format_bytes, format_number

if TYPE_CHECKING:
    from loadstone.install.installer import Installer

USAGE = "doctor [options]"
_MODULES = {
    "ggml": "loadstone.runtimes.llama_cpp.runtime",
    "torch": "loadstone.runtimes.torch.preload",
    **{name: name for name in ("bitsandbytes", "rwkv", "gptqmodel", "deepspeed")},
}


def add_flags(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    return [parser]


def run(flags: argparse.Namespace) -> None:
    from loadstone.install.installer import Installer, managed_records
    from loadstone.models.usage import hardware_without

    settings, installer = common_settings(flags), Installer(managed_records())
    if own_libraries():
        installer.provide(LLAMA_CPP, Task("Trying"))
    hardware = hardware_without((), settings.data_dir)
    print(f"Loadstone {__version__}, on Python {platform.python_version()} and {platform.platform(terse=True)}")
    cpu = f"{platform.machine()}, {format_number(hardware.cores, 'core')}" + ", with bfloat16" * hardware.fast_bf16
    memory = f"{format_bytes(hardware.free_memory)} free of {format_bytes(hardware.total_memory)}"
    gpus = [
        f"{gpu.name} ({gpu.kind}), {format_bytes(gpu.free_memory)} free of {format_bytes(gpu.total_memory)}"
        for gpu in hardware.gpus
    ]
    _section("Hardware", [("CPU", cpu), ("RAM", memory), *(("GPU", one) for one in gpus or ["none was found"])])
    _section("Folders", _folders(settings))
    _section("Packages", _packages(installer))
    loaders = _loaders(installer, has_gpu=bool(gpus))
    _section("Loaders", loaders)
    if not dict(loaders)["auto"].startswith(("works", "is not ready")):
        raise SystemExit(1)


def _section(title: str, rows: list[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in rows)
    print(f"\n{title}", *(f"  {label:{width}}  {text}" for label, text in rows), sep="\n", flush=True)


def _folders(settings: Settings) -> list[tuple[str, str]]:
    from loadstone.models.catalog.scan import Catalog

    def described(folder: Path, flag: str) -> str:
        existing = next(one for one in (folder, *folder.parents) if one.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            return f"{folder} cannot be written to. Change its permissions, or choose another {flag}."
        return f"{folder}, with {format_bytes(shutil.disk_usage(existing).free)} free"

    folders = Preferences(settings).model_dirs
    entries = Catalog(folders, trusts_code=settings.trust_remote_code).scan()
    rows = [("Data", described(settings.data_dir, "--data-dir"))]
    rows += [("Models", described(folder, "--model-dir")) for folder in settings.model_dirs]
    rows += [("Models", f"{folder}, added in the page") for folder in folders if folder not in settings.model_dirs]
    rows.append(
        ("", f"{sum(not entry.problem for entry in entries)} of {format_number(len(entries), 'model')} can be loaded.")
    )
    return rows + [("", f"{entry.name}: {entry.problem}") for entry in entries if entry.problem]


def _packages(installer: "Installer") -> list[tuple[str, str]]:
    """What was chosen for each, why, and what would be faster."""
    rows = []
    for package in installer.packages:
        status = installer.status(package)
        rows.append((package.title, f"{status.label}. {status.detail}".strip()))
        faster = status.faster
        if package == LLAMA_CPP and not own_libraries():
            ways, obstacles = ways_for(this_machine())
            if ways:
                rows.append(("", f"Prebuilt libraries that suit this machine: {', then '.join(x.name for x in ways)}."))
            faster = faster or " ".join(obstacles)
        elif package == TORCH:
            faster = torch_advice(driver_gpus())
        if faster and status.state != "failed":
            rows.append(("", f"What would be faster: {faster}"))
    return rows


def _loaders(installer: "Installer", has_gpu: bool) -> list[tuple[str, str]]:
    from loadstone.models.backends import unavailable_backends
    from loadstone.models.loaders.registry import LOADERS
    from loadstone.process.parent import run_job

    print("\nTrying each library, which takes a while.", file=sys.stderr)
    problems, on_gpu = unavailable_backends(installer), {}
    coming = {backend for backend, package in BACKENDS.items() if installer.status(package).is_coming}
    for backend in (name for name in _MODULES if name not in (*problems, *coming)):
        try:
            on_gpu[backend] = run_job(partial(_try, backend), backend, Task("Trying"))
        except LoadstoneError as error:
            problems[backend] = f"{backend} is installed, but does not start. {error} Install it again."
    rows = []
    for loader in LOADERS:
        needs = loader.needs or (("ggml" if "ggml" not in problems else "torch",) if loader.name == "auto" else ())
        if why := next((problems[backend] for backend in needs if backend in problems), None):
            rows.append((loader.name, f"does not work. {why}"))
        elif awaited := next((backend for backend in needs if backend in coming), None):
            rows.append((loader.name, f"is not ready: {BACKENDS[awaited].title} installs when it is first needed."))
        elif has_gpu and (slow := next((one for one in needs if one in ("ggml", "torch") and not on_gpu[one]), None)):
            rows.append((loader.name, f"works on the CPU alone, as {BACKENDS[slow].title} does not reach the GPU."))
        else:
            rows.append((loader.name, "works"))
    return rows


def _try(backend: str, report: Report) -> bool:
    """In a process of its own, as a broken library may crash it. Returns whether it reaches a GPU."""
    from loadstone.models.loaders.llama_cpp import reaches_a_gpu
    from loadstone.models.loaders.quantized import KERNEL_ENVIRONMENT

    os.environ.update(KERNEL_ENVIRONMENT)
    import_module(_MODULES[backend])
    if backend == "torch":
        torch = import_module("torch")
        if any(gpu.torch_problem for gpu in detect_gpus()[:1]):  # plans leave that card out
            return False
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        return bool(torch.ones(2, device=device).sum() == 2) and device != "cpu"  # a wrong build fails only here
    return backend == "ggml" and reaches_a_gpu(report)
