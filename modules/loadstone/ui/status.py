"""What changes by itself: progress, memory, the files on disk. Each open page asks once a second."""

import hashlib
import time
from typing import Any

from loadstone.catalog.hardware import detect_gpus, system_memory
from loadstone.loaders.adapters import find_adapters
from loadstone.loaders.usage import hardware_without, measure_usage
from loadstone.people import acting, require_admin
from loadstone.planning.suggestions import suggest
from loadstone.shared import STARTER_MODEL, SharedState
from loadstone.studio.runs import Run
from loadstone.tasks import Task
from loadstone.ui.extension_list import list_html
from loadstone.ui.fragments import fragment
from loadstone.ui.loss_plot import loss_plot

_DISK_SECONDS = 3


class Status:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._disk: tuple[float, object] = (-_DISK_SECONDS, None)

    def report(self, tab: str) -> dict[str, Any]:
        """HTML by element id, and a revision that changes when Gradio's own controls are out of date."""
        shared = self._shared
        model, task, download = shared.models.current, shared.models.task, shared.downloads.task
        residents = shared.models.residents
        packages = [(package, shared.installer.status(package)) for package in shared.installer.packages]
        person, notice = acting(), shared.desks.own().notice
        line = fragment("status.line", model=model, task=task, starter=STARTER_MODEL, is_admin=person.is_admin)
        html = {"model-line": line + (fragment("common.remark", text=notice) if notice else "")}
        if tab not in ("chat", "notebook"):
            require_admin("see that tab")
        run, training = shared.training.latest or (None, None)
        if tab == "studio":
            html["runs"] = self._runs(run, training)
        if tab == "lab":
            html["lab-job"] = fragment("lab.job", task=shared.lab.task, outcome=shared.lab.outcome)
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
            html["download-state"] = fragment("status.download", task=download, name=shared.downloads.model_name)
            html["package-list"] = fragment(
                "status.packages", packages=packages, can_install=shared.installer.can_install
            )
        tasks = [(id(one), one.state) for one in (task, download, training, shared.lab.task) if one]
        loaded = model and model.name, sorted((one.name, one.pid, one.asleep) for one in residents)
        shelves = [
            [(key, one.name) for key, one in shelf.all().items()] for shelf in (shared.presets, shared.characters)
        ]
        states = [status.state for _, status in packages], [one.is_on for one in shared.extensions.enabled]
        facts = (loaded, tasks, states, shelves, self._on_disk(), shared.lab.evaluation.measurements.stamp())
        revision = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
        return {"html": html, "revision": revision, "user": person.name, "is_admin": person.is_admin}

    def _runs(self, run: Run | None, task: Task | None) -> str:
        stored = self._shared.training.runs.all()
        run = run or next(iter(stored), None)
        others = [other for other in stored if run and other.id != run.id]
        return fragment("training.runs", run=run, task=task, lines=run and loss_plot(run), others=others)

    def _on_disk(self) -> object:
        if time.monotonic() - self._disk[0] >= _DISK_SECONDS:
            entries = [(entry.name, entry.problem) for entry in self._shared.catalog.scan()]
            adapters = find_adapters(self._shared.settings.lora_dir)
            soft_prompts = [entry.stamp for entry in self._shared.soft_prompts.entries()]
            self._disk = time.monotonic(), (entries, soft_prompts, [*adapters])
        return self._disk[1]
