"""The browser's way in and out: a form, and a session cookie."""

import re
from urllib.parse import parse_qsl

import anyio
import jinja2
from fastapi import APIRouter, Request
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response

from loadstone.api.auth.accounts import Accounts, TooManyGuessesError, UnauthorizedError
from loadstone.api.auth.sessions import SESSION_SECONDS

SIGN_IN_PATH, SIGN_OUT_PATH = "/sign-in", "/sign-out"
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")  # "//host" and "/\host" would lead to another site


def sign_in_routes(accounts: Accounts) -> APIRouter:
    router, access = APIRouter(include_in_schema=False), accounts.access
    templates = jinja2.Environment(loader=jinja2.PackageLoader("loadstone.api.auth", "."), autoescape=True)

    def page(status: int = 200, user: str = "", problem: str = "") -> Response:
        html = templates.get_template("sign_in.html").render(
            has_users=bool(accounts.names), has_key=bool(access.api_key), user=user, problem=problem
        )
        return HTMLResponse(html, status, {"Cache-Control": "no-store"})

    @router.get(SIGN_IN_PATH)
    async def form(request: Request) -> Response:
        return page() if accounts.are_required else _go_on(request)

    @router.post(SIGN_IN_PATH)
    async def sign_in(request: Request) -> Response:
        if not accounts.are_required:
            return _go_on(request)
        fields = dict(parse_qsl((await request.body()).decode(errors="replace")))
        user, password = fields.get("user", "").strip(), fields.get("password", "").strip()
        try:
            account = await accounts.verify(user, password, address_of(request))
        except TooManyGuessesError as error:
            return page(error.status, user, str(error))
        except UnauthorizedError as error:
            return page(error.status, user, "Wrong user name or password." if accounts.names else "Wrong password.")
        await anyio.to_thread.run_sync(begin_session, accounts, account, request, response := _go_on(request))
        return response

    @router.post(SIGN_OUT_PATH)
    def sign_out(request: Request) -> Response:
        accounts.sessions.end(session_token(request))
        response = RedirectResponse(SIGN_IN_PATH, 303)
        response.delete_cookie(_cookie_name(request))
        return response

    return router


def begin_session(accounts: Accounts, account: str, request: Request, response: Response) -> None:
    """In the place of any that the browser has."""
    accounts.sessions.end(session_token(request))
    token, is_secure = accounts.sessions.begin(account), request.url.scheme == "https"
    response.set_cookie(_cookie_name(request), token, SESSION_SECONDS, secure=is_secure, httponly=True)


def session_token(request: HTTPConnection) -> str:
    return request.cookies.get(_cookie_name(request), "")


def address_of(request: HTTPConnection) -> str:
    """For a proxy on this machine, uvicorn has put its X-Forwarded-For here."""
    return request.client.host if request.client else ""


def _cookie_name(request: HTTPConnection) -> str:
    """Browsers share cookies among a host's ports, and each port may be another Loadstone."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"loadstone-{port}" if port.isdecimal() else "loadstone"


def _go_on(request: Request) -> Response:
    wanted = request.query_params.get("next", "")
    return RedirectResponse(wanted if _OWN_PAGE.fullmatch(wanted) else "/", 303)
