"""What the page fetches about MCP tools: the approval of a call, a chat's choice, and the administrator's list."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Path, Request
from starlette.responses import HTMLResponse

from loadstone.chat.store.allowed_tools import AllowedTools
from loadstone.chat.tools import Answer
from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.generation.prompts import count_tokens
from loadstone.generation.tool_use import ToolUse
from loadstone.mcp_client.failure import ServerError
from loadstone.mcp_client.locality import refusal_of_commands
from loadstone.mcp_client.masking import shown_target
from loadstone.mcp_client.server import Server
from loadstone.people import acting, require_admin
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment

_Number = Annotated[int, Path(ge=0, le=2**62)]
_Text = Annotated[str, Body(embed=True)]


@dataclass(frozen=True)
class _Row:
    server: Server
    allowed: set[str]
    tokens: int


def tool_routes(shared: SharedState) -> APIRouter:
    router = APIRouter(prefix="/ui")
    _add_call_routes(router, shared)
    _add_choice_routes(router, shared)
    _add_server_routes(router, shared)
    return router


def _add_call_routes(router: APIRouter, shared: SharedState) -> None:
    @router.get("/messages/{message_id}/calls/{number}")
    def result(message_id: _Number, number: _Number) -> HTMLResponse:
        message = shared.chats.store.message(message_id)
        if not (uses := message and ToolUse.all_in(shared.chats.as_it_stands(message).details)[number:]):
            raise NotFoundError("That reply has been deleted, or has no such call.")
        return HTMLResponse(fragment("calls.result", use=uses[0]))

    @router.post("/messages/{message_id}/calls/{number}")
    def approve(message_id: _Number, number: _Number, answer: Annotated[Answer, Body(embed=True)]) -> None:
        message = shared.chats.store.message(message_id)
        if not ((reply := message and shared.chats.reply_in(message.chat_id, message.id)) and reply.tools):
            raise LoadstoneError("That reply has ended, so the call was not made. Continue it to be asked again.")
        reply.tools.answer(number, answer)


def _add_choice_routes(router: APIRouter, shared: SharedState) -> None:
    def row(server: Server) -> _Row:
        tools, allowed = server.tools or [], AllowedTools(shared.chats.store.database).of(server.config.name)
        tokens = count_tokens(None, json.dumps([tool.described for tool in tools]))
        return _Row(server, {one.name for one in tools if allowed.get(one.name) == server.fingerprint(one)}, tokens)

    @router.get("/tools")
    def choice() -> HTMLResponse:
        rows = [*map(row, shared.mcp.usable().values())]
        return HTMLResponse(fragment("tools.choice", rows=rows, is_admin=acting().is_admin))

    @router.post("/tools/list")
    async def list_tools(server: _Text) -> None:
        await _list(shared, shared.mcp.get(server))

    @router.post("/tools/ask-again")
    def ask_again(server: _Text, tool: _Text) -> None:
        AllowedTools(shared.chats.store.database).remove(server, tool)


def _add_server_routes(router: APIRouter, shared: SharedState) -> None:
    servers = shared.mcp

    @router.get("/tool-servers")
    def listing(request: Request) -> HTMLResponse:
        require_admin("see the tool servers")
        rows = [(server, shown_target(server.config)) for server in servers.all().values()]
        accounts = request.app.state.accounts
        people = [name for name in accounts.names if not accounts.person(name).is_admin]
        return HTMLResponse(fragment("tools.servers", rows=rows, people=people, problem=servers.problem))

    @router.post("/tool-servers")
    def add(request: Request, text: _Text) -> list[str]:
        peer = request.client.host if request.client else ""
        return servers.add(text, refusal_of_commands=refusal_of_commands(peer, request.headers, shared.settings.flags))

    @router.post("/tool-servers/users")
    def set_users(server: _Text, users: Annotated[Literal["everyone"] | list[str], Body()]) -> None:
        servers.change(server, users=users)

    @router.post("/tool-servers/switch-{state}")
    def switch(state: Literal["on", "off"], server: _Text) -> None:
        servers.change(server, disabled=state == "off")

    @router.post("/tool-servers/remove")
    def remove(server: _Text) -> None:
        servers.remove(server)

    @router.post("/tool-servers/restart")
    async def restart(server: _Text) -> None:
        require_admin("restart a tool server")
        await asyncio.wrap_future(servers.run((found := servers.get(server)).stop))
        await _list(shared, found)


async def _list(shared: SharedState, server: Server) -> None:
    with suppress(ServerError):  # the server keeps it, and its row shows it
        await asyncio.wrap_future(shared.mcp.run(server.list_tools))
