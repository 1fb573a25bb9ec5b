"""Adds to a loader's plan what makes replies faster: speculation, a draft model, and room for the prefix cache."""

import hashlib
from dataclasses import replace
from pathlib import Path

import loadstone
from loadstone.engine.disk.folders import PrefixFolders
from loadstone.engine.disk.store import DiskCache
from loadstone.errors import LoadError
from loadstone.models.loaders.base import LoadContext, Loader
from loadstone.models.loaders.registry import find_loader, why_not
from loadstone.models.loaders.repack_cache import source_identity
from loadstone.models.plan import LoadPlan, RemoteConfig
from loadstone.runtimes.placement import MemoryPlan

_SHARE_FOR_SWAP, _SHARE_FOR_A_FILE = 4, 3  # of the RAM that the plan leaves. Reading a file may take twice its size
# The parts of a runtime's config that leave its keys and values as they are. They differ from one load to the next.
_NO_BEARING = {
    "threads", "copy_weights", "from_disk", "long_steps", "sequences", "gpu_layers", "gpu_split", "n_cpu_moe", "device",
    "expected_gpu", "placement", "beside", "scratch", "measurements", "tokenizer", "checkpoint", "context_length",
}  # fmt: skip


def plan_tuned(loader: Loader, context: LoadContext, fingerprint: str = "") -> LoadPlan:
    """`fingerprint` is that of the model's files."""
    speculation = context.options.get("speculation") != "off"
    if context.draft and not speculation:
        raise LoadError("draft_model is for speculation, which is off. Unset one of them.")
    load_plan = _with_draft(loader, context, context.draft) if context.draft else loader.plan(context)
    ram = load_plan.memory.at("cpu")
    # A cap is kept to the letter, and a model on disk has better uses for RAM.
    tight = "cpu_memory" in context.options or context.tighter or load_plan.memory.at("disk").total
    spare, settings = 0 if tight else max(0, ram.room - ram.total), context.settings
    config = vars(load_plan.runtime_config)
    identity = _identity(context, config, fingerprint)
    folders = PrefixFolders(settings.prefix_dir, settings.limits.prefix_disk_bytes)
    # Code that is not ours may compute something else tomorrow.
    is_known = fingerprint and not config.get("custom")
    tuning = replace(
        load_plan.tuning,
        speculation=speculation,
        swap_bytes=min(settings.limits.prefix_cache_bytes, spare // _SHARE_FOR_SWAP),
        disk_cache=DiskCache(folders, identity, spare // _SHARE_FOR_A_FILE) if is_known and spare else None,
        may_use_fewer_threads="threads" not in context.options,
        measurements=settings.measurement_dir,
        subject=f"{identity} {context.threads} {config.get('device')}",
    )
    return replace(load_plan, tuning=tuning)


def _identity(context: LoadContext, config: dict[str, object], fingerprint: str) -> str:
    """Changes with anything that changes the keys and values that a text gives."""
    entry, facts = context.entry, {name: value for name, value in config.items() if name not in _NO_BEARING}
    if entry.rope not in (None, "plain"):  # LongRoPE turns by other angles in a longer context
        facts["context_length"] = config.get("context_length")
    beside = [entry.projector, config.get("cache_ranges")]
    files = source_identity([path for path in beside if isinstance(path, Path) and path.exists()])
    whole = loadstone.__version__, fingerprint, files, entry.checkpoint and entry.checkpoint.config, facts
    return hashlib.sha256(repr(whole).encode()).hexdigest()[:32]


def _with_draft(loader: Loader, context: LoadContext, its_context: LoadContext) -> LoadPlan:
    alone = loader.plan(context)
    if alone.runtime not in ("ggml", "torch"):
        raise LoadError(f"{context.entry.name} cannot check a draft on this route. Unset draft_model.")
    length = alone.memory.context_length
    # The draft's cache comes out of the main model's room, and is of no use past that model's context.
    while (together := _beside(loader, context, its_context, alone, length)).memory.context_length < length:
        length = max(together.memory.context_length, length * 3 // 4)
    return together


def _beside(loader: Loader, context: LoadContext, its_context: LoadContext, alone: LoadPlan, length: int) -> LoadPlan:
    name = str(context.options["draft_model"])
    on_gpu = any(share.total for share in alone.memory.shares if isinstance(share.place, int))
    its_loader = find_loader("llama.cpp" if alone.runtime == "ggml" else "fp16" if on_gpu else "fp32")
    length = min(length, its_context.entry.context_length or length)
    options = {key: value for key, value in context.options.items() if key == "threads"}
    options |= {"speculation": "off", "device": context.device if on_gpu else "cpu", "context_length": length}
    try:
        if why := why_not(its_loader, its_context.entry, context.unavailable):
            raise LoadError(why)
        draft = its_loader.plan(
            replace(its_context.for_text(), loader=its_loader.name, options=options, hardware=context.hardware)
        )
    except LoadError as error:
        raise LoadError(f"{name} cannot be the draft model. {error}") from None
    assert not isinstance(draft.runtime_config, RemoteConfig)
    rooms = {share.place: share.room for share in alone.memory.shares}
    taken = [share for share in draft.memory.shares if share.total and share.place in rooms]
    caps = {share.place: max(1, rooms[share.place] - share.total) for share in taken}
    main = loader.plan(replace(context, tighter={**context.tighter, **caps}))
    return replace(
        main,
        memory=_together(main.memory, draft.memory),
        draft=draft.runtime_config,
        notes=(*main.notes, f"{name} drafts for it ({draft.summary})."),
        conversions=main.conversions + draft.conversions,
    )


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
