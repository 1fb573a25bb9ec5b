"""The one door that every request passes, to the API and the UI alike."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loadstone.api.access import Access, UnauthorizedError
from loadstone.api.errors import error_response
from loadstone.errors import LoadstoneError, TooLargeError
from loadstone.people import SCOPE_KEY, Person, acting_as
from loadstone.settings import UPLOAD_PATH, Limits, limit_hint
from loadstone.units import format_bytes

# The browser itself then refuses to contact any other host. Gradio needs inline scripts and eval.
_CONTENT_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'self'"
_NOBODY = Person("", is_admin=False)


class Guard:
    def __init__(self, app: ASGIApp, access: Access, limits: Limits) -> None:
        self._app, self._access, self._limits = app, access, limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close", "code": 1008})
            return
        headers, person = Headers(scope=scope), _NOBODY
        try:
            self._access.check_host(headers.get("host", ""))
            self._access.check_origin(headers.get("origin"), headers.get("host", ""))
            is_preflight = scope["method"] == "OPTIONS" and "access-control-request-method" in headers
            if scope["path"] != "/health" and not (is_preflight and "origin" in headers and self._access.origins):
                # Anthropic's clients send the key in a header of their own.
                key = f"Bearer {headers['x-api-key']}" if "x-api-key" in headers else ""
                person = self._access.identify(headers.get("authorization") or key)
            limit = "upload_bytes" if scope["path"] == UPLOAD_PATH else "request_bytes"
            pending = [await self._whole_body(headers, receive, limit)]
        except LoadstoneError as error:
            challenge = {"WWW-Authenticate": 'Basic realm="Loadstone", charset="UTF-8"'}
            response = error_response(error, scope["path"], challenge if isinstance(error, UnauthorizedError) else None)
            await response(scope, receive, send)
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

    async def _whole_body(self, headers: Headers, receive: Receive, limit: str) -> Message:
        declared, body, most_bytes = headers.get("content-length", ""), bytearray(), getattr(self._limits, limit)
        too_large = declared.isdigit() and int(declared) > most_bytes
        while not too_large:
            message = await receive()
            if message["type"] != "http.request":
                return message
            body += message.get("body", b"")
            too_large = len(body) > most_bytes
            if not too_large and not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}
        raise TooLargeError(f"The request is larger than the limit of {format_bytes(most_bytes)}. {limit_hint(limit)}")
