"""Ollama's routes that describe models."""

import hashlib
import json
import time
from typing import Annotated

import anyio
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, model_validator

from loadstone.api.bodies import described, read_body
from loadstone.api.models import capabilities, modified
from loadstone.api.ollama.wire import stamp
from loadstone.api.wire import Json
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.model import Model
from loadstone.shared import SharedState
from loadstone.units import format_count

_VERSION = "0.24.0"  # of Ollama. Clients look at it before they use tools, thinking or `/v1/responses`
_FOR_EVER = 100 * 365 * 24 * 3600  # seconds. Ollama too says that by a date far off


class OllamaModelBody(BaseModel):
    model: Annotated[str, Field(min_length=1)]

    @model_validator(mode="before")
    @classmethod
    def _by_either_name(cls, fields: Json) -> Json:
        """The `ollama` command sends the older `name`, beside an empty `model`."""
        return fields if fields.get("model") or not fields.get("name") else fields | {"model": fields["name"]}


def listing_routes(shared: SharedState) -> APIRouter:
    router, models = APIRouter(), shared.models

    @router.get("/tags")
    def tags() -> Json:
        """The models that can be loaded, and their aliases that are no patterns."""
        usable = {entry.name: entry for entry in shared.catalog.scan() if not entry.problem}
        aliases = (one for one in shared.preferences.aliases if not one.is_pattern and one.pattern not in usable)
        usable |= {one.pattern: usable[one.target] for one in aliases if one.target and one.target in usable}
        return {"models": [_listed(entry) | {"name": name, "model": name} for name, entry in usable.items()]}

    @router.get("/ps")
    def running() -> Json:
        """The models that are loaded."""
        found = [(shared.catalog.find(model.name), model) for model in models.residents]
        loaded = [(entry, model) for entry, model in found if entry and models.is_loaded(entry)]
        return {"models": [_listed(entry) | _in_memory(model, models.expires_in(model)) for entry, model in loaded]}

    @router.post("/show", **described(OllamaModelBody))
    async def show(http: Request) -> Json:
        """One model's details. It is not loaded for this."""
        body = await read_body(OllamaModelBody, http, shared.settings.limits)
        entry = await anyio.to_thread.run_sync(shared.selection.entry_of, body.model)
        (length,) = await anyio.to_thread.run_sync(shared.selection.context_lengths.of, [entry])
        parameters = [*entry.sampling_defaults.items(), *([("num_ctx", length)] if length else [])]
        lines = [f"{name} {value}" for name, value in parameters]
        lines += (f"stop {json.dumps(text, ensure_ascii=False)}" for text in entry.modelfile.stop)
        listed, family = _listed(entry), entry.architecture or "unknown"
        facts = {"general.architecture": family, "general.parameter_count": entry.parameters}
        facts |= {f"{family}.context_length": length, f"{family}.block_count": entry.layers}
        facts |= {f"{family}.embedding_length": entry.shape.hidden_size}
        return {
            "modified_at": listed["modified_at"], "details": listed["details"], "template": "", "modelfile": "",
            "system": entry.modelfile.system, "parameters": "\n".join(lines), "model_info": facts,
            "capabilities": capabilities(entry),
        }  # fmt: skip

    @router.get("/version")
    def version() -> dict[str, str]:
        """The version of Ollama whose API this follows."""
        return {"version": _VERSION}

    return router


def _listed(entry: ModelEntry) -> Json:
    family, changed = entry.architecture or "", modified(entry)
    details = {"format": entry.format, "family": family, "families": [family], "parent_model": ""}
    details |= {"parameter_size": format_count(entry.parameters or 0), "quantization_level": entry.precision or ""}
    digest = hashlib.sha256(ascii((entry.name, entry.size, changed)).encode()).hexdigest()
    names = {"name": entry.name, "model": entry.name}
    return {**names, "modified_at": stamp(changed), "size": entry.size, "digest": digest, "details": details}


def _in_memory(model: Model, seconds_left: float | None) -> Json:
    """As it was planned. From the two sizes, `ollama ps` works out how much of it is on GPUs."""
    shares = model.load_plan.memory.shares
    return {
        "context_length": model.runtime.context_length,
        "expires_at": stamp(time.time() + min(_FOR_EVER, _FOR_EVER if seconds_left is None else seconds_left)),
        "size": sum(share.total for share in shares if share.place != "disk"),
        "size_vram": sum(share.total for share in shares if isinstance(share.place, int)),
    }
