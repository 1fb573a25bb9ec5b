"""Errors, in the shape of the protocol that the route belongs to."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from loadstone.errors import LoadstoneError

_ANTHROPIC_TYPES = {
    401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large",
    429: "rate_limit_error",
}  # fmt: skip


def openai_error(error: LoadstoneError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": _message(error), "type": kind, "param": None, "code": error.code}}


def anthropic_error(error: LoadstoneError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": _message(error)}}


def ollama_error(error: LoadstoneError) -> dict[str, Any]:
    return {"error": _message(error)}


def error_response(error: LoadstoneError, path: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    shape = (
        anthropic_error
        if path.startswith("/v1/messages")
        else ollama_error
        if path.startswith("/api/")
        else openai_error
    )
    return JSONResponse(shape(error), error.status, headers)


def _message(error: LoadstoneError) -> str:
    return str(error).encode(errors="replace").decode()  # a file's name may not be valid text
