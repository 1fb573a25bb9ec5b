"""Loads, unloads and switches models by name."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from loadstone.catalog.scan import Catalog
from loadstone.engine.host import Fallback, Lease, ModelHost, start_model
from loadstone.engine.model import Model, Route
from loadstone.engine.ranks.cluster import Cluster
from loadstone.engine.scratch import check_writable, clear_abandoned
from loadstone.errors import CancelledError, LoadError, NoModelError, NotFoundError, OutOfMemoryError
from loadstone.install.installer import Installer
from loadstone.loaders.adapters import ADAPTER_OPTIONS, plan_adapter
from loadstone.loaders.auto import AUTO
from loadstone.loaders.base import Job, Loader
from loadstone.loaders.planner import Planner
from loadstone.loaders.remembered import Remembered
from loadstone.loaders.retry import as_second_try, tightened
from loadstone.settings import Settings
from loadstone.tasks import Task

log = logging.getLogger(__name__)

# How long replies in progress may go on when someone asks for a switch. A switch on demand waits for them.
_GRACE_SECONDS = 3.0


class ModelManager:
    def __init__(self, settings: Settings, catalog: Catalog, installer: Installer) -> None:
        self.remembered = Remembered(settings.data_dir / "models.json")
        launch = settings.launch
        self._cluster = Cluster(launch, settings.limits.rank_seconds) if launch and launch.ranks > 1 else None
        self.planner = Planner(settings, catalog, installer, self.remembered, self._cluster)
        for home in {settings.cache_dir / "offload", settings.disk_cache_dir, settings.nvme_offload_dir}:
            if home:
                clear_abandoned(home)
        self.catalog = catalog
        self._host = ModelHost()
        self._changing = threading.Lock()  # held for the whole of a load or an unload, planning included
        self._tasks: list[Task] = []
        self._listing = threading.Lock()  # guards changes to `_tasks`

    @property
    def current(self) -> Model | None:
        return self._host.current

    @property
    def task(self) -> Task | None:
        """The load that is running, or else the last one."""
        tasks = self._tasks
        return next((task for task in tasks if task.running), tasks[-1] if tasks else None)

    @property
    def loading(self) -> bool:
        return any(task.running for task in self._tasks)

    def load(self, name: str, loader: str | None = None, options: Mapping[str, object] | None = None) -> Model:
        """Whatever is not given is as it was the last time that this model was loaded."""
        task = self._new_task(f"Loading {name}")
        with task.recording():
            return self.load_within(task, name, loader, options)

    def in_background(self, title: str, work: Callable[[Task], object]) -> Task:
        """Replies that are asked for meanwhile wait for it."""
        return self._new_task(title).start(work)

    def load_within(
        self,
        task: Task,
        name: str,
        loader: str | None = None,
        options: Mapping[str, object] | None = None,
        *,
        afresh: bool = False,
    ) -> Model:
        with self._turn(task):
            return self._load(task, name, loader, options or {}, _GRACE_SECONDS, afresh)

    def preview(self, name: str, loader_name: str | None, given: Mapping[str, object]) -> Route:
        """What a load would do now. Nothing is written, fetched or started."""
        entry = self.catalog.get(name)
        loader, options, _ = self.planner.choose(entry, loader_name, given)
        return loader.plan(self.planner.job(entry, loader, options, self.current, Task("Planning"), preview=True))

    def reload(self, task: Task) -> Model:
        """Start the current model again, from its files as they are now."""
        if (model := self.current) is None:
            raise NoModelError
        return self.load_within(task, model.name, model.route.loader, afresh=True)

    def reconsider(self) -> None:
        """Move a model that `auto` placed to a faster runtime that has just become available."""

        def work(task: Task) -> None:
            with self._turn(task):
                if (model := self.current) and model.route.loader == "auto" and model.route.runtime == "torch":
                    loader, job = self._job(task, model.name, "auto", {})
                    route = _plan(loader, job)
                    if route.runtime == model.route.runtime:
                        model.route = replace(model.route, reason=route.reason)
                    else:
                        self._switch(route, task, None)

        if self.current or self.loading:
            self.in_background("Moving to llama.cpp", work)

    def unload(self, name: str | None = None) -> None:
        """Returns when the memory is back."""
        with self._changing:
            if name is not None:
                self.resident(name)
            self._host.unload(_GRACE_SECONDS)
            self.remembered.unloaded()
            with self._listing:
                self._tasks = [task for task in self._tasks if task.running]

    def resident(self, name: str) -> Model:
        model, entry = self.current, self.catalog.find(name)
        if model is None or model.name not in (name, entry and entry.name):
            raise NotFoundError(f"'{name}' is not loaded." + (f" The loaded model is {model.name}." if model else ""))
        return model

    def lease(self, name: str | None = None) -> Lease:
        """The named model, loaded on demand. For no name, or one that the catalog lacks, the current one."""
        if name and not ((model := self.current) and model.name == name):
            entry = self.catalog.find(name)
            name = entry.name if entry else None
        if (model := self.current) and model.exhaustion and name in (None, "", model.name):
            self._shrink(model)
        if not name:
            self.wait_for_loads()
            return self._host.lease()
        if (model := self.current) and model.name == name:
            lease = self._host.lease()
            if lease.model.name == name:
                return lease
            lease.release()
        task = self._new_task(f"Loading {name}")
        # The lease is taken within the turn, or another request's switch could come first.
        with task.recording(), self._turn(task):
            if not ((model := self.current) and model.name == name):
                self._load(task, name, None, {}, None, afresh=False)
            return self._host.lease()

    def job_beside(self, name: str, options: Mapping[str, object], task: Task) -> tuple[Loader, Job]:
        """For a second copy or another model, in the memory that the current one leaves."""
        entry = self.catalog.get(name)
        loader, remembered, _ = self.planner.choose(entry, None, {})
        if entry.kind == "remote":
            raise LoadError(f"{entry.name} is on another server, which takes no soft prompts. Choose a local model.")
        if loader.name == "deepspeed":  # its ranks are the current model's
            loader, remembered, _ = self.planner.choose(entry, AUTO.name, {})
        chosen = {**remembered, **{key: value for key, value in options.items() if isinstance(value, int | str)}}
        return loader, self.planner.job(entry, loader, chosen, self.current, task, replacing=False)

    @contextmanager
    def borrow(self, name: str, task: Task) -> Iterator[Model]:
        """The named model for a short job. If it is not the current one, it gets a worker of its own meanwhile."""
        name = self.catalog.get(name).name
        if (current := self.current) and current.name == name:
            with self._host.lease() as model:
                if model.name == name:
                    yield model
                    return
        task.report(f"Starting {name}")
        model = start_model(_plan(*self.job_beside(name, {}, task)), task)
        try:
            yield model
        finally:
            model.close(CancelledError("The job has ended."))

    def wait_for_loads(self) -> None:
        for task in self._tasks:
            task.ended.wait()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._host.close()
        if self._cluster:
            self._cluster.dismiss()

    def _new_task(self, title: str) -> Task:
        task = Task(title)
        with self._listing:
            self._tasks = [*(other for other in self._tasks if other.running), task]
        return task

    @contextmanager
    def _turn(self, task: Task) -> Iterator[None]:
        while not self._changing.acquire(timeout=0.1):
            task.raise_if_cancelled()
        try:
            yield
        finally:
            self._changing.release()

    def _job(self, task: Task, name: str, loader_name: str | None, given: Mapping[str, object]) -> tuple[Loader, Job]:
        entry = self.catalog.get(name)
        loader, options, _ = self.planner.choose(entry, loader_name, given)
        return loader, self.planner.job(entry, loader, options, self.current, task)

    def _load(
        self, task: Task, name: str, loader_name: str | None, given: Mapping[str, object], grace: float | None,
        afresh: bool,
    ) -> Model:  # fmt: skip
        loader, job = self._job(task, name, loader_name, given)
        model = self.current
        if model is None or afresh or not _is_running(model, job):
            model = self._start(loader, job, grace)
        elif model.route.options != job.options:
            adapter = plan_adapter(job, model.route.recipe)
            self._host.adapt(replace(model.route, options=job.options, adapter=adapter), task)
        saved_loader = loader.name if loader_name else self.remembered.choice(model.name)[0]
        self.remembered.loaded(model.name, saved_loader, self.planner.choose(job.entry, loader_name, given)[2])
        return model

    def _start(self, loader: Loader, job: Job, grace: float | None) -> Model:
        def fallback(route: Route, error: LoadError) -> Route | None:
            if isinstance(error, OutOfMemoryError):
                return _smaller(loader, job, route, error)
            if loader.name == "auto" and route.runtime == "ggml" and job.entry.kind != "gguf":
                failed = {**job.unavailable, "ggml": f"llama.cpp could not start it: {error}"}
                return _plan(loader, replace(job, unavailable=failed))
            return None

        return self._switch(_plan(loader, job), job.task, grace, fallback)

    def _shrink(self, model: Model) -> None:
        """For a model that ran out of memory during a reply. With no smaller plan, it starts again as it was."""
        task = self._new_task(f"Loading {model.name}")
        with task.recording(), self._turn(task):
            if self.current is model and model.exhaustion and not model.route.second_try:
                loader, job = self._job(task, model.name, model.route.loader, {})
                try:
                    route = _smaller(loader, job, model.route, model.exhaustion)
                except OutOfMemoryError:
                    return
                self._switch(route, task, 0)

    def _switch(self, route: Route, task: Task, grace: float | None, fallback: Fallback = lambda *_: None) -> Model:
        model = self._host.switch(route, task, grace, fallback)
        facts = f"{route.summary}, on {model.runtime.device}, {model.runtime.context_length:,} tokens of context."
        log.info("Loaded %s: %s", model.name, " ".join(filter(None, (facts, route.reason, *model.notes))))
        return model


def _plan(loader: Loader, job: Job) -> Route:
    route = loader.plan(job)
    if route.scratch:
        check_writable(route.scratch.parent)
    return replace(route, adapter=plan_adapter(job, route.recipe) if route.runtime != "remote" else None)


def _smaller(loader: Loader, job: Job, failed: Route, error: OutOfMemoryError) -> Route:
    cure = "Close other programs, or choose a smaller model or context_length."
    if failed.second_try:
        raise OutOfMemoryError(f"{error} That was with a second, smaller plan. {cure}")
    job.task.report("Memory ran out. Planning a smaller load")
    try:
        route = _plan(loader, tightened(job, failed, error))
    except LoadError:
        route = None
    if route is None or route.memory.overdrawn:
        raise OutOfMemoryError(f"{error} The {loader.name} loader has no smaller plan with these options. {cure}")
    return as_second_try(route, failed)


def _is_running(model: Model, job: Job) -> bool:
    """Whether the model is what the job asks for, but for its adapter."""
    route = model.route
    changed = {name for name in (*route.options, *job.options) if route.options.get(name) != job.options.get(name)}
    return (model.name, route.loader, model.failure) == (job.entry.name, job.loader, None) and changed <= {
        *ADAPTER_OPTIONS
    }
