"""The model that a job starts from: as it is stored, whatever LoRA or placement it was last loaded with."""

from collections.abc import Mapping
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.models.loaders.auto import AUTO
from loadstone.models.loaders.base import Job, Loader
from loadstone.models.loaders.memory_budget import budget_of
from loadstone.models.loaders.pytorch import torch_route
from loadstone.models.loaders.weight_formats import TorchWay
from loadstone.models.manager import ModelManager
from loadstone.models.memory.footprint import TORCH_PROGRAM
from loadstone.runtimes.configs import TorchRecipe
from loadstone.runtimes.placement import MemoryPlan, Placement
from loadstone.tasks import Task

_LENT = ("base_model", "tokenizer", "groupsize")


def job_for(models: ModelManager, name: str, options: Mapping[str, Any], task: Task, loader: Loader = AUTO) -> Job:
    entry = models.catalog.get(name)
    if entry.kind == "remote":
        raise LoadstoneError(f"{entry.name} is on another server, and the lab needs its weights. Choose a local model.")
    _, remembered, _ = models.planner.choose(entry, AUTO.name, {})
    chosen = {key: remembered[key] for key in _LENT if key in remembered}
    chosen |= {option.name: options[option.name] for option in loader.options if option.name in options}
    return models.planner.job(entry, loader, chosen, models.residents, task, replacing=False)


def lent_options(job: Job) -> dict[str, Any]:
    """Those without which it would be another model."""
    return {name: job.options[name] for name in _LENT if name in job.options}


def layerwise_recipe(job: Job) -> TorchRecipe:
    """For work that needs room for one layer at a time. A CPU is fastest in float32."""
    job.require("torch")
    stored = job.entry.precision if job.entry.kind == "float" else None
    place = budget_of(job, TORCH_PROGRAM, use_gpus=job.device != "cpu")[0].main
    route = torch_route(
        job, TorchWay(stored or "float16", "float32"), "", MemoryPlan(), Placement(place), [], scratch=False
    )
    assert isinstance(route.recipe, TorchRecipe)
    return route.recipe


def already_quantized(job: Job, other_cure: str = "") -> LoadstoneError:
    return LoadstoneError(
        f"{job.entry.name} is quantized already ({job.entry.precision}), and rounding it again would add to its "
        f"errors. Quantize the float model that it was made from{other_cure}."
    )
