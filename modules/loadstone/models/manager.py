"""Loads, unloads and switches models by name."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from weakref import WeakSet

from loadstone.errors import CancelledError, ForbiddenError, LoadError, NoModelError, NotFoundError, OutOfMemoryError
from loadstone.install.installer import Installer
from loadstone.models.aliases import find_alias
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.scan import Catalog
from loadstone.models.housekeeping import Housekeeper
from loadstone.models.loaders.adapters import ADAPTER_OPTIONS, is_replaced, plan_adapter
from loadstone.models.loaders.auto import AUTO
from loadstone.models.loaders.base import LoadContext, Loader
from loadstone.models.loaders.retry import as_second_try, tightened
from loadstone.models.memory.eviction import Tenant, who_stays
from loadstone.models.model import LoadPlan, Model, variant_key
from loadstone.models.planner import Planner, fingerprint_of
from loadstone.models.remembered import Remembered
from loadstone.models.residency import Fallback, Lease, ModelHost
from loadstone.people import OWNER, Person, acting, acting_as, require_admin
from loadstone.process.ranks.cluster import Cluster
from loadstone.process.scratch import clear_abandoned
from loadstone.process.warm_worker import WarmWorker
from loadstone.settings import Settings
from loadstone.tasks import Task
from loadstone.units import GIB

log = logging.getLogger(__name__)

# How long replies in progress may go on when someone asks for a switch. A switch on demand waits for them.
_GRACE_SECONDS = 3.0
_ROOM_FOR_THE_WARM_WORKER = GIB
_ASK_FOR_A_MODEL = "No model is loaded. Ask an administrator to load one."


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
        self.warm_worker = WarmWorker(enabled=settings.spare_worker)
        self._host, self._settings = ModelHost(self.warm_worker), settings
        self._changing = threading.Lock()  # held for the whole of a load or an unload, planning included
        self._tasks: list[Task] = []
        self._aside = WeakSet[Task]()  # those that leave the current model as it is
        self._listing = threading.Lock()  # guards changes to `_tasks`
        self._chosen: dict[Person, str] = {}  # by those who are no administrators
        times = settings.idle_seconds, settings.limits.stall_seconds
        self._housekeeper = Housekeeper(self._host, self.warm_worker, self._changing, *times, self._uses_torch)
        self._housekeeper.start()

    @property
    def residents(self) -> list[Model]:
        """The most recently used first."""
        return [model for model in self._host.residents if not model.load_plan.is_variant]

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
        name, names = self._known_as(name) or self.catalog.get(name).name, [model.name for model in self.residents]
        if (model := self._find(name)) is None:
            others = f" Choose from {', '.join(names)}." if names else ""
            raise ForbiddenError(f"{name} is not loaded, and only an administrator can load a model.{others}")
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

    def preview(self, name: str, loader_name: str | None, given: Mapping[str, object]) -> LoadPlan:
        """What a load would do now. Nothing is written, fetched or started."""
        entry = self.catalog.get(name)
        loader, options, _ = self.planner.choose(entry, loader_name, given)
        context = self.planner.context(entry, loader, options, self._host.residents, Task("Planning"), preview=True)
        return self.planner.plan(loader, context)

    def reload(self, task: Task) -> Model:
        """Start the current model again, from its files as they are now."""
        if (model := self.current) is None:
            raise NoModelError
        return self.load_within(task, model.name, model.load_plan.loader, afresh=True)

    def reconsider(self) -> None:
        """Move a model that `auto` placed to a faster runtime that has just become available."""

        def work(task: Task) -> None:
            with self._turn(task):
                slow = [
                    one for one in self.residents if (one.load_plan.loader, one.load_plan.runtime) == ("auto", "torch")
                ]
                self._host.unload([one.name for one in slow if one is not self.current], _GRACE_SECONDS)
                if (model := self.current) and model in slow and not model.asleep:
                    loader, context = self._context(task, model.name, "auto", {})
                    load_plan = self.planner.plan(loader, context)
                    if load_plan.runtime == model.load_plan.runtime:
                        model.load_plan = replace(model.load_plan, reason=load_plan.reason)
                    else:
                        self._switch(load_plan, context, None)

        if self.current or self.loading:
            self.in_background("Moving to llama.cpp", work)

    def unload(self, name: str | None = None, *, everything: bool = False) -> None:
        """The current model, with no name. Returns when the memory is back."""
        require_admin("unload a model")
        with self._changing:
            named = [self.resident(name)] if name is not None else filter(None, [self.current])
            names = {model.name for model in named}
            keys = [model.key for model in self._host.residents if everything or model.name in names]
            self._host.unload(keys, _GRACE_SECONDS)
            if self.current is None:
                self.remembered.use(None)
            with self._listing:
                self._tasks = [task for task in self._tasks if task.running]

    def resident(self, name: str) -> Model:
        try:
            wanted = self.resolve(name)
        except NotFoundError:
            wanted = name
        if (model := self.current if wanted is None else self._find(wanted)) is None:
            names = [model.name for model in self.residents]
            loaded = f" The loaded model{'s are' if names[1:] else ' is'} {', '.join(names)}." if names else ""
            raise NotFoundError(f"'{name}' is not loaded.{loaded}")
        return model

    def resolve(self, name: str | None) -> str | None:
        """The model that a request means, or None for the current one. A model's own name outranks an alias."""
        if not name:
            return None
        if found := self._known_as(name):
            return found
        if (alias := find_alias(self._settings.aliases, name)) is None:
            raise NotFoundError(f"{self._unknown(name)} For a client with fixed names, see --alias.")
        if alias.target and not (found := self._known_as(alias.target)):
            raise NotFoundError(f"The alias {alias.pattern} leads nowhere. {self._unknown(alias.target)}")
        return found

    def entry_of(self, name: str) -> ModelEntry:
        """As `resolve`, for what is on disk."""
        if wanted := self.resolve(name):
            return self.catalog.get(wanted)
        if (model := self.current) is None:
            raise NoModelError
        return self.catalog.get(model.name)

    def is_loaded(self, entry: ModelEntry) -> bool:
        """Whether these very files are in memory."""
        model = self._find(entry.name)
        return model is not None and not model.asleep and model.load_plan.fingerprint == fingerprint_of(entry)

    def lease(self, name: str | None = None, cancelled: threading.Event | None = None) -> Lease:
        """The named model, loaded on demand, or else the current one. `cancelled` ends any load or wait."""
        wanted, is_admin = self.resolve(name), acting().is_admin
        while True:
            if wanted is None:
                self.wait_for_loads(cancelled)
                if (model := self.current) is None:
                    raise NoModelError() if is_admin else NoModelError(_ASK_FOR_A_MODEL)
            else:
                model = self._find(wanted) if is_admin else self.choose_resident(wanted)
            chooses = is_admin and wanted is not None
            if model and model.oom and not model.asleep:
                self._shrink(model)
                model = self._host.find(model.key)
            if model and not (model.asleep or self._is_outdated(model)):
                with suppress(NoModelError):  # it has just made way for another
                    lease = self._host.lease(model.key)
                    return self._made_current(lease) if chooses else lease
            elif chooses:
                return self._load_on_demand(str(wanted), cancelled)
            elif model and (restarted := self._restart(model, cancelled)):
                return restarted

    def lease_as(self, name: str, loader_name: str, cancelled: threading.Event | None = None) -> Lease:
        """For one reply of a comparison. Which model and loader are in force, here and in other chats, stays as it is.

        Models that have to make room go to sleep, and return with their next request. `cancelled` ends the load.
        """

        def at_hand() -> Lease | None:
            for model in filter(None, map(self._host.find, (name, variant_key(name, loader_name)))):
                if model.load_plan.loader == loader_name and not (model.failure or self._is_outdated(model)):
                    with suppress(NoModelError):
                        return self._host.lease(model.key)
            return None

        if lease := at_hand():
            return lease
        task = self._new_task(f"Loading {name}", cancelled, aside=True)
        with task.recording(), self._turn(task):
            if lease := at_hand():
                return lease
            loader, context = self._context(task, name, loader_name, {})
            is_variant = loader.name != self.planner.choose(context.entry, None, {})[0].name
            if resident := self._find(context.entry.name):
                is_variant = loader.name != resident.load_plan.loader
            return self._host.lease(self._start(loader, context, None, aside=True, is_variant=is_variant).key)

    def return_to(self, model: Model) -> None:
        """Makes it the current model again, if that costs nothing."""
        if acting().is_admin and self._host.find(model.name) is model:
            self._host.choose(model)

    def free_unused(self, task: Task) -> None:
        """Before a job that brings a model of its own."""
        with self._turn(task):
            for model in self._host.residents:
                if model is not self.current:
                    self._host.retire(model)

    def context_beside(self, name: str, options: Mapping[str, object], task: Task) -> tuple[Loader, LoadContext]:
        """For a second copy or another model, in the memory that the current one leaves."""
        entry = self.catalog.get(name)
        loader, remembered, _ = self.planner.choose(entry, None, {})
        if entry.kind == "remote":
            raise LoadError(f"{entry.name} is on another server, which takes no soft prompts. Choose a local model.")
        if loader.name == "deepspeed":  # its ranks are the current model's
            loader, remembered, _ = self.planner.choose(entry, AUTO.name, {})
        chosen = {**remembered, **{key: value for key, value in options.items() if isinstance(value, int | str)}}
        chosen.pop("draft_model", None)
        return loader, self.planner.context(entry, loader, chosen, self.residents, task, replacing=False)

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
        with self.trial(self.planner.plan(*self.context_beside(name, {}, task)), task) as model:
            yield model

    def plan(self, name: str, loader_name: str | None, given: Mapping[str, object], task: Task) -> LoadPlan:
        """With its files prepared."""
        return self.planner.plan(*self._context(task, name, loader_name, given))

    @contextmanager
    def trial(self, load_plan: LoadPlan, task: Task) -> Iterator[Model]:
        """A model that is neither kept nor remembered."""
        model = self._host.start(load_plan, task)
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

    def _find(self, name: str) -> Model | None:
        model = self._host.find(name)
        return None if model is None or model.load_plan.is_variant else model

    def _known_as(self, name: str) -> str | None:
        """A loaded model keeps its name, even if its folder has gone."""
        if self._find(name):
            return name
        if entry := self.catalog.find(name):
            return entry.name
        plain = name.removesuffix(":latest")
        return plain if self._find(plain) else None

    def _unknown(self, name: str) -> str:
        try:
            self.catalog.get(name)
        except NotFoundError as error:
            return str(error)
        return f"{name} has only just appeared. Try again."

    def _is_outdated(self, model: Model) -> bool:
        """Whether other files have taken the place of its own."""
        if model.load_plan.runtime == "remote":
            return False
        entry = self.catalog.find(model.name)
        if entry is None or entry.name != model.name:
            return False
        return model.load_plan.fingerprint != fingerprint_of(entry) or is_replaced(
            model.load_plan.adapter, self._settings.lora_dir
        )

    def _load_on_demand(self, name: str, cancelled: threading.Event | None) -> Lease:
        task = self._new_task(f"Loading {name}", cancelled)
        # The lease is taken within the turn, or another request's switch could come first.
        with task.recording(), self._turn(task):
            if (model := self._find(name)) is None or model.asleep or self._is_outdated(model):
                model = self._load(task, name, None, {}, None, afresh=False)
            return self._made_current(self._host.lease(model.key))

    def _restart(self, model: Model, cancelled: threading.Event | None) -> Lease | None:
        """As its administrator left it, whoever asks. None if something else has taken its place meanwhile."""
        with acting_as(OWNER):
            task = self._new_task(f"Loading {model.name}", cancelled, aside=True)
        with task.recording(), self._turn(task):
            if self._host.find(model.key) is not model:
                return None
            loader, context = self._context(task, model.name, model.load_plan.loader, {})
            return self._host.lease(self._start(loader, context, None, aside=True).key)

    def _uses_torch(self) -> bool:
        return any(entry.kind not in ("gguf", "remote") and not entry.problem for entry in self.catalog.scan())

    def _made_current(self, lease: Lease) -> Lease:
        if lease.model is not self.current:
            self._host.choose(lease.model)
            self.remembered.use(lease.model.name)
        return lease

    def _new_task(self, title: str, cancelled: threading.Event | None = None, *, aside: bool = False) -> Task:
        require_admin("load a model")
        task = Task(title)
        task.cancelled = cancelled or task.cancelled
        with self._listing:
            if aside:
                self._aside.add(task)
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

    def _context(
        self, task: Task, name: str, loader_name: str | None, given: Mapping[str, object]
    ) -> tuple[Loader, LoadContext]:
        entry = self.catalog.get(name)
        loader, options, _ = self.planner.choose(entry, loader_name, given)
        return loader, self.planner.context(entry, loader, options, self._host.residents, task)

    def _load(
        self, task: Task, name: str, loader_name: str | None, given: Mapping[str, object], grace: float | None,
        afresh: bool,
    ) -> Model:  # fmt: skip
        loader, context = self._context(task, name, loader_name, given)
        model = self._host.find(context.entry.name)
        if model is None or afresh or not _is_running(model, context):
            model = self._start(loader, context, grace)
        elif model.load_plan.options != context.options or is_replaced(
            model.load_plan.adapter, self._settings.lora_dir
        ):
            adapter = plan_adapter(context, model.load_plan.runtime_config)
            self._host.adapt(replace(model.load_plan, options=context.options, adapter=adapter), task)
        self._host.choose(model)
        saved_loader = loader.name if loader_name else self.remembered.choice(model.name)[0]
        self.remembered.loaded(model.name, saved_loader, self.planner.choose(context.entry, loader_name, given)[2])
        return model

    def _start(
        self,
        loader: Loader,
        context: LoadContext,
        grace: float | None,
        *,
        aside: bool = False,
        is_variant: bool = False,
    ) -> Model:
        def fallback(load_plan: LoadPlan, error: LoadError) -> LoadPlan | None:
            loader.on_failure(error)
            if isinstance(error, OutOfMemoryError):
                return replace(self._smaller(loader, context, load_plan, error), is_variant=is_variant)
            if loader.name == "auto" and load_plan.runtime == "ggml" and context.entry.kind != "gguf":
                failed = {**context.unavailable, "ggml": f"llama.cpp could not start it: {error}"}
                return replace(self.planner.plan(loader, replace(context, unavailable=failed)), is_variant=is_variant)
            return None

        load_plan = replace(self.planner.plan(loader, context), is_variant=is_variant)
        return self._switch(load_plan, context, grace, fallback, aside=aside)

    def _shrink(self, model: Model) -> None:
        """For a model that ran out of memory during a reply. With no smaller plan, it starts again as it was."""
        with acting_as(OWNER):
            task = self._new_task(f"Loading {model.name}")
        with task.recording(), self._turn(task):
            if self._host.find(model.name) is model and model.oom and not model.load_plan.second_try:
                loader, context = self._context(task, model.name, model.load_plan.loader, {})
                try:
                    load_plan = self._smaller(loader, context, model.load_plan, model.oom)
                except OutOfMemoryError:
                    return
                self._switch(load_plan, context, 0, aside=model is not self._host.current)

    def _switch(
        self,
        load_plan: LoadPlan,
        context: LoadContext,
        grace: float | None,
        fallback: Fallback = lambda *_: None,
        *,
        aside: bool = False,
    ) -> Model:
        """A load that is `aside` changes nobody's choice of model."""
        residents, ram = self._host.residents, load_plan.memory.at("cpu")
        # A variant is the first to make room.
        working = sorted((model.load_plan for model in residents if not model.failure), key=lambda one: one.is_variant)
        tenants = [] if load_plan.second_try else [*map(_tenant, working)]
        staying = who_stays(_tenant(load_plan), tenants, context.hardware, self._settings.limits.loaded_models)
        if (
            ram.total
            and context.hardware.free_memory - ram.total - load_plan.memory.program < _ROOM_FOR_THE_WARM_WORKER
        ):
            self.warm_worker.dismiss()
            load_plan = replace(load_plan, from_warm_worker=False)
        leaving = [model.key for model in residents if model.key not in staying]
        if aside:
            model = self._host.start_aside(load_plan, leaving, {*self._chosen.values()}, context.task, fallback)
        else:
            model = self._host.switch(load_plan, leaving, context.task, grace, fallback)
        facts = f"{load_plan.summary}, on {model.runtime.device}, {model.runtime.context_length:,} tokens of context."
        log.info("Loaded %s: %s", model.name, " ".join(filter(None, (facts, load_plan.reason, *model.notes))))
        return model

    def _smaller(self, loader: Loader, context: LoadContext, failed: LoadPlan, error: OutOfMemoryError) -> LoadPlan:
        cure = "Close other programs, or choose a smaller model or context_length."
        if failed.second_try:
            raise OutOfMemoryError(f"{error} That was with a second, smaller plan. {cure}")
        context.task.report("Memory ran out. Planning a smaller load")
        try:
            load_plan = self.planner.plan(loader, tightened(context, failed, error))
        except LoadError:
            load_plan = None
        if load_plan is None or load_plan.memory.overdrawn:
            raise OutOfMemoryError(f"{error} The {loader.name} loader has no smaller plan with these options. {cure}")
        return as_second_try(load_plan, failed)


def _tenant(load_plan: LoadPlan) -> Tenant:
    return Tenant(load_plan.key, load_plan.memory, load_plan.tuning.swap_bytes, bool(load_plan.scratch))


def _is_running(model: Model, context: LoadContext) -> bool:
    """Whether the model is what the job asks for, but for its adapter."""
    load_plan = model.load_plan
    changed = {
        name
        for name in (*load_plan.options, *context.options)
        if load_plan.options.get(name) != context.options.get(name)
    }
    same = (load_plan.fingerprint, load_plan.loader, model.failure) == (
        fingerprint_of(context.entry),
        context.loader,
        None,
    )
    return same and changed <= {*ADAPTER_OPTIONS}
