"""All the MCP servers: those of the settings file, and those that an administrator has added in the page."""

import json
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from loadstone.errors import BadFileError, CancelledError, ForbiddenError, LoadstoneError, NotFoundError
from loadstone.files import read_object, writing_to, written_aside
from loadstone.mcp_client.config import pasted_servers, read_servers
from loadstone.mcp_client.server import Server
from loadstone.people import acting, require_admin
from loadstone.settings import Settings
from loadstone.units import format_names

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_VERSION = 1
_CLOSING_SECONDS = 10


class McpServers:
    """Any thread may call any method."""

    def __init__(self, settings: Settings) -> None:
        self._path, self._seconds = settings.data_dir / "mcp.json", settings.limits.tool_seconds
        self._lock = threading.RLock()
        self._loop, self._is_closed = ExitStack(), False
        self._portal: BlockingPortal | None = None
        self._ending: list[Future[None]] = []
        configs = read_servers(settings.mcp_servers, "the settings file")
        if unused := [f"{one.name}.{key}" for one in configs.values() for key in one.unused]:
            log.warning("These settings of tool servers mean nothing here: %s.", format_names(unused, 12))
        self._fixed = {name: Server(config, self._seconds, from_file=True) for name, config in configs.items()}
        self._added: dict[str, Server] = {}
        self._entries: dict[str, Any] = {}  # those, as they are stored
        self.problem = ""  # with that file, which is then left as it is
        try:
            self._take(self._stored())
        except LoadstoneError as error:
            self.problem = str(error)
            log.warning("%s", error)

    def all(self) -> dict[str, Server]:
        """The settings file outranks the page."""
        return dict(sorted((self._added | self._fixed).items(), key=lambda item: item[0].casefold()))

    def usable(self) -> dict[str, Server]:
        """By the person who is acting."""
        return {name: server for name, server in self.all().items() if server.config.admits(acting())}

    def run(self, work: Callable[..., Awaitable[_Result]], *arguments: object) -> Future[_Result]:
        """One of a server's coroutines. Cancelling the future cancels it."""
        from anyio.from_thread import start_blocking_portal

        with self._lock:
            if self._is_closed:
                raise CancelledError("Loadstone is shutting down.")
            self._portal = self._portal or self._loop.enter_context(start_blocking_portal(name="mcp"))
            return self._portal.start_task_soon(work, *arguments)

    def add(self, text: str, *, refusal_of_commands: str) -> list[str]:
        """All of the pasted servers, or none. One with a known name takes that one's place. Returns their names."""
        require_admin("add a tool server")
        entries = pasted_servers(text)
        configs = read_servers(entries, "what was pasted")
        for name, config in configs.items():
            if name in self._fixed:
                raise LoadstoneError(f"The settings file has a server named {name}. Change it there, or rename this.")
            if config.acts_on_this_machine and refusal_of_commands:
                what = "runs a command on" if config.command else "reads variables of"
                raise ForbiddenError(f"{name} {what} the machine that runs Loadstone. {refusal_of_commands}")
        with self._lock:
            self._store(self._entries | dict(zip(configs, entries.values(), strict=True)))
        return list(configs)

    def change(self, name: str, **values: object) -> None:
        """Its `users`, or whether it is `disabled`."""
        with self._lock:
            kept = {key: value for key, value in self._entry(name).items() if key.strip().lower() not in values}
            self._store(self._entries | {name: kept | values})

    def remove(self, name: str) -> None:
        with self._lock:
            self._entry(name)
            self._store({other: entry for other, entry in self._entries.items() if other != name})

    def get(self, name: str) -> Server:
        if (server := self.usable().get(name)) is None:
            raise NotFoundError(f"There is no tool server named {name} for you. Ask an administrator.")
        return server

    def close(self) -> None:
        with self._lock:
            for server in self.all().values():
                self._stop(server, for_good=True)
            self._is_closed = True
        wait(self._ending, _CLOSING_SECONDS)
        if self._portal:
            portal, self._portal = self._portal, None
            portal.call(portal.stop, True)
        self._loop.close()

    def _entry(self, name: str) -> dict[str, Any]:
        require_admin("change a tool server")
        if name in self._fixed:
            raise LoadstoneError(f"{name} is in the settings file. Change it there, and start Loadstone again.")
        if name not in self._entries:
            raise NotFoundError(f"There is no tool server named {name} any more.")
        return dict(self._entries[name])

    def _stored(self) -> Any:
        if (stored := read_object(self._path, optional=True)) and stored.get("version") != _VERSION:
            raise BadFileError(f"{self._path} is damaged, or a newer Loadstone wrote it. Update, or move it away.")
        return stored.get("mcpServers", {})

    def _store(self, entries: dict[str, Any]) -> None:
        if self.problem:
            raise BadFileError(self.problem)
        read_servers(entries, "that change")
        with writing_to(self._path.parent, "--data-dir"), written_aside(self._path) as aside:
            aside.touch(0o600)  # before any secret is in it
            aside.write_text(json.dumps({"version": _VERSION, "mcpServers": entries}, indent=2), encoding="utf-8")
        self._take(entries)

    def _take(self, entries: Any) -> None:
        configs, servers = read_servers(entries, self._path.name), {}
        for name, config in configs.items():
            if (server := self._added.get(name)) is None or server.config != config:
                server = Server(config, self._seconds, from_file=False)
            server.config, servers[name] = config, server
        for name, server in self._added.items():
            if (is_gone := servers.get(name) is not server) or server.config.disabled:
                self._stop(server, for_good=is_gone)
        self._added, self._entries = servers, dict(zip(configs, entries.values(), strict=True))

    def _stop(self, server: Server, *, for_good: bool) -> None:
        if self._portal:  # or else none has been started
            self._ending = [one for one in self._ending if not one.done()]
            self._ending.append(self.run(partial(server.stop, for_good=for_good)))
