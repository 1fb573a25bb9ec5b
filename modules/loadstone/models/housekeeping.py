"""What happens by itself: idle and hung models go, memory that is short is given back, and the warm worker starts."""

import logging
import math
import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

from loadstone.hardware import system_memory
from loadstone.models.model import Model
from loadstone.models.residency import ModelHost
from loadstone.process.warm_worker import WarmWorker
from loadstone.units import GIB

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0
_QUIET_ROUNDS = 10  # before the warm worker starts, as its imports would slow a reply
_VARIANT_SECONDS = 120  # long enough to read a comparison and try another
SHORT_OF_MEMORY = GIB


class Housekeeper:
    """`changing` is the lock that a load holds."""

    def __init__(
        self, host: ModelHost, warm_worker: WarmWorker, changing: threading.Lock, idle_seconds: float | None,
        stall_seconds: float, wants_warm_worker: Callable[[], bool],
    ) -> None:  # fmt: skip
        self._host, self._warm_worker, self._changing = host, warm_worker, changing
        self.idle_timeout, self._wants_warm_worker = idle_seconds, wants_warm_worker
        self._stall_seconds, self._stopped = stall_seconds, threading.Event()
        self._quiet_rounds = 0
        self.kept_alive = WeakKeyDictionary[Model, float]()  # a model's own seconds, in the place of the timeout

    def patience(self, model: Model) -> float:
        """For how many seconds it may be idle."""
        usual = _VARIANT_SECONDS if model.load_plan.is_variant else self.idle_timeout or math.inf
        return self.kept_alive.get(model, usual)

    def start(self) -> None:
        threading.Thread(target=self._run, name="housekeeping", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def tidy(self, free_memory: int) -> None:
        host = self._host
        running = [model for model in host.residents if model.pids]
        for model in running:
            if host.idle_seconds(model) > self.patience(model):
                self._retire(model, "it was idle")
        if free_memory < SHORT_OF_MEMORY:
            if unused := [model for model in running if model is not host.current and host.idle_seconds(model)]:
                self._retire(unused[-1], "memory is short")
            else:
                self._warm_worker.dismiss()
        quiet = all(host.idle_seconds(model) > _ROUND_SECONDS for model in host.residents)
        self._quiet_rounds = self._quiet_rounds + 1 if quiet else 0

    def _run(self) -> None:
        while not self._stopped.wait(_ROUND_SECONDS):
            for model in self._host.residents:  # without the lock, as a load may be waiting for that very model
                if model.pids:
                    model.end_if_hung(self._stall_seconds)
            if not self._changing.acquire(blocking=False):
                self._quiet_rounds = 0
                continue
            try:
                self.tidy(system_memory()[1])
            finally:
                self._changing.release()
            if self._quiet_rounds == _QUIET_ROUNDS and self._wants_warm_worker():
                self._warm_worker.warm()

    def _retire(self, model: Model, why: str) -> None:
        if self._host.retire(model):
            log.info("Unloaded %s, as %s.", model.name, why)
