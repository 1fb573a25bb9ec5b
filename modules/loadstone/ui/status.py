"""What changes by itself: progress, memory, the files on disk. Each open page asks once a second."""

import hashlib
import time
import zlib
from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from loadstone.hardware import detect_gpus
from loadstone.install.packages import LLAMA_CPP
from loadstone.lab.jobs import LabJob
from loadstone.models.downloads import DownloadJob
from loadstone.models.fit import Fit, fit_of_plan, place_of
from loadstone.models.loaders.adapters import find_adapters
from loadstone.models.model import Model
from loadstone.models.suggestions import Known, recommend
from loadstone.models.usage import hardware_without, measure_usage
from loadstone.people import Person, acting, require_admin
from loadstone.shared import STARTER_MODEL, SharedState
from loadstone.tasks import Task
from loadstone.training.launcher import TrainingJob
from loadstone.ui.catalog_watch import CatalogWatch
from loadstone.ui.extension_list import list_html
from loadstone.ui.fragments import fragment
from loadstone.ui.memory_bars import measured_bars
from loadstone.ui.studio_status import studio_html

_DISK_SECONDS = 3
_OFFER = "offer"
_MOST_DISMISSED = 64  # only recent jobs are shown, so older ids are of no use


class Status:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._disk: tuple[float, object] = (-_DISK_SECONDS, None)
        self._catalog = CatalogWatch(shared.catalog)
        self._offers: dict[str, tuple[Known, Fit] | None] = {}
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
        line = fragment("status.line", **_running(model), task=task, starter=STARTER_MODEL, is_admin=person.is_admin)
        html = {"model-line": line + self._offer(downloads) + self._notice()}
        if tab not in ("chat", "notebook", "characters", "settings"):
            require_admin("see that tab")
        if tab == "studio":
            html |= studio_html(shared, self._is_shown)
        if tab == "lab":
            html["lab-job"] = fragment("lab.progress", jobs=lab_jobs)
        if tab == "extensions":
            html["extension-list"] = list_html(shared)
        if tab == "models":
            html["model-card"] = self._card(model, task)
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
        facts = (loaded, tasks, states, names, stored, self._catalog.revision(), [job.gguf for job in downloads])
        revision = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
        return {
            "html": html,
            "revision": revision,
            "panels": shared.extensions.settings_revision,
            "notebook": shared.free_text.revision,
            "user": person.name,
            "is_admin": person.is_admin,
        }

    def _card(self, model: Model | None, task: Task | None) -> str:
        residents, gpus = sorted(self._shared.models.residents, key=lambda one: one.name), detect_gpus()
        usage = {one: measure_usage(one, gpus, residents) for one in residents}
        others = [(one, sum(used.values())) for one, used in usage.items() if one is not model]
        return fragment("status.card", **_running(model), task=task, others=others, bars=measured_bars(usage, gpus))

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
        self._catalog.revision()
        usable = (entry for entry in self._catalog.entries if entry.task == "generate" and not entry.problem)
        return any(entry.name != STARTER_MODEL for entry in usable)

    def _notice(self) -> str:
        notice = self._shared.workspaces.own().notice
        key = str(zlib.crc32(ascii(notice).encode()))
        if not notice or key in self._dismissed[acting()]:
            return ""
        return fragment("common.dismissable", text=notice, key=key, is_problem=False)

    def _on_disk(self) -> object:
        if time.monotonic() - self._disk[0] >= _DISK_SECONDS:
            adapters = find_adapters(self._shared.settings.lora_dir)
            soft_prompts = [entry.fingerprint for entry in self._shared.soft_prompts.entries()]
            self._disk = time.monotonic(), (soft_prompts, [*adapters])
        return self._disk[1]


def _running(model: Model | None) -> dict[str, object]:
    return {"model": model, "fit": model and fit_of_plan(model.load_plan), "place": model and place_of(model.load_plan)}
