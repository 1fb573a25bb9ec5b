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
from loadstone.models.loaders.base import LoadContext, Loader, opening
from loadstone.models.loaders.memory_budget import check_room, torch_budget_of
from loadstone.models.loaders.options import loader_options
from loadstone.models.loaders.pytorch import TORCH_OPTIONS, torch_plan
from loadstone.models.loaders.repack_cache import shape_identity
from loadstone.models.loaders.vision import plan_tower
from loadstone.models.loaders.weight_formats import DTYPES, WeightFormat, converted_bytes, footprint_of
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.context import fit_context
from loadstone.models.memory.footprint import DEEPSPEED_PROGRAM
from loadstone.models.memory.partitions import place_zero
from loadstone.models.plan import LoadPlan
from loadstone.process.ranks.link import interface_to
from loadstone.runtimes.configs import TorchConfig, Zero
from loadstone.runtimes.opening import start_ranks
from loadstone.runtimes.placement import MemoryPlan, Place, Placement
from loadstone.units import format_number

_WHERE = {"none": "", "cpu": ", offloaded to RAM", "nvme": ", offloaded to NVMe"}
_BORROWED = ("base_model", "tokenizer")


def plan_deepspeed(context: LoadContext, meeting: tuple[str, int] | None = None) -> LoadPlan:
    """`meeting` is given on a launched rank other than the first."""
    context.require("torch", "deepspeed")
    launch, use_gpus = context.settings.launch, context.device != "cpu" and bool(context.hardware.torch_gpus)
    budget, notes = torch_budget_of(context, DEEPSPEED_PROGRAM, use_gpus=use_gpus)
    devices = _devices(context, budget)
    budget, _ = torch_budget_of(context, DEEPSPEED_PROGRAM * len(devices), use_gpus=use_gpus)
    dtype = DTYPES.get(str(context.options.get("dtype"))) or context.entry.precision or "float32"
    weight_format, converted = WeightFormat(dtype, dtype), converted_bytes(context, dtype)
    sight = plan_tower(context, budget, dtype, streams=True)
    budget, notes = sight.budget, [*notes, *sight.notes]
    footprint = footprint_of(context, weight_format, dtype)
    base = Zero("none", launch.ranks if launch else len(devices), launch.rank if launch else 0, Path())

    def place(length: int) -> tuple[MemoryPlan, Zero]:
        zeros = [replace(base, offload=cast(Any, offload)) for offload in _offloads(context, budget)]
        plans = [(place_zero(footprint, budget, zero, devices, converted, length), zero) for zero in zeros]
        return next((one for one in plans if not one[0].overdrawn), plans[-1])

    plan, zero, fitted = fit_context(context.entry, context.options.get("context_length"), place)
    cure = (
        "Allow more, or lower context_length." if zero.offload == "nvme" else "Set offload to nvme, or leave it unset."
    )
    notes += check_room(context, plan, budget, cure) + fitted
    context = replace(context, hardware=replace(context.hardware, cores=max(1, context.hardware.cores // len(devices))))
    summary = f"DeepSpeed ZeRO-3, {dtype}, {format_number(zero.ranks, 'rank')}{_WHERE[zero.offload]}"
    own_device = devices[launch.local_rank if launch else 0]
    load_plan = torch_plan(
        context,
        weight_format,
        summary,
        plan,
        Placement(own_device),
        notes,
        scratch=True,
        zero=zero,
        vision=sight.vision,
    )

    def finish(planned: LoadPlan) -> LoadPlan:
        if zero.offload == "nvme":
            _check_libaio()
        if launch and launch.ranks > 1:
            return _as_launched(planned, meeting) if meeting else _leading_launched(context, planned)
        return _with_own_ranks(planned, devices)

    return replace(load_plan, finish=finish)


def _devices(context: LoadContext, budget: Budget) -> list[Place]:
    """Of this machine's ranks."""
    launch, asked = context.settings.launch, context.options.get("ranks")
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


def _offloads(context: LoadContext, budget: Budget) -> list[str]:
    """To try, the fastest first."""
    if (asked := context.options.get("offload", "auto")) != "auto":
        return [str(asked)]
    return (
        ["nvme"] if context.settings.nvme_offload_dir else ["none", "cpu", "nvme"] if budget.gpus else ["cpu", "nvme"]
    )


def _environment(load_plan: LoadPlan, interface: str) -> dict[str, str]:
    on_cpu = cast(TorchConfig, load_plan.runtime_config).placement.main == "cpu"
    return {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "DS_ACCELERATOR": "cpu" if on_cpu else "cuda",
    }


def _for_rank(load_plan: LoadPlan, **changes: Any) -> TorchConfig:
    runtime_config = cast(TorchConfig, load_plan.runtime_config)
    return replace(runtime_config, zero=replace(cast(Zero, runtime_config.zero), **changes))


def _with_own_ranks(load_plan: LoadPlan, devices: list[Place]) -> LoadPlan:
    assert load_plan.scratch is not None
    first, *others = (
        replace(_for_rank(load_plan, rank=rank, meeting=load_plan.scratch / "ranks"), placement=Placement(device))
        for rank, device in enumerate(devices)
    )
    environment = _environment(load_plan, "lo")  # ranks on one machine listen to no other
    return replace(
        load_plan, runtime_config=first, environment=environment, rank_group=partial(start_ranks, others, environment)
    )


def _as_launched(load_plan: LoadPlan, meeting: tuple[str, int]) -> LoadPlan:
    environment = _environment(load_plan, interface_to(meeting[0]))
    return replace(load_plan, runtime_config=_for_rank(load_plan, meeting=meeting), environment=environment)


def _leading_launched(context: LoadContext, load_plan: LoadPlan) -> LoadPlan:
    assert context.cluster is not None
    with socket.create_server((context.cluster.gather(context.task), 0)) as probe:
        meeting = probe.getsockname()
    runtime_config = cast(TorchConfig, load_plan.runtime_config)
    assert runtime_config.zero is not None
    # What every rank must agree on. The rest is each machine's own business.
    options = {name: value for name, value in context.options.items() if name in _BORROWED} | {
        "context_length": runtime_config.context_length,
        "offload": runtime_config.zero.offload,
        "dtype": next(name for name, dtype in DTYPES.items() if dtype == runtime_config.dtype),
        "device": "cpu" if runtime_config.placement.main == "cpu" else "gpu",
    }
    order = {"model": context.entry.name, "shapes": shape_identity(context.checkpoint), "options": options}
    rank_group = context.cluster.prepare(order | {"address": meeting[0], "port": meeting[1]}, context.task)
    return replace(_as_launched(load_plan, meeting), rank_group=rank_group)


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
    (*TORCH_OPTIONS, *loader_options("gpu_memory", "cpu_memory", "ranks", "offload", "dtype")),
    plan_deepspeed,
    opening("float"),
    ("torch", "deepspeed"),
)
