"""The `deepspeed` loader: ZeRO-3 inference, on ranks that Loadstone starts or that a launcher did."""

import os
import shlex
import socket
import subprocess
import sysconfig
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from loadstone.errors import LoadError
from loadstone.models.loaders.base import Job, Loader, opening
from loadstone.models.loaders.memory_budget import budget_of, check_room
from loadstone.models.loaders.options import CPU_MEMORY, DTYPE, GPU_MEMORY, OFFLOAD, RANKS
from loadstone.models.loaders.pytorch import TORCH_OPTIONS, torch_route
from loadstone.models.loaders.repack_cache import shape_identity
from loadstone.models.loaders.weight_formats import DTYPES, TorchWay, converted_bytes, footprint_of
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.context import fit_context
from loadstone.models.memory.footprint import DEEPSPEED_PROGRAM
from loadstone.models.memory.partitions import place_zero
from loadstone.models.model import Route
from loadstone.process.ranks.link import interface_to
from loadstone.process.ranks.local import LocalRanks
from loadstone.runtimes.configs import TorchRecipe, Zero
from loadstone.runtimes.placement import MemoryPlan, Place, Placement
from loadstone.units import format_number

_WHERE = {"none": "", "cpu": ", offloaded to RAM", "nvme": ", offloaded to NVMe"}
_BORROWED = ("base_model", "tokenizer")


