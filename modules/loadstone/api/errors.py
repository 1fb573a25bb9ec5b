"""Errors in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from loadstone.errors import LoadstoneError


def error_body(error: LoadstoneError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    message = str(error).encode(errors="replace").decode()  # a file's name may not be valid text
    return {"error": {"message": message, "type": kind, "param": None, "code": error.code}}


def error_response(error: LoadstoneError, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse(error_body(error), error.status, headers)
