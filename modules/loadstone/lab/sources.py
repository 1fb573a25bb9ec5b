"""The model that a job starts from: as it is stored, whatever LoRA or placement it was last loaded with."""

from collections.abc import Mapping
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.models.loaders.auto import AUTO
from loadstone.models.loaders.base import LoadContext, Loader
from loadstone.models.loaders.memory_budget import torch_budget_of
from loadstone.models.loaders.pytorch import torch_plan
from loadstone.models.loaders.weight_formats import WeightFormat
from loadstone.models.manager import ModelManager
from loadstone.models.memory.footprint import TORCH_PROGRAM
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.placement import MemoryPlan, Placement
from loadstone.tasks import Task

_LENT = ("base_model", "tokenizer", "chat_template", "groupsize")


def context_for(
    models: ModelManager, name: str, options: Mapping[str, Any], task: Task, loader: Loader = AUTO
) -> LoadContext:
    entry = models.catalog.get(name)
    if entry.kind == "remote":
        raise LoadstoneError(f"{entry.name} is on another server, and the lab needs its weights. Choose a local model.")
    _, remembered, _ = models.planner.choose(entry, AUTO.name, {})
    chosen = {key: remembered[key] for key in _LENT if key in remembered}
    chosen |= {option.name: options[option.name] for option in loader.options if option.name in options}
    return models.planner.context(entry, loader, chosen, models.residents, task, replacing=False)


def lent_options(context: LoadContext) -> dict[str, Any]:
    """The load options that decide which model this is, such as the base model of bare weights."""
    return {name: context.options[name] for name in _LENT if name in context.options}


def layerwise_config(context: LoadContext) -> TorchConfig:
    """A config for work that holds one layer in memory at a time. A CPU is fastest in float32."""
    context.require("torch")
    stored = context.entry.precision if context.entry.kind == "float" else None
    place = torch_budget_of(context, TORCH_PROGRAM, use_gpus=context.device != "cpu")[0].main
    load_plan = torch_plan(
        context, WeightFormat(stored or "float16", "float32"), "", MemoryPlan(), Placement(place), [], scratch=False
    )
    assert isinstance(load_plan.runtime_config, TorchConfig)
    return load_plan.runtime_config


def already_quantized(context: LoadContext, other_cure: str = "") -> LoadstoneError:
    return LoadstoneError(
        f"{context.entry.name} is quantized already ({context.entry.precision}), and rounding it again would add to "
        f"its errors. Quantize the float model that it was made from{other_cure}."
    )
