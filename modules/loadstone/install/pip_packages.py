"""The packages that pip installs: the state of each, whether it is due, and the record of its install."""

import os
import sys
from contextlib import suppress
from functools import partial
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from loadstone.errors import CancelledError, LoadstoneError
from loadstone.files import locked, write_object
from loadstone.hardware.gpus import driver_gpus, torch_build, torch_problem
from loadstone.install.builds import Build, builds_for, torch_advice
from loadstone.install.errors import PassingInstallError
from loadstone.install.packages import LLAMA_CPP, TORCH, Package, PackageStatus
from loadstone.install.pip_job import install
from loadstone.installed import RECORD_VERSION, read_record
from loadstone.process.parent import run_job
from loadstone.tasks import Task


class _Installed(NamedTuple):
    version: str
    stamp: int  # when its install was completed


class PipPackages:
    """With no `records`, the environment is its owner's, and is only looked at."""

    def __init__(self, records: Path | None) -> None:
        self._records = records

    def status(self, package: Package) -> PackageStatus:
        record, stamp = self._record(package), self._stamp(package)
        if stamp and record.get("stamp") != stamp:  # installed by hand, and left as it is
            return PackageStatus("ready")
        if record.get("state") in ("ready", "failed") and (stamp or record["state"] == "failed"):
            return PackageStatus(record["state"], record.get("detail", ""), record.get("faster", ""))
        by_hand = f"`pip install {' '.join((package.requirement, *package.companions))}` in Loadstone's environment."
        if self._records:  # a server may be installing it now, and a second pip would get in its way
            return PackageStatus("missing", f"Start Loadstone without --no-install, or run {by_hand}")
        return PackageStatus("missing", f"Run {by_hand}")

    def is_due(self, package: Package, retry: bool) -> bool:
        if self._records is None:
            return False
        record, stamp = self._record(package), self._stamp(package)
        if stamp and package == TORCH and record.get("state") != "failed":
            return _torch_could_be_better() and (retry or record.get("wanted") != _wanted(package))
        if stamp and record.get("stamp") != stamp:
            return False
        if record.get("wanted") != _wanted(package):
            return True
        return (retry or record["passing"]) if record.get("state") == "failed" else not stamp

    def compiled_for(self) -> str | None:
        """What the llama.cpp in this environment is for: "cpu", or "other" for a GPU or a build by hand."""
        if self.status(LLAMA_CPP).state != "ready":
            return None
        record = self._record(LLAMA_CPP)
        if record.get("stamp") != self._stamp(LLAMA_CPP):
            return "other"
        if not record["wanted"].startswith(f"{LLAMA_CPP.requirement} "):
            return None
        return "cpu" if record["detail"].startswith("Built for the CPU") else "other"

    def install(self, package: Package, task: Task, *, best_only: bool = False) -> Build | None:
        """None if another Loadstone has done it meanwhile."""
        assert self._records is not None
        task.report("Waiting for its turn")
        before, log_path = self._stamp(package), self._records / f"{package.name}.log"
        with locked(self._records / "packages.lock"):
            if self._stamp(package) != before:
                return None
            task.report("Starting")
            builds = builds_for(package, driver_gpus())[: 1 if best_only else None]
            try:
                build = run_job(partial(install, package, builds, log_path), "installer", task, own_session=True)
            except CancelledError:
                raise
            except LoadstoneError as error:
                passing = isinstance(error, PassingInstallError)
                more = (
                    "It is tried again at the next start." if passing else f"{package.cure} The log is in {log_path}."
                )
                detail = f"{error} {more.strip()}"
                # A PyTorch that worked before, and that pip has not touched, still does.
                if package != TORCH or not before or self._stamp(package) != before or not passing:
                    self._note(package, state="failed", detail=detail, passing=passing)
                raise LoadstoneError(detail) from None
            invalidate_caches()  # so that `find_spec` sees it
            faster = torch_advice(driver_gpus()) if package == TORCH else ""
            self._note(package, state="ready", detail=build.note, faster=faster)
            return build

    def _note(self, package: Package, **outcome: object) -> None:
        assert self._records is not None
        record = {"version": RECORD_VERSION, "wanted": _wanted(package), "stamp": self._stamp(package), **outcome}
        with suppress(OSError):  # the disk is full, which the task says
            write_object(self._records / f"{package.name}.json", record)

    def _record(self, package: Package) -> dict[str, Any]:
        return read_record(self._records / f"{package.name}.json") if self._records else {}

    def _stamp(self, package: Package) -> int | None:
        """When its install was completed, or None if it was not."""
        if package == TORCH and self._records is None:
            return 1 if find_spec("torch") else None
        pins = _pins(package) if package == TORCH else [package.name]
        found = [_installed(name) for name in pins]
        return found[0].stamp if found[0] and all(found) else None


def _wanted(package: Package) -> str:
    """Changes with the pinned version, and when a GPU, its driver or its toolkit does."""
    gpus = driver_gpus() if package in (LLAMA_CPP, TORCH) else ()
    pins = (package.requirement, *package.companions) if package == TORCH else (package.requirement,)
    return " ".join((*pins, builds_for(package, gpus)[0].target))


def _torch_could_be_better() -> bool:
    """Its pins have moved, or it cannot use a GPU that another build could."""
    for name, version in _pins(TORCH).items():
        if (found := _installed(name)) is None or found.version.partition("+")[0] != version:
            return True
    gpus = driver_gpus()
    if not gpus or not all(torch_problem(torch_build(), gpu) for gpu in gpus):
        return False
    best = builds_for(TORCH, gpus)[0]
    return best.target != "cpu" and not (best.target == "default" and sys.platform == "win32")


def _pins(package: Package) -> dict[str, str]:
    return dict(pin.split("==") for pin in (package.requirement, *package.companions))


def _installed(package_name: str) -> _Installed | None:
    start = f"{package_name.replace('-', '_')}-"
    for site in filter(os.path.isdir, sys.path):
        for name in os.listdir(site):
            if name.lower().startswith(start) and name.endswith(".dist-info"):
                with suppress(FileNotFoundError):
                    stamp = Path(site, name, "INSTALLER").stat().st_mtime_ns
                    return _Installed(name[len(start) :].removesuffix(".dist-info"), stamp)
    return None
