"""Adds to a loader's plan what makes replies faster: speculation, a draft model, and room for the prefix cache."""

from collections.abc import Callable
from dataclasses import replace

from loadstone.engine.worker import Tuning
from loadstone.errors import LoadError, NotFoundError
from loadstone.models.loaders.base import LoadContext, Loader
from loadstone.models.model import LoadPlan, RemoteConfig
from loadstone.runtimes.placement import MemoryPlan
from loadstone.settings import OptionValue

# Takes the draft model's name, a loader's name and options.
DraftContext = Callable[[str, str, dict[str, OptionValue]], tuple[Loader, LoadContext]]

_SHARE_FOR_SWAP = 4  # of the RAM that the plan leaves


def plan_tuned(loader: Loader, context: LoadContext, draft_context: DraftContext) -> LoadPlan:
    speculation = context.options.get("speculation") != "off"
    if "draft_model" in context.options and not speculation:
        raise LoadError("draft_model is for speculation, which is off. Unset one of them.")
    load_plan = (
        _with_draft(loader, context, draft_context) if "draft_model" in context.options else loader.plan(context)
    )
    ram = load_plan.memory.at("cpu")
    # A cap is kept to the letter, and a model on disk has better uses for RAM.
    tight = "cpu_memory" in context.options or context.tighter or load_plan.memory.at("disk").total
    swap_bytes = (
        0 if tight else min(context.settings.limits.prefix_cache_bytes, (ram.room - ram.total) // _SHARE_FOR_SWAP)
    )
    return replace(load_plan, tuning=Tuning(speculation, max(0, swap_bytes)))


def _with_draft(loader: Loader, context: LoadContext, draft_context: DraftContext) -> LoadPlan:
    alone, name = loader.plan(replace(context, preview=True)), str(context.options["draft_model"])
    if alone.runtime not in ("ggml", "torch"):
        raise LoadError(f"{context.entry.name} cannot check a draft on this route. Unset draft_model.")
    on_gpu = any(share.total for share in alone.memory.shares if isinstance(share.place, int))
    weight_format = "llama.cpp" if alone.runtime == "ggml" else "fp16" if on_gpu else "fp32"
    try:
        shared = {key: value for key, value in context.options.items() if key == "threads"}
        its_loader, its_context = draft_context(
            name, weight_format, {**shared, "device": context.device if on_gpu else "cpu"}
        )
        length = min(alone.memory.context_length, its_context.entry.context_length or alone.memory.context_length)
        draft = its_loader.plan(replace(its_context, options={**its_context.options, "context_length": length}))
    except (LoadError, NotFoundError) as error:
        raise LoadError(f"{name} cannot be the draft model. {error}") from None
    assert not isinstance(draft.runtime_config, RemoteConfig)
    rooms = {share.place: share.room for share in alone.memory.shares}
    taken = [share for share in draft.memory.shares if share.total and share.place in rooms]
    caps = {share.place: max(1, rooms[share.place] - share.total) for share in taken}
    in_use = context.files_in_use | {*filter(None, [getattr(draft.runtime_config, "path", None)])}
    load_plan = loader.plan(replace(context, tighter={**context.tighter, **caps}, files_in_use=in_use))
    note = f"{name} drafts for it ({draft.summary})."
    memory = _together(load_plan.memory, draft.memory)
    return replace(load_plan, memory=memory, draft=draft.runtime_config, notes=(*load_plan.notes, note))


def _together(main: MemoryPlan, draft: MemoryPlan) -> MemoryPlan:
    shares = [
        replace(
            share, room=share.room + more.total, weights=share.weights + more.weights, cache=share.cache + more.cache,
            working=share.working + more.working,
        )
        for share in main.shares
        for more in [draft.at(share.place)]
    ]  # fmt: skip
    return replace(main, shares=tuple(shares))
