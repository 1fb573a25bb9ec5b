"""One MCP server, which is started when it is first needed, and again if it has died."""

import asyncio
import hashlib
import json
import logging
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from loadstone.generation.hosted_tools import ToolOutput
from loadstone.generation.tools import Function
from loadstone.mcp_client.config import ServerConfig
from loadstone.mcp_client.failure import ServerError

if TYPE_CHECKING:
    from loadstone.mcp_client.connection import Connection

log = logging.getLogger(__name__)

_ALIVE_SECONDS = 20  # in which a running server must list its tools, or be taken for hung


class Server:
    """Its coroutines run on one event loop. Any thread may read its fields."""

    def __init__(self, config: ServerConfig, usual_seconds: float, *, from_file: bool) -> None:
        self.config, self.from_file, self._usual_seconds = config, from_file, usual_seconds
        self.tools: list[Function] | None = None  # as it last listed them
        self.problem: ServerError | None = None
        self._connection: Connection | None = None
        self._calls, self._is_retired = 0, False

    @property
    def is_running(self) -> bool:
        return bool((connection := self._connection) and not (connection.is_starting or connection.has_ended))

    def fingerprint(self, tool: Function) -> str:
        """What a person's "always" is given to. A tool that comes to say something else of itself must ask again."""
        return hashlib.sha256(json.dumps([self.config.identity, tool.described], sort_keys=True).encode()).hexdigest()

    async def list_tools(self) -> list[Function]:
        return (await self._checked())[1]

    async def call(self, tool: Function, arguments: dict[str, Any]) -> ToolOutput:
        """The server may have died while the call waited for approval. No call is ever sent twice."""
        connection, _ = await self._checked()
        self._calls += 1
        try:
            return await connection.call(tool.name, arguments)
        except ServerError as error:
            if connection.has_ended:
                self._note(error)
            # Or the model would take it that nothing was done, and make the call again.
            raise ServerError(f"{error} The call may or may not have had its effect.", error.printed) from None
        finally:
            self._calls -= 1

    async def stop(self, *, for_good: bool = False) -> None:
        self._is_retired |= for_good
        connection, self._connection, self.problem = self._connection, None, None
        if connection:
            await connection.close()

    async def _checked(self) -> tuple["Connection", list[Function]]:
        # The SDK takes a second to import, in which this loop must not keep those who start work on it waiting.
        await asyncio.to_thread(import_module, "loadstone.mcp_client.connection")
        from loadstone.mcp_client.connection import Connection

        if (connection := self._connection) and self.is_running:
            if not self._calls:
                with suppress(ServerError):
                    self.tools, self.problem = await connection.tools(_ALIVE_SECONDS), None
                    return connection, self.tools
            # Many do one thing at a time, so one that is in a call is not taken for hung. It may have just begun.
            if self._calls and self.tools is not None and not connection.has_ended:
                return connection, self.tools
            await connection.close()
        if self._is_retired:
            raise ServerError("It has been removed or changed.")
        seconds = self.config.seconds or self._usual_seconds
        start_seconds = max(seconds, self._usual_seconds)  # npx and uvx download a server at its first start
        if (connection := self._connection) is None or connection.has_ended:
            connection = self._connection = Connection(self.config, seconds, start_seconds)
        try:
            self.tools, self.problem = await connection.tools(start_seconds), None
        except ServerError as error:
            self._note(error)
            raise
        return connection, self.tools

    def _note(self, error: ServerError) -> None:
        if error is not self.problem:
            printed = error.printed and f" It last printed:\n{error.printed}"
            log.warning("The tool server %s failed. %s%s", self.config.name, error, printed)
        self.problem = error