def plan_deepspeed(job: Job, meeting: tuple[str, int] | None = None) -> Route:
    """`meeting` is given on a launched rank other than the first."""
    job.require("torch", "deepspeed")
    launch, use_gpus = job.settings.launch, job.device != "cpu" and bool(job.hardware.gpus)
    budget, notes = budget_of(job, DEEPSPEED_PROGRAM, use_gpus=use_gpus)
    devices = _devices(job, budget)
    budget, _ = budget_of(job, DEEPSPEED_PROGRAM * len(devices), use_gpus=use_gpus)
    dtype = DTYPES.get(str(job.options.get("dtype"))) or job.entry.precision or "float32"
    way, converted = TorchWay(dtype, dtype), converted_bytes(job, dtype)
    footprint = footprint_of(job, way, dtype)
    base = Zero("none", launch.ranks if launch else len(devices), launch.rank if launch else 0, Path())

    def place(context: int) -> tuple[MemoryPlan, Zero]:
        zeros = [replace(base, offload=cast(Any, offload)) for offload in _offloads(job, budget)]
        plans = [(place_zero(footprint, budget, zero, devices, converted, context), zero) for zero in zeros]
        return next((one for one in plans if not one[0].overdrawn), plans[-1])

    plan, zero, fitted = fit_context(job.entry, job.options.get("context_length"), place)
    cure = (
        "Allow more, or lower context_length." if zero.offload == "nvme" else "Set offload to nvme, or leave it unset."
    )
    notes += check_room(job, plan, budget, cure) + fitted
    if zero.offload == "nvme" and not job.preview:
        _check_libaio()
    job = replace(job, hardware=replace(job.hardware, cores=max(1, job.hardware.cores // len(devices))))
    summary = f"DeepSpeed ZeRO-3, {dtype}, {format_number(zero.ranks, 'rank')}{_WHERE[zero.offload]}"
    own_device = devices[launch.local_rank if launch else 0]
    route = torch_route(job, way, summary, plan, Placement(own_device), notes, scratch=True, zero=zero)
    if job.preview:
        return route
    if launch and launch.ranks > 1:
        return _as_launched(route, meeting) if meeting else _leading_launched(job, route)
    return _with_own_ranks(route, devices)


def _devices(job: Job, budget: Budget) -> list[Place]:
    """Of this machine's ranks."""
    launch, asked = job.settings.launch, job.options.get("ranks")
    if launch and asked not in (None, launch.ranks):
        raise LoadError(f"ranks is {asked}, but the launcher has started {launch.ranks}. Unset it.")
    if budget.unified:
        raise LoadError("DeepSpeed does not run on Apple's GPU. Use flexgen, or set device to cpu.")
    count = launch.local_ranks if launch else int(asked or len(budget.gpus) or 1)
    if 0 < len(budget.gpus) < count:
        raise LoadError(
            f"Each of {count} ranks needs a GPU of its own, and this machine has {len(budget.gpus)} to use. "
            "Start fewer ranks, or set device to cpu."
        )
    return [*sorted(budget.gpus[:count])] if budget.gpus else ["cpu"] * count


def _offloads(job: Job, budget: Budget) -> list[str]:
    """To try, the fastest first."""
    if (asked := job.options.get("offload", "auto")) != "auto":
        return [str(asked)]
    return ["nvme"] if job.settings.nvme_offload_dir else ["none", "cpu", "nvme"] if budget.gpus else ["cpu", "nvme"]


def _environment(route: Route, interface: str) -> dict[str, str]:
    on_cpu = cast(TorchRecipe, route.recipe).placement.main == "cpu"
    return {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "DS_ACCELERATOR": "cpu" if on_cpu else "cuda",
    }


def _for_rank(route: Route, **changes: Any) -> TorchRecipe:
    recipe = cast(TorchRecipe, route.recipe)
    return replace(recipe, zero=replace(cast(Zero, recipe.zero), **changes))


def _with_own_ranks(route: Route, devices: list[Place]) -> Route:
    assert route.scratch is not None
    first, *others = (
        replace(_for_rank(route, rank=rank, meeting=route.scratch / "ranks"), placement=Placement(device))
        for rank, device in enumerate(devices)
    )
    environment = _environment(route, "lo")  # ranks on one machine listen to no other
    return replace(route, recipe=first, environment=environment, crew=partial(LocalRanks, others, environment))


def _as_launched(route: Route, meeting: tuple[str, int]) -> Route:
    environment = _environment(route, interface_to(meeting[0]))
    return replace(route, recipe=_for_rank(route, meeting=meeting), environment=environment)


def _leading_launched(job: Job, route: Route) -> Route:
    assert job.cluster is not None
    with socket.create_server((job.cluster.gather(job.task), 0)) as probe:
        meeting = probe.getsockname()
    recipe = cast(TorchRecipe, route.recipe)
    assert recipe.zero is not None
    # What every rank must agree on. The rest is each machine's own business.
    options = {name: value for name, value in job.options.items() if name in _BORROWED} | {
        "context_length": recipe.context_length,
        "offload": recipe.zero.offload,
        "dtype": next(name for name, dtype in DTYPES.items() if dtype == recipe.dtype),
        "device": "cpu" if recipe.placement.main == "cpu" else "gpu",
    }
    order = {"model": job.entry.name, "shapes": shape_identity(job.checkpoint), "options": options}
    crew = job.cluster.prepare(order | {"address": meeting[0], "port": meeting[1]}, job.task)
    return replace(_as_launched(route, meeting), crew=crew)


def _check_libaio() -> None:
    """As DeepSpeed's own build will find it, but in a moment, and before the current model is unloaded."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    flags = shlex.split(f"{os.environ.get('CFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
    source = b"#include <libaio.h>\nint main(void) { return io_submit(0, 0, 0); }\n"
    with tempfile.TemporaryDirectory() as folder:
        command = [*compiler, "-x", "c", "-", "-o", f"{folder}/probe", *flags, "-laio"]
        try:
            lacking = "libaio" if subprocess.run(command, input=source, capture_output=True).returncode else ""
        except OSError:
            lacking = "a C++ compiler"
    if lacking:
        raise LoadError(
            f"DeepSpeed's NVMe offload needs {lacking}, which is not installed. Install libaio-dev and build-essential "
            "(libaio-devel and gcc-c++ on Fedora), or use the flexgen loader, which needs neither."
        )


DEEPSPEED = Loader(
    "deepspeed",
    "DeepSpeed's ZeRO-3: shares the weights among GPUs or machines, and offloads them to RAM or NVMe.",
    (*TORCH_OPTIONS, GPU_MEMORY, CPU_MEMORY, RANKS, OFFLOAD, DTYPE),
    plan_deepspeed,
    opening("float"),
    ("torch", "deepspeed"),
)
