"""`/v1/models`, and loading and unloading."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import anyio
from fastapi import APIRouter, Request

from loadstone.api.bodies import LoadBody, UnloadBody, described, read_body
from loadstone.errors import LoadstoneError
from loadstone.hardware import detect_gpus, process_memory
from loadstone.models.catalog.entry import NEEDS_BASE, ModelEntry
from loadstone.models.loaders.memory_budget import NoRoomError
from loadstone.models.model import Model
from loadstone.models.plan import LoadPlan
from loadstone.models.usage import measure_usage
from loadstone.people import require_admin
from loadstone.runtimes.placement import MemoryPlan, Place
from loadstone.shared import SharedState

_INFO_FIELDS = ("model_name", "loader", "runtime", "context_length", "worker_pid")


def model_routes(shared: SharedState) -> APIRouter:
    router, limits, models = APIRouter(tags=["Models"]), shared.settings.limits, shared.models
    # Threads of their own, so that requests waiting for a load cannot starve the UI.
    waiting = anyio.CapacityLimiter(limits.waiting_requests)

    def listed(entries: Sequence[ModelEntry]) -> list[dict[str, Any]]:
        lengths = shared.selection.context_lengths.of(entries)
        return [_listed(entry, models.is_loaded(entry), length) for entry, length in zip(entries, lengths, strict=True)]

    @router.get("/v1/models")
    def list_models() -> dict[str, Any]:
        """Every model in the model folders, as the disk is now."""
        return {"object": "list", "data": listed(shared.catalog.scan())}

    @router.get("/v1/models/{name:path}")
    def one_model(name: str) -> dict[str, Any]:
        return listed([shared.selection.entry_of(name)])[0]

    @router.post("/v1/internal/model/load", **described(LoadBody))
    async def load(request: Request) -> dict[str, Any]:
        """It answers when the model is loaded. `args` holds `loader` and that loader's options."""
        choice = _choice(await read_body(LoadBody, request, limits))
        return await anyio.to_thread.run_sync(
            lambda: _info(shared.selection.load(*choice), models.residents), limiter=waiting
        )

    @router.post("/v1/internal/model/plan", **described(LoadBody))
    async def plan(request: Request) -> dict[str, Any]:
        """What that load would do. For administrators."""
        require_admin("plan a load")
        choice = _choice(await read_body(LoadBody, request, limits))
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

    @router.post("/v1/internal/model/unload", **described(UnloadBody))
    async def unload(request: Request, model_name: str | None = None) -> dict[str, Any]:
        """It answers when the memory is back. For administrators."""
        body = await read_body(UnloadBody, request, limits)
        work = partial(shared.selection.unload, body.model_name or model_name, everything=body.all)
        await anyio.to_thread.run_sync(work, limiter=waiting)
        return _info(None, ())

    @router.get("/v1/internal/model/info")
    async def info(model_name: str | None = None) -> dict[str, Any]:
        """How the current model, or a loaded one, is run."""
        if shared.selection.current is None:
            await anyio.to_thread.run_sync(models.wait_for_loads, limiter=waiting)
        return await anyio.to_thread.run_sync(
            lambda: _info(
                shared.selection.resident(model_name) if model_name else shared.selection.current, models.residents
            )
        )

    return router


def _choice(body: LoadBody) -> tuple[str, str | None, dict[str, Any]]:
    options = dict(body.args or {})
    if not isinstance(loader := options.pop("loader", None), str | None):
        raise LoadstoneError("`args.loader` must be a loader's name, such as auto.")
    return body.model_name, loader, options


def modified(entry: ModelEntry) -> int:
    with suppress(OSError):
        return 0 if entry.kind == "remote" else int(entry.path.stat().st_mtime)
    return 0


def capabilities(entry: ModelEntry) -> list[str]:
    """In Ollama's words."""
    if entry.task != "generate":
        return ["embedding" if entry.task == "embed" else "rerank"]
    return ["completion", "tools", *(["vision"] if entry.sees else [])]


def _listed(entry: ModelEntry, is_loaded: bool, context_length: int | None) -> dict[str, Any]:
    usable = "needs_base_model" if entry.needs_base else "ready"
    return {
        "id": entry.name,
        "object": "model",
        "created": modified(entry),
        "owned_by": "local",
        "format": entry.format,
        "architecture": entry.architecture,
        "parameters": entry.parameters,
        "precision": entry.precision,
        "size": entry.size,
        "capabilities": capabilities(entry),
        "context_length": context_length,
        "max_context_length": entry.context_length,
        "status": "incomplete" if entry.incomplete else "unusable" if entry.problem else usable,
        "problem": NEEDS_BASE if entry.needs_base else entry.problem,
        "loaded": is_loaded,
    }


def _info(model: Model | None, residents: Sequence[Model]) -> dict[str, Any]:
    if model is None:
        return dict.fromkeys(_INFO_FIELDS)
    return _route(model.load_plan) | {
        "context_length": model.runtime.context_length,
        "worker_pid": None if model.failure else model.pid,
        "device": model.runtime.device,
        "notes": list(model.notes),
        "memory": sum(map(process_memory, model.pids)),
        "plan": _plan(model.load_plan.memory, measure_usage(model, detect_gpus(), residents)),
    }


def _route(route: LoadPlan) -> dict[str, Any]:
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
