"""One run of a server, from its start to its end. All of this runs on one event loop."""

import asyncio
import logging
import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from pydantic import ValidationError

from loadstone import __version__
from loadstone.errors import LoadstoneError
from loadstone.generation.hosted_tools import ToolOutput
from loadstone.generation.tools import Function
from loadstone.mcp_client.config import ServerConfig
from loadstone.mcp_client.failure import ServerError
from loadstone.mcp_client.masking import Masking
from loadstone.mcp_client.results import output_of
from loadstone.mcp_client.transports import Clues, opened

_MOST_TOOLS = 2000
_LONGEST_QUOTE = 300
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # they would steer the log's terminal

# The SDK logs addresses and whole lines of a server's output, with any secrets in them.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())
    logging.getLogger(_name).propagate = False


class Connection:
    """Its methods raise `ServerError`."""

    def __init__(self, config: ServerConfig, seconds: float, start_seconds: float) -> None:
        self._config, self._seconds, self._start_seconds = config, seconds, start_seconds
        self._masking, self._clues = Masking(config), Clues()
        self._client: Client | None = None
        self._failure: ServerError | None = None
        self._settled, self._life = anyio.Event(), anyio.CancelScope()
        self._task = asyncio.create_task(self._run())  # its own, so that it goes on starting if nobody waits

    @property
    def is_starting(self) -> bool:
        return not self._settled.is_set()

    @property
    def has_ended(self) -> bool:
        return self._failure is not None or self._life.cancel_called

    async def close(self) -> None:
        self._life.cancel()
        await asyncio.shield(self._task)

    async def tools(self, seconds: float) -> list[Function]:
        tools, cursor = dict[str, Function](), None
        async with self._asking(seconds) as (client, _):
            while client.server_capabilities.tools and len(tools) <= _MOST_TOOLS:
                page = await client.list_tools(cursor=cursor)
                tools |= {tool.name: self._function(tool) for tool in page.tools}
                if not (cursor := page.next_cursor):
                    break
        if len(tools) > _MOST_TOOLS:
            raise ServerError(f"It lists more than {_MOST_TOOLS:,} tools.")
        return list(tools.values())

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolOutput:
        async with self._asking(self._seconds) as (client, scope):

            async def progressed(*_: object, **__: object) -> None:
                scope.deadline = anyio.current_time() + self._seconds

            result = await client.call_tool(name, arguments, progress_callback=progressed)
        masked = self._masking.of_all_values if result.is_error else self._masking.of_secrets
        return await anyio.to_thread.run_sync(output_of, result, masked)

    @asynccontextmanager
    async def _asking(self, seconds: float) -> AsyncIterator[tuple[Client, anyio.CancelScope]]:
        await self._settled.wait()
        if self._client is None:
            raise self._failure or ServerError("It has been stopped.")
        try:
            with anyio.fail_after(seconds) as scope:
                yield self._client, scope
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self._failure = failure = await self._explained(error, seconds)
            self._life.cancel()
            raise failure from None
        except Exception as error:
            raise await self._explained(error, seconds) from None

    async def _run(self) -> None:
        try:
            with self._life:
                config = self._config.filled_in()
                self._masking, info = Masking(config), types.Implementation(name="Loadstone", version=__version__)
                client = Client(opened(config, self._clues), client_info=info, cache=None, validate_tool_results=False)
                with anyio.fail_after(self._start_seconds) as start:
                    async with client:
                        start.deadline, self._client = math.inf, client
                        self._settled.set()
                        await anyio.sleep_forever()
        except Exception as error:
            self._failure = self._failure or await self._explained(error, self._start_seconds)
        finally:
            self._client = None
            self._settled.set()

    def _function(self, tool: types.Tool) -> Function:
        schema = {key: value for key, value in tool.input_schema.items() if key not in ("$schema", "title")}
        return Function(tool.name, self._masking.of_secrets(tool.description or ""), self._masked(schema))

    def _masked(self, value: Any) -> Any:
        """An argument's default may come from the environment."""
        if isinstance(value, dict):
            return {key: self._masked(one) for key, one in value.items()}
        if isinstance(value, list):
            return [*map(self._masked, value)]
        return self._masking.of_secrets(value) if isinstance(value, str) else value

    async def _explained(self, error: BaseException, seconds: float) -> ServerError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConnectionClosedError):
            error = error.__cause__ or error
            await self._clues.last_words()
        is_fatal = self._client is None or isinstance(error, ConnectionClosedError)  # or else it is about other calls
        printed = "\n".join(map(self._quoted, [*self._clues.printed])) if is_fatal else ""
        return ServerError(self._reason(error, seconds), printed)

    def _reason(self, error: BaseException, seconds: float) -> str:
        status = error.response.status_code if isinstance(error, httpx2.HTTPStatusError) else self._clues.status
        match error:
            case TimeoutError():
                return f"It did not answer in {seconds:g} s. If it needs longer, raise its timeout."
            case LoadstoneError():
                return self._quoted(str(error))
            case httpx2.RemoteProtocolError() | httpx2.ReadError():
                return "It broke the connection without answering. Check that it runs."
            case httpx2.TransportError():
                return f"It cannot be reached ({self._quoted(str(error) or type(error).__name__)}). Check that it runs."
            case _ if status in (401, 403):
                return f"It refused the request ({status}). Check the key in its headers: Loadstone has no OAuth."
            case SessionNotFoundError():
                return "It has been started again since the call was made."
            case _ if status and (self._client is None or not isinstance(error, MCPError)):
                return f"Its address answered with the status {status}. Check its url and its type."
            case ConnectionClosedError():
                return "It ended without answering."
            case MCPError() if self._client is None and self._config.url:
                return f"It answered with an error ({self._quoted(error.message)}). Check its url and its type."
            case MCPError():
                return f"It answered with an error: {self._quoted(error.message)}"
            case ValidationError():  # which quotes pieces of the answer, too short to be masked
                return "Its answer does not follow the protocol."
        return f"{type(error).__name__}: {self._quoted(str(error))}"

    def _quoted(self, text: str) -> str:
        masked = self._masking.of_all_values(_CONTROLS.sub("", text))
        return masked if len(masked) <= _LONGEST_QUOTE else f"{masked[:_LONGEST_QUOTE]}…"
