"""The tools that Loadstone runs itself, those of extensions and of MCP servers, as the tool loop sees them."""

import keyword
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from loadstone.extension.chain import Chain
from loadstone.generation.stopping import on_a_thread
from loadstone.generation.tool_use import ToolUse
from loadstone.generation.tools import Function
from loadstone.message import Image
from loadstone.models.model import Model

_LONGEST_NAME = 64


@dataclass(frozen=True)
class ToolOutput:
    text: str
    images: Sequence[Image] = ()
    is_error: bool = False


@dataclass(frozen=True)
class HostedTool:
    function: Function  # under its own name
    start: Callable[[dict[str, Any]], Future[ToolOutput]]  # cancelling the future abandons the call
    server: str = ""


class ServerTools(Protocol):
    @property
    def offered(self) -> Sequence[HostedTool]: ...

    def is_allowed(self, tool: HostedTool) -> bool:
        """Whether it may run without asking."""

    def ask(self, tool: HostedTool, number: int) -> Future[bool]:
        """Whether the reply's call of this number may be made."""


class ToolHost(Protocol):
    """A chat's part in its reply's tool loop. The loop's thread calls it."""

    @property
    def tools(self) -> ServerTools | None: ...

    @property
    def earlier(self) -> Sequence[ToolUse]:
        """The calls of the reply that this one carries on."""

    def record(self) -> None:
        """The reply's calls have changed. It returns once they are stored."""

    def keep_picture(self, image: Image) -> str: ...

    def picture(self, digest: str) -> Image: ...

    def release_model(self) -> None:
        """For as long as a person or a server is waited for."""

    def lease_model(self) -> Model:
        """The one that writes the next round."""


def extension_tools(chain: Chain) -> dict[str, HostedTool]:
    def start(name: str, arguments: dict[str, Any]) -> Future[ToolOutput]:
        return on_a_thread(lambda: ToolOutput(chain.run_tool(name, arguments)))

    return {name: HostedTool(Function(**one.description), partial(start, name)) for name, one in chain.tools.items()}


def named_for_model(tools: Sequence[HostedTool], taken: Collection[str]) -> dict[str, HostedTool]:
    """Each under a name of its own that every dialect can write. One that clashes gets its server's name in front."""
    counts = Counter([*taken, *(_identifier(tool.function.name) for tool in tools)])
    named: dict[str, HostedTool] = {}
    for tool in tools:
        if counts[name := _identifier(tool.function.name)] > 1:
            stem = name = _identifier(f"{tool.server[:24]}_{tool.function.name}")
            number = 1
            while name in counts or name in named:
                number += 1
                name = f"{stem[: _LONGEST_NAME - 1 - len(str(number))]}_{number}"
        named[name] = tool
    return named


def _identifier(name: str) -> str:
    """Some models write a call as Python would, and others end a name at a dot, a colon or a space."""
    plain = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_") or "tool"
    return (f"tool_{plain}" if plain[0].isdigit() or keyword.iskeyword(plain) else plain)[:_LONGEST_NAME]
