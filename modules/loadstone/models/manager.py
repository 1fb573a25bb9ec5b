"""Loads and evicts models. Who may do that, and which model each person has chosen, is in selection.py."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from weakref import WeakSet

from loadstone.errors import CancelledError, LoadError, NoModelError, OutOfMemoryError
from loadstone.install.installer import Installer
from loadstone.install.packages import TORCH
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.scan import Catalog
from loadstone.models.encoder import require_task
from loadstone.models.housekeeping import Housekeeper
from loadstone.models.loaders.adapters import ADAPTER_OPTIONS, is_replaced, prepare_adapter
from loadstone.models.loaders.auto import AUTO
from loadstone.models.loaders.base import LoadContext
from loadstone.models.loaders.gguf_source import lora_needs_torch
from loadstone.models.model import Model
from loadstone.models.plan import LoadPlan, variant_key
from loadstone.models.planner import Planner, fingerprint_of
from loadstone.models.remembered import Remembered
from loadstone.models.residency import Lease, ModelHost
from loadstone.models.starter import Starter
from loadstone.process.ranks.cluster import Cluster
from loadstone.process.scratch import clear_abandoned
from loadstone.process.warm_worker import WarmWorker
from loadstone.settings import Settings
from loadstone.tasks import Task

# How long replies in progress may go on when someone asks for a switch. A switch on demand waits for them.
_GRACE_SECONDS = 3.0


class ModelManager:
    def __init__(self, settings: Settings, catalog: Catalog, installer: Installer) -> None:
        self.catalog, self._settings, self._installer = catalog, settings, installer
        self.remembered = Remembered(settings.data_dir / "models.json")
        self.chosen: Collection[str] = ()  # people's own choices. Like the current one, they make room only by sleeping
        self.offered_encoders: set[str] = set()  # loaded, and not unloaded by hand. Anyone's request brings one back
        launch = settings.launch
        self._cluster = Cluster(launch, settings.limits.rank_seconds) if launch and launch.ranks > 1 else None
        self.planner = Planner(settings, catalog, installer, self.remembered, self._cluster)
        for home in {settings.cache_dir / "offload", settings.disk_cache_dir, settings.nvme_offload_dir}:
            if home:
                clear_abandoned(home)
        self.warm_worker = WarmWorker(enabled=settings.spare_worker)
        self._host = ModelHost(self.warm_worker)
        self._starter = Starter(self.planner, self._host, self.warm_worker)
        self._changing = threading.Lock()  # held for the whole of a load or an unload, planning included
        self._tasks: list[Task] = []
        self._aside = WeakSet[Task]()  # those that leave the current model as it is
        self._listing = threading.Lock()  # guards changes to `_tasks`
        times = settings.idle_seconds, settings.limits.stall_seconds
        self._housekeeper = Housekeeper(self._host, self.warm_worker, self._changing, *times, self._uses_torch)
        self._housekeeper.start()

    @property
    def residents(self) -> list[Model]:
        """The most recently used first."""
        return [model for model in self._host.residents if not model.load_plan.is_variant]

    @property
    def current(self) -> Model | None:
        """The one last loaded or asked for."""
        return self._host.current

    @property
    def task(self) -> Task | None:
        """The load that is running, or else the last one."""
        tasks = self._tasks
        return next((task for task in tasks if task.running), tasks[-1] if tasks else None)

    @property
    def loading(self) -> bool:
        """Whether another model may be about to become the current one."""
        return any(task.running and task not in self._aside for task in self._tasks)

    def set_idle_timeout(self, seconds: float | None) -> None:
        self._housekeeper.idle_timeout = seconds

    def keep_alive(self, model: Model, seconds: float | None) -> None:
        """For how long it may be idle before it is unloaded. None is as for any other model."""
        if seconds is None:
            self._housekeeper.kept_alive.pop(model, None)
        else:
            self._housekeeper.kept_alive[model] = seconds

    def expires_in(self, model: Model) -> float | None:
        """The seconds until it is unloaded for being idle. None is never."""
        left = self._housekeeper.patience(model) - self._host.idle_seconds(model)
        return max(0, left) if math.isfinite(left) else None

    def find(self, name: str) -> Model | None:
        return next((model for model in self.residents if model.name == name), None)

    def is_loaded(self, entry: ModelEntry) -> bool:
        """Whether these very files are in memory."""
        model = self.find(entry.name)
        return model is not None and not model.asleep and model.load_plan.fingerprint == fingerprint_of(entry)

    def load(self, name: str, loader: str | None = None, options: Mapping[str, object] | None = None) -> Model:
        """Whatever is not given is as it was the last time. A language model becomes the current one."""
        with self._new_turn(name) as task:
            return self._load(task, name, loader, options or {}, _GRACE_SECONDS)

    def in_background(self, title: str, work: Callable[[Task], object]) -> Task:
        """Replies that are asked for meanwhile wait for it."""
        return self._new_task(title).start(work)

    @contextmanager
    def aside(self, title: str, cancelled: threading.Event | None = None) -> Iterator[Task]:
        """Work that nobody's reply waits for. The page shows it as it shows a load."""
        task = self._new_task(title, cancelled, aside=True)
        with task.recording():
            yield task

    def load_within(
        self, task: Task, name: str, loader: str | None = None, options: Mapping[str, object] | None = None
    ) -> Model:
        with self._turn(task):
            return self._load(task, name, loader, options or {}, _GRACE_SECONDS)

    def reload(self, task: Task) -> Model:
        """Start the current model again, from its files as they are now."""
        with self._turn(task):
            if (model := self.current) is None:
                raise NoModelError
            return self._load(task, model.name, model.load_plan.loader, {}, _GRACE_SECONDS, afresh=True)

    def widen(self, name: str, loader_name: str | None, context_length: int) -> None:
        """Loads it with at least that context, which is not remembered. Replies in progress end first."""
        with self._new_turn(name) as task:
            self._require_writer(name)
            model = self.find(name)
            if model is None or model.asleep or model.runtime.context_length < context_length:
                context = self._context(task, name, loader_name, {"context_length": context_length})
                self._host.choose(self._starter.start(context, self.planner.prepare(context), None))
                self.remembered.use(name)

    def reconsider(self) -> None:
        """Move a model that `auto` placed to a faster runtime that has just become available."""

        def work(task: Task) -> None:
            with self._turn(task):
                slow = [one for one in self.residents if one.load_plan.loader == "auto"]
                slow = [one for one in slow if one.load_plan.runtime == "torch"]
                self._host.unload([one.key for one in slow if one is not self.current], _GRACE_SECONDS)
                if (model := self.current) and model in slow and not model.asleep:
                    plan = self.planner.prepare(context := self._context(task, model.name, "auto", {}))
                    if plan.runtime == model.load_plan.runtime:
                        model.load_plan = replace(model.load_plan, reason=plan.reason)
                    else:
                        self._starter.start(context, plan, None)

        if self.current or self.loading:
            self.in_background("Moving to llama.cpp", work)

    def unload(self, name: str | None = None, *, everything: bool = False) -> None:
        """The current model, with no name. Returns when the memory is back."""
        with self._changing:
            name = name or (self.current.name if self.current else None)
            keys = [model.key for model in self._host.residents if everything or model.name == name]
            self._host.unload(keys, _GRACE_SECONDS)
            self.offered_encoders = set() if everything else self.offered_encoders - {name}
            if self.current is None:
                self.remembered.use(None)
            with self._listing:
                self._tasks = [task for task in self._tasks if task.running]

    def lease(self, name: str | None = None, cancelled: threading.Event | None = None) -> Lease:
        """The named model, which is loaded if need be and becomes the current one. With no name, the current one.

        Setting `cancelled` ends any load, or the wait for one.
        """
        while name is None:
            self.wait_for_loads(cancelled)
            if (model := self.current) is None:
                raise NoModelError
            if lease := self.lease_resident(model, cancelled):
                return lease
        self._require_writer(name)
        if not ((model := self.find(name)) and (lease := self._lease_if_ready(model))):
            # The lease is taken within the turn, or another request's switch could come first.
            with self._new_turn(name, cancelled) as task:
                if (model := self.find(name)) is None or model.asleep or self._is_outdated(model):
                    model = self._load(task, name, None, {}, None)
                lease = self._host.lease(model.key)
        if lease.model is not self.current:
            self._host.choose(lease.model)
            self.remembered.use(lease.model.name)
        return lease

    def lease_encoder(self, name: str, cancelled: threading.Event | None = None, parent: Task | None = None) -> Lease:
        """An embedding or rerank model, which is loaded beside the others if need be."""
        if (model := self.find(name)) and (lease := self._lease_if_ready(model, cancelled)):
            return lease
        with self._new_turn(name, cancelled, aside=True, parent=parent) as task:
            if (model := self.find(name)) is None or self._is_outdated(model):
                model = self._load(task, name, None, {}, None)
            return self._host.lease(model.key)

    def is_wanted_back(self, name: str) -> bool:
        """Whether a switch or an unload is waiting for the leases on that model."""
        return any(model.name == name and self._host.is_changing(model) for model in self._host.residents)

    def lease_resident(self, model: Model, cancelled: threading.Event | None = None) -> Lease | None:
        """It is started again if need be, but not made the current one. None if it has gone meanwhile."""
        if lease := self._lease_if_ready(model):
            return lease
        if self._host.find(model.key) is not model:
            return None
        with self._new_turn(model.name, cancelled, aside=True) as task:
            if self._host.find(model.key) is not model:
                return None
            return self._start_aside(self._context(task, model.name, model.load_plan.loader, {}))

    def lease_as(self, name: str, loader_name: str, cancelled: threading.Event | None = None) -> Lease:
        """For one reply of a comparison. Which model and loader are in force stays as it is."""
        self._require_writer(name)
        if lease := self.lease_running(name, loader_name):
            return lease
        with self._new_turn(name, cancelled, aside=True) as task:
            if lease := self.lease_running(name, loader_name):
                return lease
            context = self._context(task, name, loader_name, {})
            resident = self.find(context.entry.name)
            in_force = resident.load_plan.loader if resident else self.planner.choose(context.entry).loader.name
            return self._start_aside(context, is_variant=context.loader != in_force)

    def lease_running(self, name: str, loader_name: str) -> Lease | None:
        """If it is running on that loader now."""
        for model in filter(None, map(self._host.find, (name, variant_key(name, loader_name)))):
            if model.load_plan.loader == loader_name and not model.failure:
                return self._lease_if_ready(model)
        return None

    def preview(self, name: str, loader_name: str | None, given: Mapping[str, object]) -> LoadPlan:
        """What a load would do now. Nothing is written, fetched or started."""
        entry = self.catalog.get(name)
        loader, options, _ = self.planner.choose(entry, loader_name, given)
        return self.planner.plan(self.planner.context(entry, loader, options, self._host.residents, None))

    def prepare(self, name: str, loader_name: str | None, given: Mapping[str, object], task: Task) -> LoadPlan:
        return self.planner.prepare(self._context(task, name, loader_name, given))

    def free_unused(self, task: Task) -> None:
        """Before a job that brings a model of its own."""
        with self._turn(task):
            for model in self._host.residents:
                if model is not self.current:
                    self._host.retire(model)

    def context_beside(self, name: str, options: Mapping[str, object], task: Task) -> LoadContext:
        """For a second copy or another model, in the memory that the current one leaves."""
        entry = self.catalog.get(name)
        if entry.kind == "remote":
            raise LoadError(f"{entry.name} is on another server, which takes no soft prompts. Choose a local model.")
        loader, remembered, _ = self.planner.choose(entry)
        if loader.name == "deepspeed":  # its ranks are the current model's
            loader, remembered, _ = self.planner.choose(entry, AUTO.name)
        chosen = {**remembered, **{key: value for key, value in options.items() if isinstance(value, int | str)}}
        chosen.pop("draft_model", None)
        return self.planner.context(entry, loader, chosen, self.residents, task, replacing=False)

    @contextmanager
    def borrow(self, name: str, task: Task) -> Iterator[Model]:
        """The named model for a short job. If it is not resident, it gets a worker of its own meanwhile."""
        self._require_writer(name := self.catalog.get(name).name)
        if (resident := self.find(name)) and (lease := self._lease_if_ready(resident)):
            with lease as model:
                yield model
            return
        self.free_unused(task)
        task.report(f"Starting {name}")
        with self.trial(self.planner.prepare(self.context_beside(name, {}, task)), task) as model:
            yield model

    @contextmanager
    def trial(self, plan: LoadPlan, task: Task) -> Iterator[Model]:
        """A model that is neither kept nor remembered."""
        model = self._host.start(plan, task)
        try:
            yield model
        finally:
            model.close(CancelledError("The job has ended."))

    def wait_for_loads(self, cancelled: threading.Event | None = None) -> None:
        """For those that may change the current model."""
        for task in self._tasks:
            while task not in self._aside and not task.ended.wait(0.1):
                if cancelled and cancelled.is_set():
                    raise CancelledError("The wait for the model was cancelled.")

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._housekeeper.stop()
        self._host.close()
        self.warm_worker.close()
        if self._cluster:
            self._cluster.dismiss()

    def _load(
        self,
        task: Task,
        name: str,
        loader_name: str | None,
        given: Mapping[str, object],
        grace: float | None,
        *,
        afresh: bool = False,
    ) -> Model:
        entry = self.catalog.get(name)
        if not (writes := entry.task == "generate"):
            with self._listing:
                self._aside.add(task)
        loader, options, to_remember = self.planner.choose(entry, loader_name, given)
        context, model = self.planner.context(entry, loader, options, self._host.residents, task), self.find(entry.name)
        if model is None or afresh or not _is_running(model, context):
            plan = self.planner.prepare(context)
            model = self._starter.start(context, plan, *((grace, None) if writes else (None, self.chosen)))
        elif model.load_plan.options != options or is_replaced(model.load_plan.adapter, self._settings.lora_dir):
            adapter = prepare_adapter(context, model.load_plan.runtime_config)
            self._host.adapt(replace(model.load_plan, options=options, adapter=adapter), task)
        if writes:
            self._host.choose(model)
        else:
            self.offered_encoders = {*self.offered_encoders, model.name}
        saved_loader = loader.name if loader_name else self.remembered.choice(model.name)[0]
        self.remembered.loaded(model.name, saved_loader, to_remember, is_current=writes)
        return model

    def _start_aside(self, context: LoadContext, *, is_variant: bool = False) -> Lease:
        plan = replace(self.planner.prepare(context), is_variant=is_variant)
        return self._host.lease(self._starter.start(context, plan, None, self.chosen).key)

    def _context(self, task: Task, name: str, loader_name: str | None, given: Mapping[str, object]) -> LoadContext:
        entry = self.catalog.get(name)
        loader, options, _ = self.planner.choose(entry, loader_name, given)
        return self.planner.context(entry, loader, options, self._host.residents, task)

    def _require_writer(self, name: str) -> None:
        if model := self.find(name):
            require_task(name, model.load_plan.task, "generate")
        elif entry := self.catalog.find(name):
            require_task(name, entry.task, "generate")

    def _lease_if_ready(self, model: Model, cancelled: threading.Event | None = None) -> Lease | None:
        if model.asleep or self._is_outdated(model):
            return None
        if model.oom and not model.load_plan.second_try:
            self._shrink(model, model.oom, cancelled)
        with suppress(NoModelError):  # it has just made way for another
            return self._host.lease(model.key, cancelled)
        return None

    def _shrink(self, model: Model, error: OutOfMemoryError, cancelled: threading.Event | None) -> None:
        """For a model that ran out of memory during a reply. With no smaller plan, it starts again as it was."""
        with self._new_turn(model.name, cancelled, aside=bool(model.load_plan.recipe)) as task:
            if self.find(model.name) is model:
                context = self._context(task, model.name, model.load_plan.loader, {})
                try:
                    plan = self._starter.smaller_plan(context, model.load_plan, error)
                except OutOfMemoryError:
                    return
                self._starter.start(context, plan, 0, None if model is self.current else self.chosen)

    def _is_outdated(self, model: Model) -> bool:
        """Whether other files have taken the place of its own."""
        plan = model.load_plan
        entry = self.catalog.find(model.name) if plan.fingerprint else None
        if entry is None or entry.name != model.name:
            return False
        return plan.fingerprint != fingerprint_of(entry) or is_replaced(plan.adapter, self._settings.lora_dir)

    def _uses_torch(self) -> bool:
        if self._installer.status(TORCH).state != "ready":
            return False
        return any(entry.is_local_and_usable and entry.kind != "gguf" for entry in self.catalog.scan())

    def _new_task(
        self, title: str, cancelled: threading.Event | None = None, *, aside: bool = False, parent: Task | None = None
    ) -> Task:
        task = Task(title, parent)
        task.cancelled = cancelled or task.cancelled
        with self._listing:
            if aside:
                self._aside.add(task)
            if parent is None:  # which shows its progress and its errors
                self._tasks = [*(other for other in self._tasks if other.running), task]
        return task

    @contextmanager
    def _new_turn(
        self, name: str, cancelled: threading.Event | None = None, *, aside: bool = False, parent: Task | None = None
    ) -> Iterator[Task]:
        task = self._new_task(f"Loading {name}", cancelled, aside=aside, parent=parent)
        with task.recording(), self._turn(task):
            yield task

    @contextmanager
    def _turn(self, task: Task) -> Iterator[None]:
        while not self._changing.acquire(timeout=0.1):
            task.raise_if_cancelled()
        try:
            yield
        finally:
            self._changing.release()


def _is_running(model: Model, context: LoadContext) -> bool:
    """Whether the model is what is asked for, but for its adapter."""
    plan, options = model.load_plan, context.options
    changed = {name for name in (*plan.options, *options) if plan.options.get(name) != options.get(name)}
    same = (plan.fingerprint, plan.loader, model.failure) == (fingerprint_of(context.entry), context.loader, None)
    if plan.recipe:
        return same and not changed
    return same and changed <= {*ADAPTER_OPTIONS} and not (plan.runtime == "ggml" and lora_needs_torch(context))
