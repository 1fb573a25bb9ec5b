"""What changes by itself: progress, memory, the files on disk. Each open page asks once a second."""

import hashlib
import time
import zlib
from collections import defaultdict, deque
from typing import Any

from loadstone.hardware import detect_gpus, system_memory
from loadstone.models.loaders.adapters import find_adapters
from loadstone.models.memory.suggestions import suggest
from loadstone.models.usage import hardware_without, measure_usage
from loadstone.people import Person, acting, require_admin
from loadstone.shared import STARTER_MODEL, SharedState
from loadstone.tasks import Task
from loadstone.training.runs import Run
from loadstone.ui.extension_list import list_html
from loadstone.ui.fragments import fragment
from loadstone.ui.loss_plot import loss_plot

_DISK_SECONDS = 3
_MOST_DISMISSED = 32  # only the latest task of each kind is shown, so older ids are of no use


class Status:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._disk: tuple[float, object] = (-_DISK_SECONDS, None)
        self._dismissed = defaultdict[Person, deque[str]](lambda: deque(maxlen=_MOST_DISMISSED))

    def dismiss(self, key: str) -> None:
        """Takes a notice, or the outcome of a task, off the pages of the person who is acting."""
        if key not in (dismissed := self._dismissed[acting()]):
            dismissed.append(key)

    def report(self, tab: str) -> dict[str, Any]:
        """HTML by element id, and a revision that changes when Gradio's own controls are out of date."""
        shared = self._shared
        model = shared.selection.current
        task, download, job = map(self._unless_dismissed, (shared.models.task, shared.downloads.task, shared.lab.task))
        residents = shared.models.residents
        packages = [(package, shared.installer.status(package)) for package in shared.installer.packages]
        person = acting()
        line = fragment("status.line", model=model, task=task, starter=STARTER_MODEL, is_admin=person.is_admin)
        html = {"model-line": line + self._notice()}
        if tab not in ("chat", "notebook", "characters"):
            require_admin("see that tab")
        run, training = shared.training.latest or (None, None)
        if tab == "studio":
            html["runs"] = self._runs(run, training)
        if tab == "lab":
            html["lab-job"] = fragment("lab.job", task=job, outcome=shared.lab.outcome)
        if tab == "extensions":
            html["extension-list"] = list_html(shared)
        if tab == "models":
            (total, free), gpus = system_memory(), detect_gpus()
            html["model-card"] = fragment(
                "status.card",
                model=model,
                task=task,
                used=measure_usage(model, gpus, residents) if model else {},
                others=[
                    (other, sum(measure_usage(other, gpus, residents).values()))
                    for other in sorted(residents, key=lambda other: other.name)
                    if other is not model
                ],
                total=total,
                free=free,
                gpus=gpus,
            )
            hardware = hardware_without(residents, shared.settings.model_dirs[0])
            html["suggestions"] = fragment("models.suggestions", suggestions=suggest(hardware))
            name = shared.downloads.model_name
            is_loaded = any(one.name == name for one in residents)
            html["download-state"] = fragment("status.download", task=download, name=name, is_loaded=is_loaded)
            html["package-list"] = fragment(
                "status.packages", packages=packages, can_install=shared.installer.can_install
            )
        tasks = [(one.id, one.state) for one in (task, download, training, job) if one]
        loaded = model and model.name, sorted((one.name, one.pid, one.asleep) for one in residents)
        shelves = [
            [(key, one.name) for key, one in json_store.all().items()]
            for json_store in (shared.presets, shared.characters)
        ]
        states = [status.state for _, status in packages], [one.is_on for one in shared.extensions.enabled]
        facts = (loaded, tasks, states, shelves, self._on_disk(), shared.lab.evaluation.measurements.stamp())
        revision = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
        return {
            "html": html,
            "revision": revision,
            "panels": shared.extensions.settings_revision,
            "notebook": shared.free_text.revision,
            "user": person.name,
            "is_admin": person.is_admin,
        }

    def _unless_dismissed(self, task: Task | None) -> Task | None:
        return task if task and (task.running or task.id not in self._dismissed[acting()]) else None

    def _notice(self) -> str:
        notice = self._shared.workspaces.own().notice
        key = str(zlib.crc32(ascii(notice).encode()))
        if not notice or key in self._dismissed[acting()]:
            return ""
        return fragment("common.dismissable", text=notice, key=key, is_problem=False)

    def _runs(self, run: Run | None, task: Task | None) -> str:
        stored = self._shared.training.runs.all()
        run = run or next(iter(stored), None)
        others = [other for other in stored if run and other.id != run.id]
        is_in_library = run and self._shared.training.is_in_library(run)
        return fragment(
            "training.runs",
            run=run,
            task=task,
            is_in_library=is_in_library,
            lines=run and loss_plot(run),
            others=others,
        )

    def _on_disk(self) -> object:
        if time.monotonic() - self._disk[0] >= _DISK_SECONDS:
            entries = [(entry.name, entry.problem) for entry in self._shared.catalog.scan()]
            adapters = find_adapters(self._shared.settings.lora_dir)
            soft_prompts = [entry.fingerprint for entry in self._shared.soft_prompts.entries()]
            self._disk = time.monotonic(), (entries, soft_prompts, [*adapters])
        return self._disk[1]
