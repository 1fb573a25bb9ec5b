"""Loads, unloads and switches models by name."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import cast

from loadstone.catalog.scan import Catalog
from loadstone.engine.host import Fallback, Lease, ModelHost
from loadstone.engine.model import Model, Route
from loadstone.engine.ranks.cluster import Cluster
from loadstone.engine.scratch import clear_abandoned
from loadstone.engine.spare import Spare
from loadstone.errors import CancelledError, ForbiddenError, LoadError, NoModelError, NotFoundError, OutOfMemoryError
from loadstone.install.installer import Installer
from loadstone.loaders.adapters import ADAPTER_OPTIONS, plan_adapter
from loadstone.loaders.auto import AUTO
from loadstone.loaders.base import Job, Loader
from loadstone.loaders.housekeeping import Housekeeper
from loadstone.loaders.planner import Planner, stamp_of
from loadstone.loaders.remembered import Remembered
from loadstone.loaders.retry import as_second_try, tightened
from loadstone.people import OWNER, Person, acting, acting_as, require_admin
from loadstone.planning.residency import Tenant, who_stays
from loadstone.settings import Settings
from loadstone.tasks import Task
from loadstone.units import GIB

log = logging.getLogger(__name__)

# How long replies in progress may go on when someone asks for a switch. A switch on demand waits for them.
_GRACE_SECONDS = 3.0
_ROOM_FOR_THE_SPARE = GIB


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
        self.spare = Spare(enabled=settings.spare_worker)
        self._host, self._most_loaded = ModelHost(self.spare), settings.limits.loaded_models
        self._changing = threading.Lock()  # held for the whole of a load or an unload, planning included
        self._tasks: list[Task] = []
        self._listing = threading.Lock()  # guards changes to `_tasks`
        self._chosen: dict[Person, str] = {}  # by those who are no administrators
        times = settings.idle_seconds, settings.limits.stall_seconds
        self._housekeeper = Housekeeper(self._host, self.spare, self._changing, *times, self._uses_torch)
        self._housekeeper.start()

    @property
    def residents(self) -> list[Model]:
        """The most recently used first."""
        return self._host.residents

    @property
    def current(self) -> Model | None:
        """For the person who is acting."""
        return self._host.find(self._chosen.get(acting(), "")) or self._host.current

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
        if not (acting().is_admin or loader or options):
            return self.choose_resident(name)
        task = self._new_task(f"Loading {name}")
        with task.recording():
            return self.load_within(task, name, loader, options)

    def choose_resident(self, name: str) -> Model:
        """For someone who is no administrator, and for them alone."""
        entry, names = self.catalog.get(name), [model.name for model in self.residents]
        if (model := self._host.find(entry.name)) is None:
            others = f" Choose from {', '.join(names)}." if names else ""
            raise ForbiddenError(f"{entry.name} is not loaded, and only an administrator can load a model.{others}")
        self._chosen[acting()] = model.name
        return model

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
        job = self.planner.job(entry, loader, options, self.residents, Task("Planning"), preview=True)
        return self.planner.plan(loader, job)

    def reload(self, task: Task) -> Model:
        """Start the current model again, from its files as they are now."""
        if (model := self.current) is None:
            raise NoModelError
        return self.load_within(task, model.name, model.route.loader, afresh=True)

    def reconsider(self) -> None:
        """Move a model that `auto` placed to a faster runtime that has just become available."""

        def work(task: Task) -> None:
            with self._turn(task):
                slow = [one for one in self.residents if (one.route.loader, one.route.runtime) == ("auto", "torch")]
                self._host.unload([one.name for one in slow if one is not self.current], _GRACE_SECONDS)
                if (model := self.current) and model in slow and not model.asleep:
                    loader, job = self._job(task, model.name, "auto", {})
                    route = self.planner.plan(loader, job)
                    if route.runtime == model.route.runtime:
                        model.route = replace(model.route, reason=route.reason)
                    else:
                        self._switch(route, job, None)

        if self.current or self.loading:
            self.in_background("Moving to llama.cpp", work)

    def unload(self, name: str | None = None, *, everything: bool = False) -> None:
        """The current model, with no name. Returns when the memory is back."""
        require_admin("unload a model")
        with self._changing:
            named = [self.resident(name)] if name is not None else filter(None, [self.current])
            self._host.unload([model.name for model in (self.residents if everything else named)], _GRACE_SECONDS)
            if self.current is None:
                self.remembered.use(None)
            with self._listing:
                self._tasks = [task for task in self._tasks if task.running]

    def resident(self, name: str) -> Model:
        entry = self.catalog.find(name)
        if (model := self._host.find(name) or self._host.find(entry.name if entry else name)) is None:
            names = [model.name for model in self.residents]
            loaded = f" The loaded model{'s are' if names[1:] else ' is'} {', '.join(names)}." if names else ""
            raise NotFoundError(f"'{name}' is not loaded.{loaded}")
        return model

    def lease(self, name: str | None = None) -> Lease:
        """The named model, loaded on demand. For no name, or one that the catalog lacks, the current one."""
        if not acting().is_admin:
            return self._lease_resident(name)
        entry = None
        if name and not ((model := self.current) and model.name == name):
            entry = self.catalog.find(name)
            name = entry.name if entry else None
        if not name:
            self.wait_for_loads()
        model = self._host.find(name) if name else self.current
        if model and model.exhaustion:
            self._shrink(model)
        if not name and not (model and model.asleep):
            return self._host.lease()
        name = name or cast(Model, model).name
        if model and not model.asleep and (entry is None or model.route.stamp == stamp_of(entry)):
            with suppress(NoModelError):  # it has just made way for another
                return self._made_current(self._host.lease(name))
        task = self._new_task(f"Loading {name}")
        # The lease is taken within the turn, or another request's switch could come first.
        with task.recording(), self._turn(task):
            if (now := self._host.find(name)) is None or now is model or now.asleep:
                self._load(task, name, None, {}, None, afresh=False)
            return self._host.lease(name)

    def lease_as(self, name: str, loader_name: str) -> Lease:
        """For one reply of a comparison. The choice is not remembered."""
        with suppress(NoModelError):
            if (model := self._host.find(name)) and model.route.loader == loader_name and not model.failure:
                return self._host.lease(name)
        task = self._new_task(f"Loading {name}")
        with task.recording(), self._turn(task):
            return self._host.lease(self._start(*self._job(task, name, loader_name, {}), None).name)

    def return_to(self, model: Model) -> None:
        """Makes it the current model again, if that costs nothing."""
        if acting().is_admin and self._host.find(model.name) is model:
            self._host.choose(model)

    def free_unused(self, task: Task) -> None:
        """Before a job that brings a model of its own."""
        with self._turn(task):
            for model in self.residents:
                if model is not self.current:
                    self._host.retire(model)

    def job_beside(self, name: str, options: Mapping[str, object], task: Task) -> tuple[Loader, Job]:
        """For a second copy or another model, in the memory that the current one leaves."""
        entry = self.catalog.get(name)
        loader, remembered, _ = self.planner.choose(entry, None, {})
        if entry.kind == "remote":
            raise LoadError(f"{entry.name} is on another server, which takes no soft prompts. Choose a local model.")
        if loader.name == "deepspeed":  # its ranks are the current model's
            loader, remembered, _ = self.planner.choose(entry, AUTO.name, {})
        chosen = {**remembered, **{key: value for key, value in options.items() if isinstance(value, int | str)}}
        chosen.pop("draft_model", None)
        return loader, self.planner.job(entry, loader, chosen, self.residents, task, replacing=False)

    @contextmanager
    def borrow(self, name: str, task: Task) -> Iterator[Model]:
        """The named model for a short job. If it is not resident, it gets a worker of its own meanwhile."""
        name = self.catalog.get(name).name
        lease = None
        with suppress(NoModelError):
            lease = self._host.lease(name)
        if lease:
            with lease as model:
                yield model
            return
        self.free_unused(task)
        task.report(f"Starting {name}")
        with self.trial(self.planner.plan(*self.job_beside(name, {}, task)), task) as model:
            yield model

    def plan(self, name: str, loader_name: str | None, given: Mapping[str, object], task: Task) -> Route:
        """With its files prepared."""
        return self.planner.plan(*self._job(task, name, loader_name, given))

    @contextmanager
    def trial(self, route: Route, task: Task) -> Iterator[Model]:
        """A model that is neither kept nor remembered."""
        model = self._host.start(route, task)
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
        self._housekeeper.stop()
        self._host.close()
        self.spare.close()
        if self._cluster:
            self._cluster.dismiss()

    def _lease_resident(self, name: str | None) -> Lease:
        """One that is asleep, or has run out of memory, is started again as its administrator left it."""
        if not (is_named := bool(name and self.catalog.find(name))):
            self.wait_for_loads()
        if (model := self.choose_resident(str(name)) if is_named else self.current) is None:
            raise NoModelError("No model is loaded. Ask an administrator to load one.")
        if not (model.asleep or model.exhaustion):
            return self._host.lease(model.name)
        with acting_as(OWNER):
            before, lease = self.current, self.lease(model.name)
            self.return_to(before or lease.model)
            return lease

    def _uses_torch(self) -> bool:
        return any(entry.kind not in ("gguf", "remote") and not entry.problem for entry in self.catalog.scan())

    def _made_current(self, lease: Lease) -> Lease:
        if lease.model is not self.current:
            self._host.choose(lease.model)
            self.remembered.use(lease.model.name)
        return lease

    def _new_task(self, title: str) -> Task:
        require_admin("load a model")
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
        return loader, self.planner.job(entry, loader, options, self.residents, task)

    def _load(
        self, task: Task, name: str, loader_name: str | None, given: Mapping[str, object], grace: float | None,
        afresh: bool,
    ) -> Model:  # fmt: skip
        loader, job = self._job(task, name, loader_name, given)
        model = self._host.find(job.entry.name)
        if model is None or afresh or not _is_running(model, job):
            model = self._start(loader, job, grace)
        elif model.route.options != job.options:
            adapter = plan_adapter(job, model.route.recipe)
            self._host.adapt(replace(model.route, options=job.options, adapter=adapter), task)
        self._host.choose(model)
        saved_loader = loader.name if loader_name else self.remembered.choice(model.name)[0]
        self.remembered.loaded(model.name, saved_loader, self.planner.choose(job.entry, loader_name, given)[2])
        return model

    def _start(self, loader: Loader, job: Job, grace: float | None) -> Model:
        def fallback(route: Route, error: LoadError) -> Route | None:
            loader.on_failure(error)
            if isinstance(error, OutOfMemoryError):
                return self._smaller(loader, job, route, error)
            if loader.name == "auto" and route.runtime == "ggml" and job.entry.kind != "gguf":
                failed = {**job.unavailable, "ggml": f"llama.cpp could not start it: {error}"}
                return self.planner.plan(loader, replace(job, unavailable=failed))
            return None

        return self._switch(self.planner.plan(loader, job), job, grace, fallback)

    def _shrink(self, model: Model) -> None:
        """For a model that ran out of memory during a reply. With no smaller plan, it starts again as it was."""
        task = self._new_task(f"Loading {model.name}")
        with task.recording(), self._turn(task):
            if self._host.find(model.name) is model and model.exhaustion and not model.route.second_try:
                loader, job = self._job(task, model.name, model.route.loader, {})
                try:
                    route = self._smaller(loader, job, model.route, model.exhaustion)
                except OutOfMemoryError:
                    return
                self._switch(route, job, 0)

    def _switch(self, route: Route, job: Job, grace: float | None, fallback: Fallback = lambda *_: None) -> Model:
        residents, ram = self.residents, route.memory.at("cpu")
        working = [_tenant(model.route) for model in residents if not (model.failure or route.second_try)]
        staying = who_stays(_tenant(route), working, job.hardware, self._most_loaded)
        if ram.total and job.hardware.free_memory - ram.total - route.memory.program < _ROOM_FOR_THE_SPARE:
            self.spare.dismiss()
            route = replace(route, from_spare=False)
        leaving = [model.name for model in residents if model.name not in staying]
        model = self._host.switch(route, leaving, job.task, grace, fallback)
        facts = f"{route.summary}, on {model.runtime.device}, {model.runtime.context_length:,} tokens of context."
        log.info("Loaded %s: %s", model.name, " ".join(filter(None, (facts, route.reason, *model.notes))))
        return model

    def _smaller(self, loader: Loader, job: Job, failed: Route, error: OutOfMemoryError) -> Route:
        cure = "Close other programs, or choose a smaller model or context_length."
        if failed.second_try:
            raise OutOfMemoryError(f"{error} That was with a second, smaller plan. {cure}")
        job.task.report("Memory ran out. Planning a smaller load")
        try:
            route = self.planner.plan(loader, tightened(job, failed, error))
        except LoadError:
            route = None
        if route is None or route.memory.overdrawn:
            raise OutOfMemoryError(f"{error} The {loader.name} loader has no smaller plan with these options. {cure}")
        return as_second_try(route, failed)


def _tenant(route: Route) -> Tenant:
    return Tenant(route.model_name, route.memory, route.tuning.parking_bytes, bool(route.scratch))


def _is_running(model: Model, job: Job) -> bool:
    """Whether the model is what the job asks for, but for its adapter."""
    route = model.route
    changed = {name for name in (*route.options, *job.options) if route.options.get(name) != job.options.get(name)}
    same = (route.stamp, route.loader, model.failure) == (stamp_of(job.entry), job.loader, None)
    return same and changed <= {*ADAPTER_OPTIONS}
