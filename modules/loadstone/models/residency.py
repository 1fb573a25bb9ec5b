"""Keeps the resident models: leases on them, and switches that can be undone."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from loadstone.errors import CancelledError, LoadError, LoadstoneError, NoModelError, WorkerError
from loadstone.models.encoder import EncoderModel
from loadstone.models.local import LocalModel
from loadstone.models.model import Model
from loadstone.models.plan import LoadPlan, RemoteConfig
from loadstone.models.remote.model import RemoteModel
from loadstone.process.warm_worker import WarmWorker
from loadstone.tasks import Task

_HUNG_SECONDS = 60


class Switch(NamedTuple):
    """The steps of a switch that is under way. Either may be taken again after a start has failed."""

    evict: Callable[[Collection[str]], None]
    start: Callable[[LoadPlan], Model]


class Lease:
    """While it is held, its model stays. Releasing it twice is harmless."""

    def __init__(self, host: "ModelHost", model: Model) -> None:
        self._host, self.model = host, model

    @property
    def is_wanted_back(self) -> bool:
        """A switch or an unload is waiting for it."""
        return self._host.is_changing(self.model)

    def release(self) -> None:
        self._host.release(self)

    def __enter__(self) -> Model:
        return self.model

    def __exit__(self, *_: object) -> None:
        self.release()


class ModelHost:
    """One change happens at a time. Models that it does not touch go on answering meanwhile."""

    def __init__(self, warm_worker: WarmWorker) -> None:
        self._warm_worker = warm_worker
        self._changed = threading.Condition()  # guards all that follows; never held during slow work
        self._models: dict[str, Model] = {}
        self._current: str | None = None
        self._changing: set[str] | None = None
        self._leases: set[Lease] = set()
        self._used: dict[str, float] = {}
        self.is_closed = False

    @property
    def current(self) -> Model | None:
        return self._models.get(self._current or "")

    @property
    def residents(self) -> list[Model]:
        """The most recently used first. One that is in use counts as used now."""
        with self._changed:
            return sorted(self._models.values(), key=self.idle_seconds)

    def idle_seconds(self, model: Model) -> float:
        with self._changed:
            return 0.0 if self._is_leased([model]) else time.monotonic() - self._used.get(model.key, 0)

    def is_changing(self, model: Model) -> bool:
        return model.key in (self._changing or ())

    def find(self, name: str) -> Model | None:
        return self._models.get(name)

    def start(self, load_plan: LoadPlan, task: Task | None = None) -> Model:
        """A model that is not kept here."""
        if isinstance(load_plan.runtime_config, RemoteConfig):
            return RemoteModel(load_plan)
        return (EncoderModel if load_plan.recipe else LocalModel)(load_plan, self._warm_worker, task)

    def lease(self, name: str, cancelled: threading.Event | None = None) -> Lease:
        """Waits out a change, and starts a worker that has died again."""
        lease = self._take(name, cancelled)
        if (model := lease.model).responds(_HUNG_SECONDS):
            return lease
        lease.release()
        with self._change([model.key], cancelled):
            if self.find(model.key) is model and not (self.is_closed or model.asleep):
                self._stop([model], WorkerError("The model process stopped answering, and was started again."))
                self._keep(self.start(model.load_plan))
        return self._take(name, cancelled)

    def release(self, lease: Lease) -> None:
        with self._changed:
            if lease in self._leases:
                self._leases.remove(lease)
                self._used[lease.model.key] = time.monotonic()
                self._changed.notify_all()

    def choose(self, model: Model) -> None:
        """Makes a resident model the current one."""
        with self._changed:
            self._current, self._used[model.key] = model.key, time.monotonic()

    @contextmanager
    def switching(
        self, plan: LoadPlan, task: Task, grace: float | None, sleepers: Collection[str] | None
    ) -> Iterator[Switch]:
        """Replies of the models that leave get `grace` seconds to finish, or as long as they need if it is None.

        With no `sleepers`, the new model becomes the current one, and if it fails, the old one is brought back. With
        them, the current model stays so: it and they leave only to sleep, until their next request.
        """

        def evict(keys: Collection[str]) -> None:
            with self._changed:
                changing.update(keys)
            models = [model for model in self.residents if model.key in keys]
            self._drain(models, grace, task)
            reason = CancelledError(f"The reply was cut short to load {plan.model_name}.")
            for model in models:
                if sleepers is not None and (model is self.current or model.key in sleepers):
                    model.asleep = True
                    model.close(reason)
                else:
                    self._stop([model], reason)

        def start(attempt: LoadPlan) -> Model:
            task.report("Starting the model")
            self._keep(model := self.start(attempt, task))
            if sleepers is None:
                self.choose(model)
            return model

        with self._change([plan.key]) as changing:
            old = self.current
            try:
                yield Switch(evict, start)
            except LoadstoneError as error:
                if old is None or self.current is old or old.oom or old.asleep or self.is_closed:
                    raise
                task.report(f"Bringing back {old.name}")
                outcome = self._restore(old.load_plan)
                if isinstance(error, CancelledError):
                    raise
                raise LoadError(f"{error} {outcome}") from error

    def adapt(self, load_plan: LoadPlan, task: Task) -> None:
        """Change a model's adapter. Replies in progress end first, with the one that they began with."""
        with self._change([load_plan.key]):
            if model := self.find(load_plan.key):
                self._drain([model], None, task)
                model.adapt(load_plan)

    def unload(self, names: Collection[str], grace: float) -> None:
        with self._change(names):
            models = [model for model in self.residents if model.key in names]
            self._drain(models, grace, None)
            self._stop(models, CancelledError("The reply was cut short to unload the model."))

    def retire(self, model: Model) -> bool:
        """Frees its memory, unless it is in use. The current model keeps its place, asleep."""
        with self._change([model.key]):
            with self._changed:
                if self._is_leased([model]) or self.find(model.key) is not model:
                    return False
                if not (asleep := model is self.current):
                    del self._models[model.key]
            model.asleep = asleep
            model.close(CancelledError(f"{model.name} was not in use, and has been unloaded."))
            return True

    def close(self) -> None:
        self.is_closed = True
        for model in self.residents:
            model.close(CancelledError("The reply was cut short because Loadstone was shut down."))

    def _take(self, name: str, cancelled: threading.Event | None) -> Lease:
        with self._changed:
            self._wait_for(lambda: name not in (self._changing or ()), cancelled)
            if (model := self.find(name)) is None or model.asleep:
                raise NoModelError
            self._leases.add(lease := Lease(self, model))
            return lease

    @contextmanager
    def _change(self, names: Collection[str], cancelled: threading.Event | None = None) -> Iterator[set[str]]:
        with self._changed:
            self._wait_for(lambda: self._changing is None, cancelled)
            self._changing = changing = set(names)
        try:
            yield changing
        finally:
            with self._changed:
                self._changing = None
                self._changed.notify_all()

    def _wait_for(self, condition: Callable[[], bool], cancelled: threading.Event | None) -> None:
        while not self._changed.wait_for(condition, 0.1 if cancelled else None):
            if cancelled and cancelled.is_set():
                raise CancelledError("The wait for the model was cancelled.")

    def _is_leased(self, models: Collection[Model]) -> bool:
        return any(lease.model in models for lease in self._leases)

    def _keep(self, model: Model) -> None:
        with self._changed:
            self._models[model.key], self._used[model.key] = model, time.monotonic()

    def _drain(self, models: Collection[Model], grace: float | None, task: Task | None) -> None:
        waited, step = 0.0, 0.1
        with self._changed:
            while self._is_leased(models) and (grace is None or waited < grace):
                if task:
                    task.raise_if_cancelled()
                    task.report("Waiting for replies in progress")
                self._changed.wait_for(lambda: not self._is_leased(models), step)
                waited += step

    def _stop(self, models: Collection[Model], reason: LoadstoneError) -> None:
        for model in models:
            with self._changed:
                del self._models[model.key]
                self._leases = {lease for lease in self._leases if lease.model is not model}
            model.close(reason)

    def _restore(self, load_plan: LoadPlan) -> str:
        try:
            self._keep(self.start(load_plan))
        except LoadstoneError as error:
            return f"{load_plan.model_name} could not be brought back either: {error}"
        return f"{load_plan.model_name} is loaded again."
