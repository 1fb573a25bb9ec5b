"""The library of soft prompts."""

from typing import Any

import anyio
from fastapi import APIRouter, Request
from starlette.responses import Response

from loadstone.people import require_admin
from loadstone.shared import SharedState
from loadstone.softprompts.library import Entry, file_of

_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def soft_prompt_routes(shared: SharedState) -> APIRouter:
    router, library = APIRouter(prefix="/v1/internal/soft-prompts", tags=["Soft prompts"]), shared.soft_prompts

    @router.get("")
    def list_soft_prompts() -> dict[str, Any]:
        """Any of these can be given to a reply as `soft_prompt`."""
        return {"object": "list", "data": [*map(_listed, library.entries())]}

    @router.post("", openapi_extra={"requestBody": {"required": True, "content": _FILE}})
    async def add_soft_prompt(request: Request, file_name: str) -> dict[str, Any]:
        """The body is the file. Its name gets a number if it is taken. For administrators."""
        require_admin("add a soft prompt")
        (added,) = await anyio.to_thread.run_sync(library.add_files, {file_name: await request.body()})
        if not isinstance(added, str):
            raise added
        return next(_listed(entry) for entry in await anyio.to_thread.run_sync(library.entries) if entry.name == added)

    @router.get("/{name:path}", response_class=Response, responses={200: {"content": _FILE}})
    def fetch_soft_prompt(name: str) -> Response:
        """As a KoboldAI zip; a deep prefix as a zip of a PEFT adapter; a control vector as GGUF."""
        headers = {"Content-Disposition": "attachment"}
        return Response(file_of(library.get(name))[1], headers=headers, media_type="application/octet-stream")

    @router.delete("/{name:path}")
    def delete_soft_prompt(name: str) -> dict[str, Any]:
        """It is moved to `.deleted` in the soft prompts' folder. For administrators."""
        require_admin("delete a soft prompt")
        library.remove(name)
        return {"id": name, "deleted": True}

    return router


def _listed(entry: Entry) -> dict[str, Any]:
    if (prompt := entry.prompt) is None:
        return {"id": entry.name, "problem": str(entry.problem)}
    about = {"base_models": prompt.base_models, "author": prompt.author, "description": prompt.description}
    return {
        "id": entry.name,
        "problem": None,
        "vectors": len(prompt.prompt_embeds),
        "width": prompt.prompt_embeds.shape[1],
        "kind": prompt.kind.replace(" ", "_"),
        **about,
    }
