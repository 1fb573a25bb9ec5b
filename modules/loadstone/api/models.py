"""`/v1/models`, and loading and unloading."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import anyio
from fastapi import APIRouter, Request

from loadstone.api.bodies import LoadBody, UnloadBody, parse_body
from loadstone.catalog.entry import NEEDS_BASE, ModelEntry
from loadstone.catalog.hardware import detect_gpus, process_memory
from loadstone.engine.model import Model, Route
from loadstone.engine.placement import MemoryPlan, Place
from loadstone.errors import LoadstoneError
from loadstone.loaders.room import NoRoomError
from loadstone.loaders.usage import measure_usage
from loadstone.shared import SharedState

_INFO_FIELDS = ("model_name", "loader", "runtime", "context_length", "worker_pid")


def model_routes(shared: SharedState) -> APIRouter:
    router, limits, models = APIRouter(), shared.settings.limits, shared.models
    # Threads of their own, so that requests waiting for a load cannot starve the UI.
    waiting = anyio.CapacityLimiter(limits.waiting_requests)

    @router.get("/v1/models")
    def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [_listed(entry, models.residents) for entry in shared.catalog.scan()]}

    @router.get("/v1/models/{name:path}")
    def one_model(name: str) -> dict[str, Any]:
        return _listed(shared.catalog.get(name), models.residents)

    @router.post("/v1/internal/model/load")
    async def load(request: Request) -> dict[str, Any]:
        choice = _choice(parse_body(LoadBody, await request.body(), limits))
        return await anyio.to_thread.run_sync(lambda: _info(models.load(*choice), models.residents), limiter=waiting)

    @router.post("/v1/internal/model/plan")
    async def plan(request: Request) -> dict[str, Any]:
        choice = _choice(parse_body(LoadBody, await request.body(), limits))
        try:
            route = await anyio.to_thread.run_sync(models.preview, *choice, limiter=waiting)
        except NoRoomError as error:
            return {"fits": False, "problem": str(error), "plan": _plan(error.plan, {})}
        return {
            "fits": True,
            **_route(route),
            "context_length": route.memory.context_length,
            "plan": _plan(route.memory, {}),
        }

    @router.post("/v1/internal/model/unload")
    async def unload(request: Request, model_name: str | None = None) -> dict[str, Any]:
        body = parse_body(UnloadBody, await request.body(), limits)
        work = partial(models.unload, body.model_name or model_name, everything=body.all)
        await anyio.to_thread.run_sync(work, limiter=waiting)
        return _info(None, ())

    @router.get("/v1/internal/model/info")
    async def info(model_name: str | None = None) -> dict[str, Any]:
        if models.current is None:
            await anyio.to_thread.run_sync(models.wait_for_loads, limiter=waiting)
        return await anyio.to_thread.run_sync(
            lambda: _info(models.resident(model_name) if model_name else models.current, models.residents)
        )

    return router


def _choice(body: LoadBody) -> tuple[str, str | None, dict[str, Any]]:
    options = dict(body.args or {})
    if not isinstance(loader := options.pop("loader", None), str | None):
        raise LoadstoneError("`args.loader` must be a loader's name, such as auto.")
    return body.model_name, loader, options


def _listed(entry: ModelEntry, residents: Sequence[Model]) -> dict[str, Any]:
    created, usable = 0, "needs_base_model" if entry.needs_base else "ready"
    with suppress(OSError):
        created = 0 if entry.kind == "remote" else int(entry.path.stat().st_mtime)
    return {
        "id": entry.name,
        "object": "model",
        "created": created,
        "owned_by": "local",
        "format": entry.format,
        "architecture": entry.architecture,
        "parameters": entry.parameters,
        "precision": entry.precision,
        "size": entry.size,
        "context_length": entry.context_length,
        "status": "incomplete" if entry.incomplete else "unusable" if entry.problem else usable,
        "problem": NEEDS_BASE if entry.needs_base else entry.problem,
        "loaded": any(model.name == entry.name and not model.asleep for model in residents),
    }


def _info(model: Model | None, residents: Sequence[Model]) -> dict[str, Any]:
    if model is None:
        return dict.fromkeys(_INFO_FIELDS)
    return _route(model.route) | {
        "context_length": model.runtime.context_length,
        "worker_pid": None if model.failure else model.pid,
        "device": model.runtime.device,
        "notes": list(model.notes),
        "memory": sum(map(process_memory, model.pids)),
        "plan": _plan(model.route.memory, measure_usage(model, detect_gpus(), residents)),
    }


def _route(route: Route) -> dict[str, Any]:
    return {
        "model_name": route.model_name,
        "loader": route.loader,
        "runtime": route.runtime,
        "options": dict(route.options),
        "route": route.summary,
        "reason": route.reason,
        "notes": list(route.notes),
    }


def _plan(plan: MemoryPlan, used: dict[Place, int]) -> list[dict[str, Any]]:
    return [
        asdict(share)
        | {
            "place": f"gpu{share.place}" if isinstance(share.place, int) else share.place,
            "total": share.total,
            "program": plan.program if share.place == "cpu" else 0,
            "used": used.get(share.place),
        }
        for share in plan.shares
    ]
