"""Installs packages in the background or when they are first needed, and knows the state of each."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from loadstone.errors import LoadstoneError
from loadstone.hardware.gpus import driver_gpus
from loadstone.install import prebuilt
from loadstone.install.builds import builds_for
from loadstone.install.environment import environment_of, is_inside, records_of
from loadstone.install.errors import DiskFullError, InstallError
from loadstone.install.llama_source import fetch_source, source_dir
from loadstone.install.packages import CONVERTER, LLAMA_CPP, PACKAGES, TORCH, Package, PackageStatus
from loadstone.install.pip_packages import PipPackages
from loadstone.installed import install_home, own_libraries, read_libraries
from loadstone.settings import checkout_root
from loadstone.tasks import Task

log = logging.getLogger(__name__)


def managed_records() -> Path | None:
    """Only the .venv that server.py made is ever changed. Any other environment is its owner's."""
    root = checkout_root()
    return records_of(environment_of(root)) if root and is_inside(environment_of(root)) else None


class Installer:
    def __init__(self, records: Path | None, packages: Sequence[Package] = PACKAGES) -> None:
        self.packages = packages
        self.on_ready: Callable[[Package], None] = lambda _: None
        self.installs_on_demand = True
        self.is_compiling = False  # llama.cpp, which takes too long for `auto` to wait
        self._has_pip, self._pip = records is not None, PipPackages(records)
        self._tasks: dict[Package, Task] = {}
        self._asked_for: set[Package] = set()
        self._last_pip: Task | None = None
        self._starting = threading.RLock()
        self._closed = False

    def can_install(self, package: Package) -> bool:
        return package.supported and (self._has_pip or package in (LLAMA_CPP, CONVERTER))

    def status(self, package: Package) -> PackageStatus:
        if not package.supported:
            return PackageStatus("unsupported", "It does not run on this kind of machine.")
        task, status = self._tasks.get(package), self._status_on_disk(package)
        if task and task.running:
            # While a faster llama.cpp is on its way, the one that is there serves. pip removes it first, though.
            if package == LLAMA_CPP and status.state == "ready" and (read_libraries() or not self.is_compiling):
                return replace(status, faster=f"A faster build is on its way: {task.detail}", fraction=task.fraction)
            return PackageStatus("installing", task.detail or "Waiting for its turn", fraction=task.fraction)
        if status.state == "ready":
            return status
        if task and task.state == "failed":
            return PackageStatus("failed", task.detail)
        if self._starts_on_demand(package):
            return PackageStatus("deferred", "It installs when it is first needed.")
        return status

    def start(self, *packages: Package, retry: bool = False) -> list[Task]:
        """Those that are due, or with none named, all but those that wait to be needed.

        What has failed for a lasting reason is repeated only with `retry`.
        """
        unasked = [one for one in self.packages if not one.on_demand or (retry and self.status(one).state == "failed")]
        with self._starting:
            before = [*self._tasks.values()]
            for package in packages or unasked:
                if (retry or package not in self._tasks) and not self._is_running(package):
                    self._start_if_due(package, retry)
            return [task for task in self._tasks.values() if task not in before]

    def start_after(self, first: Task | None) -> None:
        """The first model should not share the network with gigabytes that it does not need."""

        def wait_and_start(_: Task) -> None:
            if first:
                first.ended.wait()
            self.start()

        Task("Starting the installs").start(wait_and_start)

    def provide(self, package: Package, waiting: Task, *, compiling: bool = True) -> str | None:
        """Installs it if need be, and waits for it. Returns why it cannot be used, if it cannot.

        Without `compiling`, it waits only for llama.cpp's prebuilt libraries.
        """
        with self._starting:
            if package not in self._asked_for:
                self._asked_for.add(package)
                serves = package == LLAMA_CPP and self.status(package).state == "ready"
                if not serves and self._starts_on_demand(package):
                    self.start(package)
        while (status := self.status(package)).state == "installing" and (compiling or not self.is_compiling):
            waiting.raise_if_cancelled()
            waiting.report(f"Installing {package.title}. {status.detail}", status.fraction)
            self._tasks[package].ended.wait(0.2)
        return None if status.state == "ready" else status.explain(package.title)

    def close(self) -> None:
        with self._starting:
            self._closed = True
            for task in self._tasks.values():
                task.cancel()

    def _is_running(self, package: Package) -> bool:
        return package in self._tasks and self._tasks[package].running

    def _starts_on_demand(self, package: Package) -> bool:
        may = self.installs_on_demand or (package == LLAMA_CPP and own_libraries() is not None)
        return may and package in self.packages and package not in self._tasks and self._is_due(package, False)

    def _status_on_disk(self, package: Package) -> PackageStatus:
        by_hand = "Start Loadstone without --no-install."
        if package == CONVERTER:
            return PackageStatus("ready") if source_dir().is_dir() else PackageStatus("missing", by_hand)
        if package != LLAMA_CPP:
            return self._pip.status(package)
        downloaded = prebuilt.status()
        if downloaded.state == "ready" or own_libraries():
            return downloaded
        compiled = self._pip.status(package)
        if compiled.state == "ready":
            return replace(compiled, faster=downloaded.faster)
        if "failed" not in (downloaded.state, compiled.state):
            return PackageStatus("missing", by_hand)
        compiling = f"Compiling: {compiled.detail}" if compiled.state == "failed" else ""
        return PackageStatus("failed", " ".join(filter(None, (downloaded.detail, prebuilt.BY_HAND, compiling))))

    def _is_due(self, package: Package, retry: bool) -> bool:
        if self._closed or not self.can_install(package):
            return False
        if package == CONVERTER:
            return not source_dir().is_dir()
        if package == LLAMA_CPP:
            return self._prebuilt_is_due(retry) or self._compiling_is_due(retry)
        return self._pip.is_due(package, retry)

    def _prebuilt_is_due(self, retry: bool) -> bool:
        if own_libraries():
            return prebuilt.is_due(retry=retry, only_for_gpu=False)
        compiled = self._pip.compiled_for()
        if compiled == "other" or (os.environ.get("CMAKE_ARGS") and self._has_pip):
            return False
        return prebuilt.is_due(retry=retry, only_for_gpu=compiled == "cpu" and not read_libraries())

    def _compiling_is_due(self, retry: bool) -> bool:
        if own_libraries():
            return False
        if not os.environ.get("CMAKE_ARGS"):
            if sys.platform == "win32":  # pip would unpack its source in paths that are too long there
                return False
            if (libraries := read_libraries()) and (libraries.devices or not _has_gpu_toolkit()):
                return False
        return self._pip.is_due(LLAMA_CPP, retry)

    def _start_if_due(self, package: Package, retry: bool) -> None:
        if not self._is_due(package, retry):
            return
        task = Task(f"Installing {package.title}")
        if package == CONVERTER:
            work: Callable[[Task], object] = fetch_source
        elif package == LLAMA_CPP:
            work = partial(self._install_llama_cpp, retry)
        else:
            if package != TORCH and TORCH in self.packages:  # or pip might bring a PyTorch that does not suit
                self.start(TORCH)
            work, self._last_pip = partial(self._install_with_pip, package, self._last_pip), task
        self._tasks[package] = task
        log.info("%s in the background.", task.title)
        task.start(partial(self._run, package, work))

    def _run(self, package: Package, work: Callable[[Task], object], task: Task) -> None:
        try:
            work(task)
        except OSError as error:
            raise DiskFullError(f"{install_home()} cannot be written to: {error.strerror}. Free some space.") from None
        if (status := self._status_on_disk(package)).state != "ready":
            raise InstallError(status.detail)
        log.info("%s", " ".join(filter(None, (f"{package.title} is ready.", status.detail, status.faster))))
        task.state = "done"  # before the callback, which asks for the status
        self.on_ready(package)

    def _install_with_pip(self, package: Package, previous: Task | None, task: Task) -> None:
        if previous:
            previous.ended.wait()
        if package.on_demand and TORCH in self.packages and (why := self.provide(TORCH, task)):
            raise InstallError(why)
        self._pip.install(package, task)

    def _install_llama_cpp(self, retry: bool, task: Task) -> None:
        if self._prebuilt_is_due(retry):
            only_for_gpu = not (own_libraries() or read_libraries()) and self._pip.compiled_for() == "cpu"
            prebuilt.install(task, retry=retry, only_for_gpu=only_for_gpu)
        if not self._compiling_is_due(retry):
            return
        if (downloaded := prebuilt.status()).state == "failed":
            log.info("No prebuilt llama.cpp can be had, so it is compiled here. %s", downloaded.detail)
        self.is_compiling = True
        try:
            if TORCH in self.packages and downloaded.state != "ready":  # it answers meanwhile
                self.start(TORCH)
                self.provide(TORCH, task)
            with suppress(LoadstoneError):  # the status has it
                self._pip.install(LLAMA_CPP, task, best_only=downloaded.state == "ready")
                if downloaded.state == "ready":
                    prebuilt.forget()
            task.raise_if_cancelled()
        finally:
            self.is_compiling = False


def _has_gpu_toolkit() -> bool:
    return builds_for(LLAMA_CPP, driver_gpus())[0].target in ("cuda", "rocm")
