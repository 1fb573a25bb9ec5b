"""Installs one package into the running environment. Runs in a child process, at the lowest priority."""

import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from loadstone.install.builds import Build
from loadstone.install.environment import forget_half_installed
from loadstone.install.errors import DiskFullError, InstallError, UnreachableError
from loadstone.install.packages import TORCH, Package
from loadstone.install.pip import pip_install, run_logged
from loadstone.process.child import give_way
from loadstone.settings import checkout_root
from loadstone.tasks import Report


def install(package: Package, builds: Sequence[Build], log_path: Path, report: Report) -> Build:
    """The first of the builds that works."""
    give_way()
    log_path.unlink(missing_ok=True)
    for build in builds:
        try:
            _install(package, build, log_path, report)
            return build
        except InstallError as error:
            needs_same_index = isinstance(error, UnreachableError) and not build.uv_arguments
            if build is builds[-1] or needs_same_index or isinstance(error, DiskFullError):
                raise
        finally:
            forget_half_installed(Path(sys.prefix))
    raise AssertionError("there is no build")


def _install(package: Package, build: Build, log_path: Path, report: Report) -> None:
    def run(command: Sequence[str | Path]) -> None:
        # GPTQModel refuses to start on two cores unless told how many workers to use.
        run_logged(command, log_path, report, {"GPTQMODEL_CPU_WORKERS": "2", **build.environment})

    forget_half_installed(Path(sys.prefix))
    installed = {(found.name or "").lower().replace("_", "-"): found.version for found in metadata.distributions()}
    if package.name in installed and package != TORCH:  # pip would take another build of this version for done
        run([sys.executable, "-m", "pip", "uninstall", "--yes", package.name])
    with tempfile.TemporaryDirectory() as folder:
        (constraints := Path(folder) / "constraints.txt").write_text(_constraints(package, installed))
        pip = pip_install(sys.executable, "-c", constraints)
        if build.uv_arguments:
            run([*pip, "uv"])
            uv = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
            run([*uv, "-c", constraints, *build.uv_arguments])
        # pip's cache of built wheels does not know what a wheel was built for.
        fresh = ["--no-cache-dir"] if build.environment else []
        # With ===, a variant such as 2.1+cpu does not pass for the default build.
        wanted = package.requirement.replace("==", "===") if package == TORCH and not build.uv_arguments else None
        run([*pip, *fresh, wanted or package.requirement, *package.companions])
    report("Checking that it works", None)
    run([sys.executable, "-P", "-c", f"import {package.module}"])


def _constraints(package: Package, installed: dict[str, str]) -> str:
    """The app is running from this environment, so what it uses may not change version."""
    if package == TORCH and (root := checkout_root()):  # a new PyTorch brings new libraries of its own
        return (root / "requirements.txt").read_text()
    own = {name.split("==")[0] for name in (package.name, *package.companions)}
    return "".join(f"{name}=={version}\n" for name, version in installed.items() if name and name not in own)
