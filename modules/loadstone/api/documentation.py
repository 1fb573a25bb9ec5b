"""`/docs` and `/openapi.json`. FastAPI's own page would load its scripts from another host."""

from functools import cache
from importlib import resources
from typing import Any, Literal

from fastapi import APIRouter, FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.responses import FileResponse, Response

from loadstone import __version__
from loadstone.api.bodies import DESCRIBED

_ABOUT = (
    "OpenAI's, Anthropic's and Ollama's APIs, and Loadstone's own. With a key or a password file, every route but "
    "/health needs one of them."
)
_ERROR = {"description": "Refused. The body names the cause and the cure, in the protocol's own shape."}


def documentation_routes(app: FastAPI) -> APIRouter:
    """Of the routes that it has now, which leaves out the UI's."""
    router, routes = APIRouter(include_in_schema=False), [*app.routes]

    @cache
    def document() -> dict[str, Any]:
        schema = get_openapi(title="Loadstone", version=__version__, description=_ABOUT, routes=routes)
        kinds = sorted(DESCRIBED, key=lambda kind: kind.__name__)
        _, bodies = models_json_schema(
            [(kind, "validation") for kind in kinds], ref_template="#/components/schemas/{model}"
        )
        ways = {"key": {"type": "http", "scheme": "bearer"}, "password": {"type": "http", "scheme": "basic"}}
        for operation in (one for path in schema["paths"].values() for one in path.values()):
            operation["responses"].pop("422", None)
            operation["responses"]["4XX"] = _ERROR
        components = {"schemas": bodies["$defs"], "securitySchemes": ways}
        return schema | {"components": components, "security": [{}, *({name: []} for name in ways)]}

    @router.get("/openapi.json")
    def openapi() -> dict[str, Any]:
        return document()

    @router.get("/docs")
    def page() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json", title="Loadstone's API", swagger_js_url="docs/swagger-ui-bundle.js",
            swagger_css_url="docs/swagger-ui.css", swagger_favicon_url="favicon.ico",
            swagger_ui_parameters={"validatorUrl": None, "defaultModelsExpandDepth": 0},
        )  # fmt: skip

    @router.get("/docs/{name}")
    def asset(name: Literal["swagger-ui-bundle.js", "swagger-ui.css"]) -> Response:
        return FileResponse(str(resources.files("fastapi_offline") / "static" / name))

    return router
