"""The one door that every request passes, to the API and the UI alike."""

from urllib.parse import quote, urlencode

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loadstone.api.auth.accounts import Accounts, TooManyGuessesError, UnauthorizedError, credentials_in
from loadstone.api.auth.sign_in import SIGN_IN_PATH, SIGN_OUT_PATH, address_of, session_token
from loadstone.api.errors import error_response
from loadstone.errors import LoadstoneError, TooLargeError
from loadstone.people import OWNER, SCOPE_KEY, SESSION_KEY, Person, acting_as
from loadstone.settings import UPLOAD_PATH, Limits, limit_hint
from loadstone.units import format_bytes

# The browser itself then refuses to contact any other host. Gradio needs inline scripts and eval.
_CONTENT_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'self'"
_NOBODY = Person("", is_admin=False)
_OPEN_PATHS = ("/health", SIGN_IN_PATH, SIGN_OUT_PATH)
_FOR_PROGRAMS = ("/v1/", "/api/", "/metrics", "/extensions/")
_BYTES_BEFORE_SIGN_IN = 16 * 1024


class Guard:
    def __init__(self, app: ASGIApp, accounts: Accounts, limits: Limits) -> None:
        self._app, self._accounts, self._limits = app, accounts, limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close", "code": 1008})
            return
        request, access = HTTPConnection(scope), self._accounts.access
        headers = request.headers
        try:
            access.check_host(headers.get("host", ""))
            access.check_origin(headers.get("origin"), headers.get("host", ""))
            person = await self._identify(request)
            pending = [await self._whole_body(headers, receive, *self._body_limit(scope["path"], person))]
        except LoadstoneError as error:
            await _refusal(request, error)(scope, receive, send)
            return
        if pending[0]["type"] == "http.disconnect":
            return  # The client left before it had asked. Starlette would log that as a fault.

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                outgoing = MutableHeaders(scope=message)
                outgoing.setdefault("Content-Security-Policy", _CONTENT_POLICY)
                outgoing["X-Content-Type-Options"] = "nosniff"
            await send(message)

        scope[SCOPE_KEY] = person
        with acting_as(person):
            await self._app(scope, replay, send_with_policy)

    async def _identify(self, request: HTTPConnection) -> Person:
        accounts, headers = self._accounts, request.headers
        is_preflight = request["method"] == "OPTIONS" and "access-control-request-method" in headers
        if request["path"] in _OPEN_PATHS or (is_preflight and "origin" in headers and accounts.access.origins):
            return _NOBODY
        if not accounts.are_required:
            return OWNER
        # The session comes first: a browser may go on sending a password that it was once given.
        if (account := accounts.sessions.account_of(session_token(request))) is not None:
            request.scope[SESSION_KEY] = True
            return accounts.person(account)
        user, password = credentials_in(headers)
        account = accounts.roster.holder_of(password) or await accounts.verify(user, password, address_of(request))
        return accounts.person(account)

    def _body_limit(self, path: str, person: Person) -> tuple[int, str]:
        """In bytes, and how to raise it."""
        if person is _NOBODY:
            return _BYTES_BEFORE_SIGN_IN, "Send only the user name and the password."
        name = "upload_bytes" if path in (UPLOAD_PATH, "/v1/internal/soft-prompts") else "request_bytes"
        return getattr(self._limits, name), limit_hint(name)

    async def _whole_body(self, headers: Headers, receive: Receive, most_bytes: int, cure: str) -> Message:
        declared, body = headers.get("content-length", ""), bytearray()
        too_large = declared.isdigit() and int(declared) > most_bytes
        while not too_large:
            message = await receive()
            if message["type"] != "http.request":
                return message
            body += message.get("body", b"")
            too_large = len(body) > most_bytes
            if not too_large and not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}
        raise TooLargeError(f"The request is larger than the limit of {format_bytes(most_bytes)}. {cure}")


def _refusal(request: HTTPConnection, error: LoadstoneError) -> Response:
    path, headers = request["path"], request.headers
    if not isinstance(error, UnauthorizedError | TooManyGuessesError):
        return error_response(error, path)
    if request["method"] == "GET" and "text/html" in headers.get("accept", "") and not path.startswith(_FOR_PROGRAMS):
        wanted = f"{quote(path)}?{request['query_string'].decode('latin-1')}".removesuffix("?")
        return RedirectResponse(SIGN_IN_PATH if wanted == "/" else f"{SIGN_IN_PATH}?{urlencode({'next': wanted})}", 303)
    if isinstance(error, TooManyGuessesError):
        return error_response(error, path, {"Retry-After": str(error.retry_after)})
    # Some programs send a password only when challenged. To a page's own request, a browser would show its dialog.
    challenge = {} if "referer" in headers else {"WWW-Authenticate": 'Basic realm="Loadstone", charset="UTF-8"'}
    return error_response(error, path, challenge)
