"""What changes by itself: progress, memory, the files on disk. Each open page asks once a second."""

import hashlib
import time
import zlib
from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from loadstone.hardware import detect_gpus, system_memory
from loadstone.install.packages import LLAMA_CPP
from loadstone.lab.jobs import LabJob
from loadstone.models.downloads import DownloadJob
from loadstone.models.loaders.adapters import find_adapters
from loadstone.models.memory.suggestions import Known, recommend, suggest
from loadstone.models.usage import hardware_without, measure_usage
from loadstone.people import Person, acting, require_admin
from loadstone.shared import STARTER_MODEL, SharedState
from loadstone.tasks import Task
from loadstone.training.launcher import TrainingJob
from loadstone.ui.extension_list import list_html
from loadstone.ui.fragments import fragment
from loadstone.ui.loss_plot import loss_plot

_DISK_SECONDS = 3
_OFFER = "offer"
_MOST_DISMISSED = 64  # only recent jobs are shown, so older ids are of no use


class Status:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._disk: tuple[float, object] = (-_DISK_SECONDS, None)
        self._usable: list[str] = []
        self._offers: dict[str, tuple[Known, str] | None] = {}
        self._dismissed = defaultdict[Person, deque[str]](lambda: deque(maxlen=_MOST_DISMISSED))

    def dismiss(self, key: str) -> None:
        """Takes a notice, or the outcome of a task, off the pages of the person who is acting."""
        if key not in (dismissed := self._dismissed[acting()]):
            dismissed.append(key)

    def report(self, tab: str) -> dict[str, Any]:
        """HTML by element id, and a revision that changes when Gradio's own controls are out of date."""
        shared = self._shared
        model = shared.selection.current
        load = shared.models.task
        task = load if load and self._is_shown(load) else None
        downloads = [job for job in shared.jobs.recent(DownloadJob) if self._is_shown(job)]
        trainings = [job for job in shared.jobs.recent(TrainingJob) if self._is_shown(job)]
        lab_jobs = [job for job in shared.jobs.recent(LabJob) if self._is_shown(job)]
        residents = shared.models.residents
        packages = [(package, shared.installer.status(package)) for package in shared.installer.packages]
        person = acting()
        line = fragment("status.line", model=model, task=task, starter=STARTER_MODEL, is_admin=person.is_admin)
        html = {"model-line": line + self._offer(downloads) + self._notice()}
        if tab not in ("chat", "notebook", "characters"):
            require_admin("see that tab")
        if tab == "studio":
            html["runs"] = self._runs(trainings)
        if tab == "lab":
            html["lab-job"] = fragment("lab.progress", jobs=lab_jobs)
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
            loaded_names = [one.name for one in residents]
            html["download-state"] = fragment("status.downloads", jobs=downloads, loaded=loaded_names)
            can_retry = any(
                shared.installer.can_install(package) and (status.state in ("failed", "missing") or status.faster)
                for package, status in packages
            )
            html["package-list"] = fragment("status.packages", packages=packages, can_retry=can_retry)
        tasks = [(one.id, one.state) for one in (task, *downloads, *trainings, *lab_jobs) if one]
        loaded = model and model.name, sorted((one.name, one.pid, one.asleep) for one in residents)
        names = [
            [(key, one.name) for key, one in json_store.all().items()]
            for json_store in (shared.presets, shared.characters)
        ]
        states = [status.state for _, status in packages], [one.is_on for one in shared.extensions.enabled]
        stored = self._on_disk(), shared.soft_prompts.fingerprint(), shared.lab.evaluation.measurements.fingerprint()
        facts = (loaded, tasks, states, names, stored)
        revision = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
        return {
            "html": html,
            "revision": revision,
            "panels": shared.extensions.settings_revision,
            "notebook": shared.free_text.revision,
            "user": person.name,
            "is_admin": person.is_admin,
        }

    def _is_shown(self, task: Task) -> bool:
        if task.parent:  # which shows its progress and its errors
            return False
        return task.running or task.id not in self._dismissed[acting()]

    def _offer(self, downloads: list[DownloadJob]) -> str:
        """A model that is worth using, for an administrator who has only the starter."""
        shared, model = self._shared, self._shared.models.current
        if not (model and model.name == STARTER_MODEL and acting().is_admin) or _OFFER in self._dismissed[acting()]:
            return ""
        llama_cpp = shared.installer.status(LLAMA_CPP)
        if llama_cpp.state != "ready" or self._has_other_models():
            return ""
        if llama_cpp.detail not in self._offers:  # once for each build, so that it does not change under the pointer
            hardware = hardware_without(shared.models.residents, shared.settings.model_dirs[0])
            reaches_gpu = model.load_plan.runtime == "ggml" and not model.runtime.device.startswith("CPU")
            self._offers[llama_cpp.detail] = recommend(hardware if reaches_gpu else replace(hardware, gpus=()))
        if (offer := self._offers[llama_cpp.detail]) is None:
            return ""
        known, where = offer
        job = next((job for job in downloads if job.repository == known.repository), None)
        return fragment("status.offer", known=known, where=where, job=job, key=_OFFER)

    def _has_other_models(self) -> bool:
        self._on_disk()
        return any(name != STARTER_MODEL for name in self._usable)

    def _notice(self) -> str:
        notice = self._shared.workspaces.own().notice
        key = str(zlib.crc32(ascii(notice).encode()))
        if not notice or key in self._dismissed[acting()]:
            return ""
        return fragment("common.dismissable", text=notice, key=key, is_problem=False)

    def _runs(self, jobs: list[TrainingJob]) -> str:
        """The latest run in full. Above it, the jobs that wait or have failed. Below it, the earlier runs."""
        training = self._shared.training
        waiting = [job for job in jobs if job.waiting]
        begun = [job for job in jobs if job.has_begun]
        stored = [run for run in training.runs.all() if all(run.id != job.run.id for job in waiting)]
        latest = begun[-1] if begun else None
        run = latest.run if latest else next(iter(stored), None)
        return fragment(
            "training.runs",
            run=run,
            job=latest,
            waiting=waiting,
            failed=[job for job in begun[:-1] if job.state == "failed" and not job.run.error],
            is_in_library=run and training.is_in_library(run),
            lines=run and loss_plot(run),
            others=[other for other in stored if run and other.id != run.id],
        )

    def _on_disk(self) -> object:
        if time.monotonic() - self._disk[0] >= _DISK_SECONDS:
            entries = [(entry.name, entry.problem) for entry in self._shared.catalog.scan()]
            self._usable = [name for name, problem in entries if not problem]
            adapters = find_adapters(self._shared.settings.lora_dir)
            soft_prompts = [entry.fingerprint for entry in self._shared.soft_prompts.entries()]
            self._disk = time.monotonic(), (entries, soft_prompts, [*adapters])
        return self._disk[1]
