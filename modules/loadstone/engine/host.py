"""Keeps the resident model: leases on it, and switches that can be undone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from loadstone.engine.local import LocalModel
from loadstone.engine.model import Model, RemoteRecipe, Route
from loadstone.engine.remote.model import RemoteModel
from loadstone.errors import CancelledError, LoadError, LoadstoneError, NoModelError, WorkerError
from loadstone.tasks import Task

_HUNG_SECONDS = 60


Fallback = Callable[[Route, LoadError], Route | None]  # what to try after that route has failed so


def start_model(route: Route, task: Task | None = None) -> Model:
    return RemoteModel(route) if isinstance(route.recipe, RemoteRecipe) else LocalModel(route, task)


class Lease:
    """While it is held, a switch waits. Releasing it twice is harmless."""

    def __init__(self, host: "ModelHost", model: Model) -> None:
        self._host, self.model = host, model

    def release(self) -> None:
        self._host.release(self)

    def __enter__(self) -> Model:
        return self.model

    def __exit__(self, *_: object) -> None:
        self.release()


class ModelHost:
    def __init__(self) -> None:
        self.current: Model | None = None  # written only by the thread that has set `_changing`
        self._changed = threading.Condition()  # guards `_changing` and `_leases`; never held during slow work
        self._changing = False
        self._closed = False
        self._leases: set[Lease] = set()

    def lease(self) -> Lease:
        """Waits out a switch, and starts a worker that has died again."""
        lease = self._take()
        if lease.model.responds(_HUNG_SECONDS):
            return lease
        lease.release()
        with self._change():
            if self.current is lease.model and not self._closed:
                self._stop(WorkerError("The model process stopped answering, and was started again."))
                self.current = start_model(lease.model.route)
        return self._take()

    def release(self, lease: Lease) -> None:
        with self._changed:
            self._leases.discard(lease)
            self._changed.notify_all()

    def switch(self, route: Route, task: Task, grace: float | None, fallback: Fallback = lambda *_: None) -> Model:
        """Replies get `grace` seconds to finish, or as long as they need if it is None."""
        with self._change():
            old = self.current
            self._drain(grace, task)
            self._stop(CancelledError(f"The reply was cut short to load {route.model_name}."))
            task.report("Starting the model")
            try:
                self.current = self._start(route, task, fallback)
            except LoadstoneError as error:
                if old is None or old.exhaustion or self._closed:
                    raise
                task.report(f"Bringing back {old.name}")
                outcome = self._restore(old.route)
                if isinstance(error, CancelledError):
                    raise
                raise LoadError(f"{error} {outcome}") from error
            return self.current

    def adapt(self, route: Route, task: Task) -> None:
        """Change the current model's adapter. Replies in progress end first, with the one that they began with."""
        with self._change():
            self._drain(None, task)
            if self.current:
                self.current.adapt(route)

    def unload(self, grace: float) -> None:
        with self._change():
            self._drain(grace, None)
            self._stop(CancelledError("The reply was cut short to unload the model."))

    def close(self) -> None:
        self._closed = True
        if model := self.current:
            model.close(CancelledError("The reply was cut short because Loadstone was shut down."))

    def _start(self, route: Route, task: Task, fallback: Fallback) -> Model:
        try:
            return start_model(route, task)
        except LoadError as error:
            if self._closed or (other := fallback(route, error)) is None:
                raise
        return self._start(other, task, fallback)

    def _take(self) -> Lease:
        with self._changed:
            self._changed.wait_for(lambda: not self._changing)
            if self.current is None:
                raise NoModelError
            lease = Lease(self, self.current)
            self._leases.add(lease)
            return lease

    @contextmanager
    def _change(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._changing)
            self._changing = True
        try:
            yield
        finally:
            with self._changed:
                self._changing = False
                self._changed.notify_all()

    def _drain(self, grace: float | None, task: Task | None) -> None:
        waited, step = 0.0, 0.1
        with self._changed:
            while self._leases and (grace is None or waited < grace):
                if task:
                    task.raise_if_cancelled()
                    task.report("Waiting for replies in progress")
                self._changed.wait_for(lambda: not self._leases, step)
                waited += step

    def _stop(self, reason: LoadstoneError) -> None:
        model, self.current = self.current, None
        if model:
            model.close(reason)
        with self._changed:
            self._leases.clear()

    def _restore(self, route: Route) -> str:
        try:
            self.current = start_model(route)
        except LoadstoneError as error:
            return f"{route.model_name} could not be brought back either: {error}"
        return f"{route.model_name} is loaded again."
