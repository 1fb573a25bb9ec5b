"""Adds to a loader's plan what makes replies faster: speculation, a draft model, and room for the prefix cache."""

from collections.abc import Callable
from dataclasses import replace

from loadstone.engine.worker import Tuning
from loadstone.errors import LoadError, NotFoundError
from loadstone.models.loaders.base import Job, Loader
from loadstone.models.model import RemoteRecipe, Route
from loadstone.runtimes.placement import MemoryPlan
from loadstone.settings import OptionValue

# Takes the draft model's name, a loader's name and options.
DraftJob = Callable[[str, str, dict[str, OptionValue]], tuple[Loader, Job]]

_SHARE_FOR_PARKING = 4  # of the RAM that the plan leaves


def plan_tuned(loader: Loader, job: Job, draft_job: DraftJob) -> Route:
    speculation = job.options.get("speculation") != "off"
    if "draft_model" in job.options and not speculation:
        raise LoadError("draft_model is for speculation, which is off. Unset one of them.")
    route = _with_draft(loader, job, draft_job) if "draft_model" in job.options else loader.plan(job)
    ram = route.memory.at("cpu")
    # A cap is kept to the letter, and a model on disk has better uses for RAM.
    tight = "cpu_memory" in job.options or job.tighter or route.memory.at("disk").total
    parking = 0 if tight else min(job.settings.limits.prefix_cache_bytes, (ram.room - ram.total) // _SHARE_FOR_PARKING)
    return replace(route, tuning=replace(route.tuning, speculation=speculation, parking_bytes=max(0, parking)))


def _with_draft(loader: Loader, job: Job, draft_job: DraftJob) -> Route:
    alone, name = loader.plan(replace(job, preview=True)), str(job.options["draft_model"])
    if alone.runtime not in ("ggml", "torch"):
        raise LoadError(f"{job.entry.name} cannot check a draft on this route. Unset draft_model.")
    on_gpu = any(share.total for share in alone.memory.shares if isinstance(share.place, int))
    way = "llama.cpp" if alone.runtime == "ggml" else "fp16" if on_gpu else "fp32"
    try:
        shared = {key: value for key, value in job.options.items() if key == "threads"}
        its_loader, its_job = draft_job(name, way, {**shared, "device": job.device if on_gpu else "cpu"})
        context = min(alone.memory.context_length, its_job.entry.context_length or alone.memory.context_length)
        draft = its_loader.plan(replace(its_job, options={**its_job.options, "context_length": context}))
    except (LoadError, NotFoundError) as error:
        raise LoadError(f"{name} cannot be the draft model. {error}") from None
    assert not isinstance(draft.recipe, RemoteRecipe)
    rooms = {share.place: share.room for share in alone.memory.shares}
    taken = [share for share in draft.memory.shares if share.total and share.place in rooms]
    caps = {share.place: max(1, rooms[share.place] - share.total) for share in taken}
    in_use = job.files_in_use | {*filter(None, [getattr(draft.recipe, "path", None)])}
    route = loader.plan(replace(job, tighter={**job.tighter, **caps}, files_in_use=in_use))
    note = f"{name} drafts for it ({draft.summary})."
    memory = _together(route.memory, draft.memory)
    return replace(route, memory=memory, tuning=Tuning(draft=draft.recipe), notes=(*route.notes, note))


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
