"""The MCP tools of one reply: those that its chat has chosen, and its person's approval of each call."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from loadstone.chat.store.allowed_tools import AllowedTools
from loadstone.errors import LoadstoneError
from loadstone.generation.hosted_tools import HostedTool, ToolOutput
from loadstone.generation.stopping import Stop
from loadstone.generation.tools import Function
from loadstone.mcp_client.failure import ServerError
from loadstone.mcp_client.server import Server
from loadstone.mcp_client.servers import McpServers
from loadstone.people import Person, acting
from loadstone.units import format_names

Answer = Literal["once", "always", "no"]


@dataclass(frozen=True)
class _Question:
    number: int
    tool: HostedTool
    approval: Future[bool]


class ChatTools:
    """`chosen` names servers, and single tools as "server/tool". Any thread may answer."""

    def __init__(self, servers: McpServers, chosen: Sequence[str], allowed: AllowedTools) -> None:
        self._servers, self._chosen, self._allowed = servers, chosen, allowed
        self.offered: list[HostedTool] = []
        self.notes: list[str] = []
        self._fingerprints: dict[tuple[str, str], str] = {}
        self._question: _Question | None = None

    @property
    def are_running(self) -> bool:
        usable = self._servers.usable() if self._chosen else {}
        return all(usable[name].is_running for entry in self._chosen if (name := server_of(entry, usable)))

    def gather(self, stop: Stop, show: Callable[[str], None]) -> None:
        """Starts the servers that are not running, side by side, and asks each for its tools."""
        usable, chosen = self._servers.usable() if self._chosen else {}, self._chosen
        wanted = {name: usable[name] for entry in chosen if (name := server_of(entry, usable))}
        listings = {name: self._servers.run(server.list_tools) for name, server in sorted(wanted.items())}
        for name, listing in listings.items():
            show(f"Asking {name} for its tools" if wanted[name].is_running else f"Starting the tool server {name}")
            try:
                functions = stop.result(listing)
            except ServerError as error:
                more = " Settings → Tools has what it printed." if error.printed and acting().is_admin else ""
                cure = "To do without it, untick it in the chat's settings."
                raise LoadstoneError(f"The tool server {name} failed. {error}{more} {cure}") from None
            for function in functions:
                if name in chosen or f"{name}/{function.name}" in chosen:
                    self._offer(wanted[name], function)
        found = {*wanted, *(f"{name}/{tool}" for name, tool in self._fingerprints)}
        if missing := [entry for entry in chosen if entry not in found]:
            self.notes.append(f"These tools have gone, or are not for you, and were left out: {format_names(missing)}.")

    def is_allowed(self, tool: HostedTool) -> bool:
        name = tool.function.name
        return self._allowed.of(tool.server).get(name) == self._fingerprints[tool.server, name]

    def ask(self, tool: HostedTool, number: int) -> Future[bool]:
        self._question = _Question(number, tool, Future())
        return self._question.approval

    def is_asking(self, number: int) -> bool:
        return bool((question := self._question) and question.number == number and not question.approval.done())

    def answer(self, number: int, answer: Answer) -> None:
        """The call is named by its number, so that a page that is behind cannot approve one that it has not shown."""
        if (question := self._question) is None or question.number != number or not self.is_asking(number):
            raise LoadstoneError("That call has been answered already.")
        if answer == "always":
            key = question.tool.server, question.tool.function.name
            self._allowed.add(*key, self._fingerprints[key])
        with suppress(InvalidStateError):  # Stop, or another tab, was just before
            question.approval.set_result(answer != "no")

    def _offer(self, server: Server, function: Function) -> None:
        start = partial(self._servers.run, _call, acting(), server, function)
        self.offered.append(HostedTool(function, start, server.config.name))
        self._fingerprints[server.config.name, function.name] = server.fingerprint(function)


def server_of(entry: str, servers: Collection[str]) -> str:
    """The one that an entry of a chat's tools means, if any. Servers and tools may have slashes in their names."""
    return max((name for name in servers if f"{entry}/".startswith(f"{name}/")), key=len, default="")


async def _call(person: Person, server: Server, function: Function, arguments: dict[str, Any]) -> ToolOutput:
    try:
        if not server.config.admits(person):
            raise ServerError("An administrator has withdrawn it, so the call was not made.")
        return await server.call(function, arguments)
    except ServerError as error:
        return ToolOutput(f"The tool server {server.config.name} failed. {error}", is_error=True)
