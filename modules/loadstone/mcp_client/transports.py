"""Opens the way to a server through the SDK, and notes what will explain a failure."""

import os
import shlex
import shutil
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from loadstone.errors import LoadstoneError
from loadstone.mcp_client.config import ServerConfig
from loadstone.mcp_client.locality import is_loopback
from loadstone.units import MIB

_KEEPER = Path(__file__).with_name("keeper.py")
_LARGEST_EVENT = 64 * MIB  # the SDK's own limit is less than a screenshot
_CONNECT_SECONDS = 15
_KEPT_LINES = 40  # Node prints the cause above its stack
_LONGEST_LINE = 2**16


class Clues:
    def __init__(self) -> None:
        self.printed = deque[str](maxlen=_KEPT_LINES)  # the end of a command's standard error
        self.status: int | None = None  # of the last answer by HTTP, if it was an error
        self._reader: threading.Thread | None = None

    def read_from(self, pipe: int) -> None:
        def read() -> None:
            with open(pipe, encoding="utf-8", errors="replace") as lines:
                for line in iter(partial(lines.readline, _LONGEST_LINE), ""):
                    if line.strip():
                        self.printed.append(line.rstrip())

        self._reader = threading.Thread(target=read, name="mcp stderr", daemon=True)
        self._reader.start()

    async def last_words(self) -> None:
        """Waits for those of a command that has ended."""
        if self._reader:
            await anyio.to_thread.run_sync(self._reader.join, 1)

    async def note(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.status = response.status_code if response.status_code >= 300 else None


@asynccontextmanager
async def opened(config: ServerConfig, clues: Clues) -> AsyncIterator[Any]:
    """The SDK's pair of streams."""
    if config.transport == "stdio":
        parameters = _parameters(config)
        reading, writing = os.pipe()
        clues.read_from(reading)
        with open(writing, "w", encoding="utf-8") as errors:
            async with stdio_client(parameters, errors) as streams:
                errors.close()  # the server has its own copy
                yield streams
        return

    def http_client(*_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=config.headers,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            event_hooks={"response": [clues.note]},
            trust_env=not is_loopback(urlsplit(config.url).hostname or ""),  # a proxy's loopback is not ours
        )

    if config.transport == "sse":
        async with sse_client(config.url, httpx_client_factory=http_client, max_sse_event_size=_LARGEST_EVENT) as pair:
            yield pair
        return
    async with (
        http_client() as client,
        streamable_http_client(
            config.url, http_client=client, max_sse_event_size=_LARGEST_EVENT, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def _parameters(config: ServerConfig) -> StdioServerParameters:
    folder = Path(config.cwd or "~").expanduser()
    if not folder.is_dir():
        raise LoadstoneError("The folder that its cwd names does not exist.")

    def find(name: str) -> str | None:
        name = os.path.expanduser(name)
        return shutil.which(str(folder / name) if os.path.dirname(name) else name, path=config.env.get("PATH"))

    name, args = config.command, config.args
    if not find(name) and " " in name:  # Cursor takes a whole command line
        words = shlex.split(name, posix=sys.platform != "win32")
        name, args = words[0], (*words[1:], *args)
    if (program := find(name)) is None:
        raise LoadstoneError(f"The command {name} was not found. Install it, or give its whole path.")
    keeper = [] if sys.platform == "win32" else [sys.executable, "-I", "-S", str(_KEEPER), str(os.getpid())]
    line = [*keeper, program, *args]
    return StdioServerParameters(command=line[0], args=line[1:], env=dict(config.env), cwd=folder)
