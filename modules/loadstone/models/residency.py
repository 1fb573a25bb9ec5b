"""Keeps the resident models: leases on them, and switches that can be undone."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from loadstone.errors import CancelledError, LoadError, LoadstoneError, NoModelError, OutOfMemoryError, WorkerError
from loadstone.models.local import LocalModel
from loadstone.models.model import LoadPlan, Model, RemoteConfig
from loadstone.models.remote.model import RemoteModel
from loadstone.process.warm_worker import WarmWorker
from loadstone.tasks import Task

_HUNG_SECONDS = 60


Fallback = Callable[[LoadPlan, LoadError], LoadPlan | None]  # what to try after that route has failed so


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
        self._closed = False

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
        return (
            RemoteModel(load_plan)
            if isinstance(load_plan.runtime_config, RemoteConfig)
            else LocalModel(load_plan, self._warm_worker, task)
        )

    def lease(self, name: str) -> Lease:
        """Waits out a change, and starts a worker that has died again."""
        lease = self._take(name)
        if (model := lease.model).responds(_HUNG_SECONDS):
            return lease
        lease.release()
        with self._change([model.key]):
            if self.find(model.key) is model and not (self._closed or model.asleep):
                self._stop([model], WorkerError("The model process stopped answering, and was started again."))
                self._keep(self.start(model.load_plan))
        return self._take(name)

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

    def switch(
        self, load_plan: LoadPlan, leaving: Collection[str], task: Task, grace: float | None, fallback: Fallback
    ) -> Model:
        """Replies of those that leave get `grace` seconds to finish, or as long as they need if it is None."""
        with self._change([load_plan.key, *leaving]) as names:
            old, reason = self.current, CancelledError(f"The reply was cut short to load {load_plan.model_name}.")
            self._remove(names, grace, task, reason)
            task.report("Starting the model")
            try:
                model = self._start_somehow(load_plan, task, fallback, lambda: self._remove_all(grace, task, reason))
            except LoadstoneError as error:
                if old is None or self.current is old or old.oom or old.asleep or self._closed:
                    raise
                task.report(f"Bringing back {old.name}")
                outcome = self._restore(old.load_plan)
                if isinstance(error, CancelledError):
                    raise
                raise LoadError(f"{error} {outcome}") from error
            self._keep(model)
            self.choose(model)
            return model

    def start_aside(
        self, load_plan: LoadPlan, leaving: Collection[str], chosen: Collection[str], task: Task, fallback: Fallback
    ) -> Model:
        """As `switch`, but the current model stays so. It, and those that are `chosen`, leave only to sleep."""

        def make_room(keys: Collection[str]) -> None:
            with self._changed:
                changing.update(keys)
            models = [model for model in self.residents if model.key in keys]
            self._drain(models, None, task)
            reason = CancelledError(f"The model has made room for {load_plan.model_name}.")
            for model in models:
                if model is self.current or model.key in chosen:
                    model.asleep = True
                    model.close(reason)
                else:
                    self._stop([model], reason)

        with self._change(()) as changing:
            make_room([load_plan.key, *leaving])
            task.report("Starting the model")
            self._keep(model := self._start_somehow(load_plan, task, fallback, lambda: make_room([*self._models])))
            return model

    def adapt(self, load_plan: LoadPlan, task: Task) -> None:
        """Change a model's adapter. Replies in progress end first, with the one that they began with."""
        with self._change([load_plan.key]):
            if model := self.find(load_plan.key):
                self._drain([model], None, task)
                model.adapt(load_plan)

    def unload(self, names: Collection[str], grace: float) -> None:
        with self._change(names):
            self._remove(names, grace, None, CancelledError("The reply was cut short to unload the model."))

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
        self._closed = True
        for model in self.residents:
            model.close(CancelledError("The reply was cut short because Loadstone was shut down."))

    def _start_somehow(
        self, load_plan: LoadPlan, task: Task, fallback: Fallback, make_room: Callable[[], None]
    ) -> Model:
        while True:
            try:
                return self.start(load_plan, task)
            except LoadError as error:
                if isinstance(error, OutOfMemoryError) and any(model.pids for model in self.residents):
                    make_room()
                elif self._closed or (other := fallback(load_plan, error)) is None:
                    raise
                else:
                    load_plan = other

    def _take(self, name: str) -> Lease:
        with self._changed:
            self._changed.wait_for(lambda: name not in (self._changing or ()))
            if (model := self.find(name)) is None or model.asleep:
                raise NoModelError
            self._leases.add(lease := Lease(self, model))
            return lease

    @contextmanager
    def _change(self, names: Collection[str]) -> Iterator[set[str]]:
        with self._changed:
            self._changed.wait_for(lambda: self._changing is None)
            self._changing = changing = set(names)
        try:
            yield changing
        finally:
            with self._changed:
                self._changing = None
                self._changed.notify_all()

    def _is_leased(self, models: Collection[Model]) -> bool:
        return any(lease.model in models for lease in self._leases)

    def _keep(self, model: Model) -> None:
        with self._changed:
            self._models[model.key], self._used[model.key] = model, time.monotonic()

    def _remove_all(self, grace: float | None, task: Task, reason: LoadstoneError) -> None:
        with self._changed:
            assert self._changing is not None
            self._changing |= (names := set(self._models))
        self._remove(names, grace, task, reason)

    def _remove(self, names: Collection[str], grace: float | None, task: Task | None, reason: LoadstoneError) -> None:
        models = [model for model in self.residents if model.key in names]
        self._drain(models, grace, task)
        self._stop(models, reason)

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
