"""Installs the optional packages in the background, and knows the state of each."""

import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from loadstone.errors import CancelledError, LoadstoneError
from loadstone.files import locked, write_object
from loadstone.hardware import detect_gpus
from loadstone.install.environment import environment_of, is_inside, records_of
from loadstone.install.errors import PassingInstallError
from loadstone.install.llama_source import fetch_source, source_dir
from loadstone.install.packages import CONVERTER, PACKAGES, Package, builds_for
from loadstone.install.pip_job import install
from loadstone.process.parent import run_job
from loadstone.settings import checkout_root
from loadstone.tasks import Task

log = logging.getLogger(__name__)

_RECORD_VERSION = 1


@dataclass(frozen=True)
class PackageStatus:
    state: Literal["ready", "installing", "failed", "missing", "unsupported"]
    detail: str = ""

    def explain(self, name: str) -> str:
        """Why something that needs this package cannot be used."""
        if self.state == "installing":
            return f"{name} is still installing in the background. The Models tab shows how far it is."
        return f"{name} {'could not be installed' if self.state == 'failed' else 'is not installed'}. {self.detail}"


def managed_records() -> Path | None:
    """Only the .venv that server.py made is ever changed. Any other environment is its owner's."""
    root = checkout_root()
    return records_of(environment_of(root)) if root and is_inside(environment_of(root)) else None


class Installer:
    def __init__(self, records: Path | None, packages: Sequence[Package] = PACKAGES) -> None:
        self.packages = packages
        self.on_ready: Callable[[Package], None] = lambda _: None
        self._records = records
        self._tasks: dict[Package, Task] = {}
        self._starting = threading.Lock()

    @property
    def can_install(self) -> bool:
        return self._records is not None

    def status(self, package: Package) -> PackageStatus:
        if sys.platform not in package.platforms:
            return PackageStatus("unsupported", "It does not run on this operating system.")
        if (task := self._tasks.get(package)) and task.running:
            return PackageStatus("installing", task.detail or "Waiting for its turn")
        if package == CONVERTER:
            if source_dir().is_dir():
                return PackageStatus("ready")
            if task:
                return PackageStatus("failed", task.detail)
            return PackageStatus("missing", "Start Loadstone without --no-install to fetch it.")
        record, stamp = self._record(package), _stamp(package)
        if stamp and record.get("stamp") != stamp:  # installed by hand, and left as it is
            return PackageStatus("ready")
        if record.get("state") in ("ready", "failed") and (stamp or record["state"] == "failed"):
            return PackageStatus(record["state"], record.get("detail", ""))
        by_hand = f"`pip install {package.requirement}` in Loadstone's environment."
        if self.can_install:  # a server may be building it now, and a second pip would get in its way
            by_itself = "`python server.py` installs it in the background, and the Models tab shows how far that is."
            return PackageStatus("missing", f"{by_itself} With --no-install, run {by_hand}")
        return PackageStatus("missing", f"Run {by_hand}")

    def start(self, *, retry: bool = False) -> list[Task]:
        """Install whatever is due, one at a time. A failed build is repeated only with `retry`."""
        with self._starting:
            tasks: list[Task] = []
            for package in self.packages:
                if self._is_due(package, retry):
                    self._tasks[package] = task = Task(f"Installing {package.name}")
                    log.info("%s in the background.", task.title)
                    task.start(partial(self._install, package, tasks[-1] if tasks else None))
                    tasks.append(task)
            return tasks

    def wait_for(self, package: Package, waiting: Task) -> None:
        while (task := self._tasks.get(package)) and not task.ended.wait(0.2):
            waiting.raise_if_cancelled()
            waiting.report(f"Waiting for {package.name}: {task.detail.lower()}")

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _is_due(self, package: Package, retry: bool) -> bool:
        state = self.status(package).state
        if package == CONVERTER:
            return state in ("missing", "failed")
        if not self.can_install or state in ("unsupported", "installing"):
            return False
        record, stamp = self._record(package), _stamp(package)
        if stamp and record.get("stamp") != stamp:
            return False
        outdated = record.get("wanted") != _wanted(package)
        return outdated or (record.get("state") == "failed" and (retry or record["passing"])) or state == "missing"

    def _install(self, package: Package, previous: Task | None, task: Task) -> None:
        if package == CONVERTER:
            fetch_source(task)
            return
        assert self._records is not None
        if previous:
            previous.ended.wait()
        task.report("Starting")
        before = _stamp(package)
        with locked(self._records / "packages.lock"):
            if _stamp(package) == before:  # or else another Loadstone has done it meanwhile
                self._run_pip(package, self._records / f"{package.name}.log", task)
        task.state = "done"  # before the callback, which asks for the status
        self.on_ready(package)

    def _run_pip(self, package: Package, log_path: Path, task: Task) -> None:
        job = partial(install, package, builds_for(package, detect_gpus()), log_path)
        try:
            build = run_job(job, "installer", task, own_session=True)
        except CancelledError:
            raise
        except LoadstoneError as error:
            passing = isinstance(error, PassingInstallError)
            detail = str(error) if passing else f"{error} {package.cure} The whole log is in {log_path}."
            self._note(package, state="failed", detail=detail, passing=passing)
            raise LoadstoneError(detail) from None
        self._note(package, state="ready", detail=build.note)
        log.info("%s is installed. %s", package.name, build.note)

    def _note(self, package: Package, **outcome: object) -> None:
        assert self._records is not None
        record = {"version": _RECORD_VERSION, "wanted": _wanted(package), "stamp": _stamp(package), **outcome}
        write_object(self._records / f"{package.name}.json", record)

    def _record(self, package: Package) -> dict[str, Any]:
        try:
            return dict(json.loads((self._records / f"{package.name}.json").read_bytes())) if self._records else {}
        except (OSError, ValueError, TypeError):
            return {}


def _wanted(package: Package) -> str:
    """Changes with the pinned version, and when a GPU's toolkit appears."""
    return f"{package.requirement} {builds_for(package, detect_gpus())[0].target}"


def _stamp(package: Package) -> int | None:
    """When the package's install was completed, or None if it was not."""
    folder_name = package.name.replace("-", "_")
    for site in filter(os.path.isdir, sys.path):
        for name in os.listdir(site):
            if name.lower().startswith(f"{folder_name}-") and name.endswith(".dist-info"):
                with suppress(FileNotFoundError):
                    return Path(site, name, "INSTALLER").stat().st_mtime_ns
    return None
