"""The ranks that a launcher has started, as rank 0's server sees them. They last through every switch of model."""

import logging
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from loadstone import __version__
from loadstone.errors import LoadError, LoadstoneError, WorkerError
from loadstone.process.ranks.group import OnFailure, StartRanks
from loadstone.process.ranks.link import Link, Message, control_port
from loadstone.settings import Launch, limit_hint
from loadstone.tasks import Task

log = logging.getLogger(__name__)

_JOINING_FACTOR = 6  # times the patience. Launchers are started by hand, one machine after another


class Cluster:
    """It is also the rank group of whichever model it runs. Only the thread that changes the model gives orders."""

    pids: Sequence[int] = ()

    def __init__(self, launch: Launch, patience: int) -> None:
        self._launch, self._patience = launch, patience
        self._changed = threading.Condition()  # guards `_links`, `_answers` and `_lost`
        self._links: dict[int, Link] = {}
        self._answers: dict[int, Message] = {}
        self._lost: set[int] = set()
        self._number = 0  # of the last order
        self._on_failure: OnFailure | None = None
        try:
            host = "127.0.0.1" if launch.ranks == launch.local_ranks else ""
            self._listener = socket.create_server((host, control_port(launch)))
        except (OSError, OverflowError) as error:
            raise LoadstoneError(
                f"The ranks meet on port {control_port(launch)}, which cannot be used ({error}). Give the launcher "
                "another --master_port."
            ) from None
        threading.Thread(target=self._accept, daemon=True).start()

    def gather(self, task: Task) -> str:
        """Waits for every rank, and returns the address at which all of them reach this machine."""
        deadline = time.monotonic() + _JOINING_FACTOR * self._patience
        with self._changed:
            while missing := self._missing():
                task.raise_if_cancelled()
                task.report(f"Waiting for rank {missing[0]}")
                if self._lost & {*missing} or time.monotonic() > deadline:
                    raise LoadError(self._absence(missing[0]))
                self._changed.wait(0.2)
            return min((link.own_address for link in self._links.values()), key=lambda own: own.startswith("127."))

    def prepare(self, order: Message, task: Task) -> StartRanks:
        """Each rank checks that it can carry out the order, while the current model still runs."""
        task.report("Asking the other ranks")
        for rank, answer in self._ask("check", order, task).items():
            if problem := answer.get("problem"):
                raise LoadError(f"Rank {rank} cannot load it: {problem}")
        return partial(self._start, order)

    def close(self) -> None:
        """Returns when the ranks' workers have ended."""
        self._on_failure = None
        self._ask("stop", {})

    def dismiss(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._on_failure = None
        for link in list(self._links.values()):
            link.send(do="leave")

    def _start(self, order: Message, on_failure: OnFailure) -> "Cluster":
        with self._changed:
            if missing := self._missing():
                raise LoadError(self._absence(missing[0]))
            self._on_failure = on_failure
            self._tell("start", order)
        return self

    def _tell(self, verb: str, order: Message) -> None:
        self._number, self._answers = self._number + 1, {}
        for link in self._links.values():
            link.send(do=verb, number=self._number, **order)

    def _ask(self, verb: str, order: Message, task: Task | None = None) -> dict[int, Message]:
        with self._changed:
            asked = dict(self._links)
            self._tell(verb, order)
            while any(self._links.get(rank) is link and rank not in self._answers for rank, link in asked.items()):
                if task:
                    task.raise_if_cancelled()
                self._changed.wait(0.2)
            return {rank: self._answers.get(rank, {"problem": "It has gone."}) for rank in sorted(asked)}

    def _missing(self) -> list[int]:
        return [rank for rank in range(1, self._launch.ranks) if rank not in self._links]

    def _absence(self, rank: int) -> str:
        if rank in self._lost:
            return f"Rank {rank} has stopped, or cannot be reached. Start the launcher again on every machine."
        return (
            f"Rank {rank} has not joined. Start the launcher on every machine, and let them reach port "
            f"{control_port(self._launch)} of this one. {limit_hint('rank_seconds')}"
        )

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                link = Link(self._listener.accept()[0], self._patience)
                threading.Thread(target=self._attend, args=(link,), daemon=True).start()

    def _attend(self, link: Link) -> None:
        if (rank := self._admit(link, link.receive() or {})) is None:
            link.close()
            return
        while message := link.receive():
            if "failure" in message:
                self._fail(f"On rank {rank}: {message['failure']}")
            with self._changed:
                if message.get("number") == self._number:
                    self._answers[rank] = message
                    self._changed.notify_all()
        with self._changed:
            del self._links[rank]
            self._lost.add(rank)
            self._changed.notify_all()
        self._fail(self._absence(rank))

    def _admit(self, link: Link, hello: Message) -> int | None:
        with self._changed:
            if (rank := hello.get("rank")) not in self._missing() or hello.get("ranks") != self._launch.ranks:
                link.send(do="leave", problem="Rank 0 has no place for it. Check the launcher's numbers of nodes.")
            elif hello.get("version") != __version__:
                link.send(do="leave", problem=f"Rank 0 runs Loadstone {__version__}. Use that on every machine.")
            else:
                assert rank is not None
                self._links[rank] = link
                self._lost.discard(rank)
                self._changed.notify_all()
                log.info("Rank %d has joined.", rank)
                return int(rank)
        return None

    def _fail(self, message: str) -> None:
        if on_failure := self._on_failure:
            on_failure(WorkerError(message))
