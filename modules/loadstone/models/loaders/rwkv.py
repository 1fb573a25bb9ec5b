"""The `rwkv` loader, for raw checkpoints."""

import re
from dataclasses import replace

from loadstone.errors import LoadError
from loadstone.formats.rwkv_header import rwkv_version
from loadstone.formats.tensors import TYPE_BYTES
from loadstone.models.loaders.base import LoadContext, Loader, opening
from loadstone.models.loaders.memory_budget import torch_budget_of
from loadstone.models.loaders.options import loader_options
from loadstone.models.loaders.weight_formats import DTYPES, float_weights
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.context import DEFAULT_CONTEXT_CAP
from loadstone.models.memory.footprint import TORCH_PROGRAM, torch_footprint
from loadstone.models.memory.ledger import Ledger
from loadstone.models.plan import LoadPlan
from loadstone.runtimes.configs import RwkvConfig
from loadstone.runtimes.placement import MemoryPlan, Place

_PLAIN = r"(cuda(:\d+)?|cpu|mps) (fp16|fp32|bf16)"
_PART = rf"{_PLAIN}(i8)?( \*\d+\+?)?"
_PARTS = r"(cuda|cpu|mps):?(\d*) (fp16|fp32|bf16)(i8)?(?: \*(\d+)(\+)?)?"


def plan_rwkv(context: LoadContext) -> LoadPlan:
    context.require("torch", "rwkv")
    version, notes = rwkv_version(context.checkpoint.tensors), list[str]()
    strategy = " ".join(str(context.options.get("rwkv_strategy", "")).lower().replace("->", " -> ").split())
    budget, _ = torch_budget_of(replace(context, options={}), TORCH_PROGRAM, use_gpus=True)
    strategy = strategy or _default_strategy(context, budget, notes)
    if not re.fullmatch(_PLAIN if version == 7 else rf"{_PART}( -> {_PART})*", strategy):
        examples = "'cpu fp32' or 'cuda fp16'" + ("" if version == 7 else " or 'cuda fp16i8 *10 -> cpu fp32'")
        raise LoadError(f"RWKV {version} cannot take the rwkv_strategy '{strategy}'. Write it like {examples}.")
    places = dict.fromkeys("CPU" if place == "cpu" else "GPU" for place in re.findall("cpu|cuda|mps", strategy))
    if context.device != "auto" and (context.device == "gpu") != ("GPU" in places):
        raise LoadError(
            f"The strategy is '{strategy}', but the device must be the {context.device.upper()}. Change either."
        )
    length = int(context.options.get("context_length", DEFAULT_CONTEXT_CAP))  # its state does not grow
    runtime_config = RwkvConfig(
        context.entry.files[0], version, strategy, context.tokenizer, length, context.threads, " and ".join(places)
    )
    environment = {
        "RWKV_V7_ON": str(int(version == 7)),
        "RWKV_CUDA_ON": str(int(context.settings.rwkv_cuda_kernel and "cuda" in strategy)),
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # the package calls torch.load itself
    }
    plan = _memory(context, budget, strategy, length)
    return replace(
        context.make_plan("rwkv", f"RWKV {version}, {strategy}", runtime_config, notes, plan), environment=environment
    )


def _default_strategy(context: LoadContext, budget: Budget, notes: list[str]) -> str:
    def fits(strategy: str) -> bool:
        return not _memory(context, budget, strategy, DEFAULT_CONTEXT_CAP).overdrawn

    if budget.gpus and context.device != "cpu":
        on_gpu = "mps fp16" if budget.unified else f"cuda:{budget.main} fp16" if budget.main else "cuda fp16"
        if fits(on_gpu):
            return on_gpu
        name = budget.names[budget.main]
        notes.append(f"It runs on the CPU, because it does not fit the {name}. rwkv_strategy can split it.")
    return "cpu fp32" if fits("cpu fp32") else "cpu bf16"


def _memory(context: LoadContext, budget: Budget, strategy: str, length: int) -> MemoryPlan:
    """The package counts the head as a layer. Parts with no count of their own share the layers that are left."""
    ledger, weights = Ledger(budget, length), float_weights(context.checkpoint, "float16")
    sizes, parts = [*weights.blocks, weights.outer - weights.table], re.findall(_PARTS, strategy)
    spare = max(0, len(sizes) - sum(int(count or 0) for *_, count, _ in parts))
    uncounted, layer = sum(not count for *_, count, _ in parts), 0
    for at, (device, index, dtype, eight_bit, count, streams) in enumerate(parts):
        place: Place = int(index or 0) if device != "cpu" and int(index or 0) in budget.rooms else "cpu"
        width = TYPE_BYTES[DTYPES[dtype]]
        ledger.add(place, working=torch_footprint(context.entry, weights, width).working(128, False))
        if at == 0:
            ledger.add("cpu", weights.table * width // 2, holds="embeddings")
        own = int(count) if count else spare // uncounted
        end = len(sizes) if at == len(parts) - 1 or streams else min(len(sizes), layer + own)
        for number in range(layer, end):
            home = "cpu" if streams and number >= layer + own else place
            ledger.add(
                home, sizes[number] * (1 if eight_bit else width) // 2, holds=number if sizes[number + 1 :] else "head"
            )
        layer = end
    # It reads the whole file before it converts or moves anything.
    ledger.make_room_to_load(max(weights.table, context.entry.size - ledger.plan().at("cpu").weights))
    return ledger.plan()


RWKV = Loader(
    "rwkv",
    "RWKV's own .pth files, of versions 4 to 7.",
    loader_options("context_length", "threads", "device", "tokenizer", "chat_template", "rwkv_strategy"),
    plan_rwkv,
    opening("rwkv"),
    ("torch", "rwkv"),
)
