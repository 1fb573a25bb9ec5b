"""A load's memory budget, and what to say when a plan does not fit in it."""

from dataclasses import replace

from loadstone.errors import LoadError
from loadstone.models.loaders.base import LoadContext, UnsuitableError
from loadstone.models.memory.budget import Budget, make_budget, parse_sizes
from loadstone.runtimes.placement import MemoryPlan, Place, Share
from loadstone.units import format_bytes, format_number


class NoRoomError(UnsuitableError):
    def __init__(self, shortage: str, cure: str, plan: MemoryPlan) -> None:
        super().__init__(f"{shortage} {cure}")
        self.shortage, self.plan = shortage, plan


def budget_of(context: LoadContext, program: int, *, use_gpus: bool) -> tuple[Budget, list[str]]:
    caps: dict[Place, int] = {}
    notes, gpus = [], context.hardware.gpus
    if "cpu_memory" in context.options:
        caps["cpu"] = parse_sizes("cpu_memory", str(context.options["cpu_memory"]))[0]
    if "gpu_memory" in context.options and not (use_gpus and gpus):
        notes.append("gpu_memory has no effect, as no GPU is used.")
    elif "gpu_memory" in context.options:
        sizes = parse_sizes("gpu_memory", str(context.options["gpu_memory"]))
        if len(sizes) > len(gpus):
            raise LoadError(
                f"gpu_memory has {len(sizes)} sizes, and this machine has {format_number(len(gpus), 'GPU')}. "
                "Give one for each."
            )
        caps |= dict(enumerate(sizes + [0] * (len(gpus) - len(sizes))))
        notes += [f"The {gpu.name} is not used: gpu_memory has no size for it." for gpu in gpus[len(sizes) :]]
    caps |= {place: min(cap, caps.get(place, cap)) for place, cap in context.tighter.items()}
    return make_budget(context.hardware, caps, program, use_gpus=use_gpus), notes


def torch_budget_of(context: LoadContext, program: int, *, use_gpus: bool) -> tuple[Budget, list[str]]:
    """Without the GPUs that the installed PyTorch cannot use."""
    gpus = context.hardware.gpus if use_gpus else ()
    problems = {index: gpu.torch_problem for index, gpu in enumerate(gpus) if gpu.torch_problem}
    if problems and not context.hardware.torch_gpus and context.device == "gpu":
        raise UnsuitableError(f"{problems[0]} Use llama.cpp, or unset device. `loadstone doctor` says more.")
    without = replace(context, tighter={**context.tighter, **dict.fromkeys(problems, 0)})
    budget, notes = budget_of(without, program, use_gpus=use_gpus)
    return budget, [*dict.fromkeys(problems.values()), *notes]


def check_room(context: LoadContext, plan: MemoryPlan, budget: Budget, cure: str) -> list[str]:
    """Refuses a plan that cannot work. One that the user chose, and that may work with a short chat, gets a note."""
    notes = []
    if encoder := sum(part.weights + part.working for part in budget.reserved):
        cure += f" Setting vision to off saves {format_bytes(encoder)}."
    for share in plan.shares:
        if (needed := plan.needs(share)) <= share.room:
            continue
        if share.place == "disk":
            raise NoRoomError(
                f"Its offload files need {format_bytes(needed)}, and {context.offload_home} has "
                f"{format_bytes(share.room)} to spare.",
                "Free some space, or choose another folder with --disk-cache-dir or --nvme-offload-dir.",
                plan,
            )
        limit = context.hardware.total_memory if share.place == "cpu" else share.room
        if context.strict or share.place in budget.capped or share.weights > limit:
            raise NoRoomError(_shortage(context, share), cure, plan)
        notes.append(f"{_shortage(context, share)} A long chat may be slow, or fail.")
    return notes


def _shortage(context: LoadContext, share: Share) -> str:
    where, option = ("of RAM", "cpu_memory") if share.place == "cpu" else (f"on the {share.name}", "gpu_memory")
    room = format_bytes(share.room)
    caps = parse_sizes(option, str(context.options[option])) if option in context.options else []
    has = f"{option} allows {room}" if share.room in caps else f"there is {room} to spare"
    parts = f"{format_bytes(share.weights)} of weights, {format_bytes(share.cache)} of cache"
    return f"{context.entry.name} needs {format_bytes(share.total)} {where} ({parts}, and room to work), and {has}."
