"""Plans a load on a machine that is only described."""

from dataclasses import replace

from loadstone.tasks import Task
from loadstone.training.embeddings import table_source


def table_of(shared, name):
    return table_source(shared.models.context_beside(name, {}, Task("Planning")))


def plan(shared, name, loader="auto", *, options=None, entry=None, **described):
    planner, found = shared.models.planner, shared.catalog.get(name)
    chosen, options, _ = planner.choose(found, loader, options or {})
    job = planner.context(found, chosen, options, (), Task("Planning"))
    return chosen.plan(replace(job, entry=replace(job.entry, **entry or {}), **described))
