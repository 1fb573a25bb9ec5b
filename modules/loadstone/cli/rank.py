"""What a launched rank other than the first does in the place of serving: it runs its part of rank 0's models."""

import logging
import os
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

from loadstone import __version__
from loadstone.errors import LoadError, LoadstoneError
from loadstone.hardware import detect_hardware
from loadstone.install.installer import Installer, managed_records
from loadstone.models.catalog.scan import Catalog
from loadstone.models.loaders.deepspeed import DEEPSPEED, plan_deepspeed
from loadstone.models.loaders.options import resolve_options
from loadstone.models.loaders.repack_cache import shape_identity
from loadstone.models.plan import LoadPlan
from loadstone.models.planner import Planner
from loadstone.models.remembered import Remembered
from loadstone.preferences import Preferences
from loadstone.process.ranks.link import Link, Message, control_port
from loadstone.process.scratch import Scratch, check_writable
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.opening import start_ranks
from loadstone.settings import Launch, Options, Settings
from loadstone.tasks import Task

log = logging.getLogger(__name__)

_WAITING_SECONDS = 1800  # for rank 0, which may be installing


class Rank:
    def __init__(self, settings: Settings, options: Options) -> None:
        """`options` are from its own command line. Those of rank 0's commands outrank them."""
        assert settings.launch is not None
        self._settings, self._launch, self._options = settings, settings.launch, options
        self._catalog = Catalog(Preferences(settings).model_dirs, trusts_code=settings.trust_remote_code)
        remembered = Remembered(settings.data_dir / "models.json")
        self._planner = Planner(settings, self._catalog, Installer(managed_records()), remembered)
        self._empty = detect_hardware(settings.offload_home(DEEPSPEED.name))  # as it is with no model

    def serve(self) -> None:
        with closing(_connect(self._launch, self._settings.limits.rank_seconds)) as link, ExitStack() as running:
            link.send(rank=self._launch.rank, ranks=self._launch.ranks, version=__version__)
            log.info("This is rank %d. Rank 0 serves the app.", self._launch.rank)
            while (command := link.receive()) and command.get("do") != "leave":
                try:
                    self._obey(command, link, running)
                    link.send(number=command["number"])
                except LoadstoneError as error:
                    link.send(
                        number=command["number"], **{"failure" if command["do"] == "start" else "problem": str(error)}
                    )
        if command is None or "problem" in command:
            raise LoadstoneError(command["problem"] if command else "Rank 0 has stopped, or cannot be reached.")

    def _obey(self, command: Message, link: Link, running: ExitStack) -> None:
        if command["do"] == "check":
            self._plan(command)
            return
        running.close()
        if command["do"] == "start":
            load_plan = self._plan(command)
            assert isinstance(load_plan.runtime_config, TorchConfig)
            assert load_plan.scratch is not None
            running.enter_context(closing(Scratch(load_plan.scratch)))
            ranks = start_ranks(
                [load_plan.runtime_config], load_plan.environment, lambda error: link.send(failure=str(error))
            )
            running.enter_context(closing(ranks))

    def _plan(self, command: Message) -> LoadPlan:
        entry = self._catalog.get(str(command["model"]))
        options = resolve_options(DEEPSPEED.name, DEEPSPEED.options, self._options, command["options"])
        context = self._planner.context(entry, DEEPSPEED, options, (), Task("Planning"))
        if shape_identity(context.checkpoint) != command["shapes"]:
            raise LoadError(f"Its {entry.name} has other tensors than rank 0's. Copy the same files to every machine.")
        check_writable(context.offload_home)
        plan = plan_deepspeed(replace(context, hardware=self._empty), (str(command["address"]), int(command["port"])))
        return plan.finished()


def _connect(launch: Launch, patience: int) -> Link:
    address = "127.0.0.1" if launch.ranks == launch.local_ranks else launch.address, control_port(launch)
    deadline = time.monotonic() + _WAITING_SECONDS
    while True:
        try:
            return Link(socket.create_connection(address, patience), patience)
        except OSError as error:
            if time.monotonic() > deadline:
                raise LoadstoneError(
                    f"Rank 0 does not answer at {address[0]}, port {address[1]} ({error}). Start it there, and let "
                    "this machine reach that port."
                ) from None
            time.sleep(0.3)


def find_launch(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """From the variables that `deepspeed` and `torchrun` set."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= environment.keys():
        return None
    try:
        rank, ranks, port = (int(environment.get(name, 29500)) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        local_rank = int(environment.get("LOCAL_RANK", 0))
        local_ranks = int(environment.get("LOCAL_WORLD_SIZE") or environment.get("LOCAL_SIZE") or local_rank + 1)
        if not (0 <= rank < ranks and 0 <= local_rank < local_ranks <= ranks):
            raise ValueError(f"rank {rank} of {ranks}")
    except ValueError as error:
        raise LoadstoneError(f"The launcher's RANK, WORLD_SIZE and other variables make no sense ({error}).") from None
    return Launch(rank, ranks, local_rank, local_ranks, environment["MASTER_ADDR"], port)
