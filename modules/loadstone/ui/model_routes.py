"""The Models tab's side of the server: the list, the selected model's pane, and what is done to a model."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel

from loadstone.errors import LoadstoneError
from loadstone.hardware import detect_gpus
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.fit import fit_of_plan
from loadstone.models.library import ModelLibrary
from loadstone.models.loaders.adapters import find_adapters
from loadstone.models.loaders.base import Loader
from loadstone.models.loaders.memory_budget import NoRoomError
from loadstone.models.loaders.registry import find_loader, why_not
from loadstone.models.usage import hardware_without, measure_usage
from loadstone.people import require_admin
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.ui.hub_routes import hub_routes
from loadstone.ui.memory_bars import planned_bars
from loadstone.ui.model_list import ModelList, Order, Row, Show
from loadstone.ui.model_options import draft_to_offer, fields_of, options_from


class _Named(BaseModel):
    name: str


class _Renaming(_Named):
    new_name: str


class _Form(_Named):
    """With no loader, it stands for what is remembered."""

    loader: str | None = None
    options: dict[str, str] = {}


async def _administrator() -> None:
    require_admin("manage the models")


def model_routes(shared: SharedState) -> APIRouter:
    router = APIRouter(prefix="/ui/models", dependencies=[Depends(_administrator)])
    listing, library = ModelList(shared), ModelLibrary(shared.models, shared.jobs)
    router.include_router(hub_routes(shared))

    @router.get("/list")
    def list_models(
        words: str = "", show: Show = "all", order: Order = "name", most: Annotated[int, Query(ge=1)] = 30
    ) -> dict[str, Any]:
        return listing.page(words, show, order, most)

    @router.post("/pane")
    def pane(form: _Form) -> dict[str, str]:
        entry = shared.catalog.get(form.name)
        return _pane(shared, Row(entry, listing.states().get(entry.name, "")), form)

    @router.post("/load")
    def load(form: _Form) -> None:
        entry = shared.catalog.get(form.name)
        if form.loader:
            loader = find_loader(form.loader, shared.models.planner.loaders)
            shared.load_in_background(entry.name, loader.name, options_from(form.options, loader, entry))
        else:
            shared.load_in_background(entry.name)

    @router.post("/unload")
    def unload(body: _Named) -> None:
        shared.selection.unload(body.name)

    @router.post("/deletion")
    def deletion(body: _Named) -> dict[str, str]:
        found = library.deletion(body.name)
        is_loaded = shared.models.find(found.entry.name) is not None
        return {"html": fragment("models.deletion", deletion=found, is_loaded=is_loaded)}

    @router.post("/delete")
    def delete(body: _Named) -> None:
        library.delete(body.name)

    @router.post("/rename")
    def rename(body: _Renaming) -> dict[str, str]:
        return {"name": library.rename(body.name, body.new_name).name}

    return router


def _pane(shared: SharedState, row: Row, form: _Form) -> dict[str, str]:
    """Its parts' HTML, by element id."""
    entry, planner = row.entry, shared.models.planner
    if entry.problem:
        head = fragment("model_pane.head", row=row, is_changed=False)
        return {"pane-head": head, "load-plan": "", "load-form": "", "plan-details": ""}
    loaders = [loader for loader in planner.loaders if not why_not(loader, entry, {})]
    unavailable = planner.unavailable()
    loader, texts = _filled(shared, entry, form, loaders)
    hardware = hardware_without(shared.models.residents, shared.catalog.roots[0])
    adapters = [*find_adapters(shared.settings.lora_dir)]
    fields = fields_of(texts, loader, entry, hardware, adapters, entries := shared.catalog.entries())
    form_html = fragment(
        "model_pane.form",
        name=entry.name,
        loaders=[(one, why_not(one, entry, unavailable)) for one in loaders],
        chosen=loader,
        fields=fields,
        draft=draft_to_offer(entry, entries, fields),
    )
    model, is_changed, details = shared.models.find(entry.name), True, ""
    try:
        options = options_from(texts, loader, entry)
        chosen = loader.name, planner.choose(entry, loader.name, options).options
        if model and not model.asleep and chosen == (model.load_plan.loader, model.load_plan.options):
            plan, notes, is_changed = model.load_plan, model.notes, False
            used = measure_usage(model, detect_gpus(), shared.models.residents)
        else:
            plan, used = shared.models.preview(entry.name, loader.name, options), None
            notes = plan.notes
        bars = planned_bars(plan.memory, hardware)
        verdict = fragment("plan.verdict", plan=plan, fit=fit_of_plan(plan), bars=bars, notes=notes, task=entry.task)
        details = fragment("plan.details", plan=plan, used=used)
    except LoadstoneError as error:
        bars = planned_bars(error.plan, hardware) if isinstance(error, NoRoomError) else []
        verdict = fragment("plan.refusal", text=error, bars=bars)
    head = fragment("model_pane.head", row=row, is_changed=is_changed)
    return {"pane-head": head, "load-plan": verdict, "load-form": form_html, "plan-details": details}


def _filled(
    shared: SharedState, entry: ModelEntry, form: _Form, loaders: list[Loader]
) -> tuple[Loader, Mapping[str, str]]:
    if form.loader:
        return find_loader(form.loader, shared.models.planner.loaders), form.options
    name, saved = shared.models.remembered.choice(entry.name)
    name = shared.settings.default_loader or name
    loader = next((loader for loader in loaders if loader.name == name), loaders[0])
    return loader, {key: str(value) for key, value in (saved | {**shared.settings.default_options}).items()}
