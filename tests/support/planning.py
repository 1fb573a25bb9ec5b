"""Plans a load on a machine that is only described."""

from dataclasses import replace

from loadstone.models.loaders.tuning import plan_tuned
from loadstone.settings import Limits, Settings
from loadstone.shared import SharedState
from loadstone.tasks import Task
from loadstone.training.embeddings import table_source
from loadstone.units import GIB


def table_of(shared, name):
    return table_source(shared.models.context_beside(name, {}, Task("Planning")))


def plan(shared, name, loader="auto", *, options=None, entry=None, **described):
    planner, found = shared.models.planner, shared.catalog.get(name)
    chosen, options, _ = planner.choose(found, loader, options or {})
    job = planner.context(found, chosen, options, (), Task("Planning"))
    return chosen.plan(replace(job, entry=replace(job.entry, **entry or {}), **described))


def described_state(home):
    (home / "models").mkdir()
    folders = (home / name for name in ("softprompts", "extensions", "data", "loras"))
    return SharedState(Settings((home / "models",), *folders, Limits(repack_cache_bytes=500 * GIB)))


def plan_on(shared, hardware, name, loader="llama.cpp", **options):
    planner, found = shared.models.planner, shared.catalog.get(name)
    chosen, options, _ = planner.choose(found, loader, options)
    job = replace(planner.context(found, chosen, options, (), None), hardware=hardware)
    described = {"ggml_reaches_gpu": bool(hardware.gpus)}
    return plan_tuned(chosen, replace(job, draft=job.draft and replace(job.draft, **described), **described))


def prepare(shared, name, loader="auto", *, options=None, **described):
    """The plan for a load, with its files converted."""
    planner, entry = shared.models.planner, shared.catalog.get(name)
    chosen, options, _ = planner.choose(entry, loader, options or {})
    return planner.prepare(replace(planner.context(entry, chosen, options, (), Task("Preparing")), **described))
