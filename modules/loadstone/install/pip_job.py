"""Installs one package into the running environment. Runs in a child process, at the lowest priority."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from loadstone.install.environment import forget_half_installed
from loadstone.install.errors import InstallError, PassingInstallError
from loadstone.install.packages import Build, Package
from loadstone.process.child import give_way
from loadstone.tasks import Report

_NETWORK_SIGNS = ("Retrying (Retry(", "ConnectionError", "NewConnectionError", "ReadTimeoutError", "No space left")


def install(package: Package, builds: Sequence[Build], log_path: Path, report: Report) -> Build:
    give_way()
    log_path.write_text("")
    for build in builds[:-1]:
        try:
            return _install(package, build, log_path, report)
        except PassingInstallError:
            raise
        except InstallError:
            continue
    return _install(package, builds[-1], log_path, report)


def _install(package: Package, build: Build, log_path: Path, report: Report) -> Build:
    forget_half_installed(Path(sys.prefix))
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    own = {name.split("==")[0] for name in (package.name, *package.companions)}
    installed = {(found.name or "").lower().replace("_", "-"): found.version for found in metadata.distributions()}
    if package.name in installed:
        _run([*pip, "uninstall", "--yes", package.name], build, log_path, report)
    with tempfile.TemporaryDirectory() as folder:
        # The app is running from this environment, so nothing in it may change version.
        constraints = Path(folder) / "constraints.txt"
        constraints.write_text("".join(f"{name}=={v}\n" for name, v in installed.items() if name and name not in own))
        # pip's cache of built wheels does not know what a wheel was built for.
        fresh = ["--no-cache-dir"] if build.environment else []
        _run([*pip, "install", *fresh, "-c", str(constraints), package.requirement, *package.companions],
             build, log_path, report)  # fmt: skip
    report("Checking that it works", None)
    _run([sys.executable, "-P", "-c", f"import {package.module}"], build, log_path, report)
    return build


def _run(command: list[str], build: Build, log_path: Path, report: Report) -> None:
    # GPTQModel refuses to start on two cores unless told how many workers to use.
    environment = {"GPTQMODEL_CPU_WORKERS": "2", **os.environ, **build.environment}
    lines = []
    with (
        log_path.open("a", encoding="utf-8", buffering=1) as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, text=True, errors="replace"
        ) as process,
    ):
        for line in process.stdout or ():
            log.write(line)
            lines.append(line.strip())
            if line.startswith(("Collecting", "Installing collected")):
                report("Downloading" if line.startswith("Collecting") else "Installing", None)
            elif "Building wheel for" in line:
                report("Compiling, which can take ten minutes", None)
    if process.returncode:
        if sign := next((sign for sign in _NETWORK_SIGNS if any(sign in line for line in lines)), None):
            cause = "The disk is full" if sign == "No space left" else "The package index cannot be reached"
            raise PassingInstallError(f"{cause}. It is tried again at the next start.")
        errors = [line for line in lines if "error" in line.lower()] or lines or ["it ended without a word"]
        raise InstallError(errors[-1][:300].rstrip(".") + ".")
