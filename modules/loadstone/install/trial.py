"""Tries a folder of llama.cpp's libraries in a child process, which a bad one may crash or hang."""

import os
import shutil
from functools import partial
from pathlib import Path

from loadstone.errors import CancelledError, LoadstoneError
from loadstone.hardware import usable_cores
from loadstone.install.errors import DiskFullError, InstallError
from loadstone.install.releases import COMMIT, TAG
from loadstone.installed import OWN_LIBRARIES, Libraries, install_home
from loadstone.process.child import Parent
from loadstone.process.parent import Child
from loadstone.tasks import Task

_LONGEST_SECONDS = 900  # a driver may take minutes to compile CUDA's kernels for its card, once
_SHORTEST_COMMIT = 7
_CURES = {
    "libgomp": "Install libgomp1, or your system's OpenMP runtime.",
    "GLIBC": "It was built for a newer system than this.",
    "Could not find module": "Install Microsoft's Visual C++ Redistributable.",
}


def try_libraries(folder: Path, task: Task, *, needs_gpu: bool) -> Libraries:
    """The caller holds the lock on the libraries."""
    task.report("Trying its libraries")
    (scratch := install_home() / "trial").mkdir(exist_ok=True)
    child = Child(partial(_try, COMMIT, folder, scratch, needs_gpu), "llama.cpp trial")
    try:
        libraries: Libraries = child.wait(task, _LONGEST_SECONDS)
        return libraries
    except TimeoutError:
        raise InstallError("It hung in its trial. Update the GPU's driver.") from None
    except (CancelledError, DiskFullError):
        raise
    except LoadstoneError as error:
        cure = next((cure for sign, cure in _CURES.items() if sign in str(error)), "")
        raise InstallError(f"{error} {cure}".strip()) from None
    finally:
        child.close()
        shutil.rmtree(scratch, ignore_errors=True)


def _try(wanted: str, folder: Path, scratch: Path, needs_gpu: bool, parent: Parent) -> None:
    os.environ[OWN_LIBRARIES] = str(folder)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # that is for one run, and the outcome is kept
    try:
        from loadstone.runtimes.llama_cpp import libraries

        # Before the binding is imported: with another commit's structures it could corrupt memory.
        commit = libraries.commit().removesuffix("-dirty")
        if len(commit) < _SHORTEST_COMMIT or not (wanted.startswith(commit) or commit.startswith(wanted)):
            raise InstallError(f"It is llama.cpp {commit}, and Loadstone needs {wanted}, which is release {TAG}.")
        devices = tuple(libraries.gpu_devices())
        if not libraries.has_cpu_backend() or (needs_gpu and not devices):
            lack = "It finds no GPU that it can use" if libraries.has_cpu_backend() else "Its CPU backend does not load"
            reasons = "; ".join(libraries.why_backends_fail()[:2])
            raise InstallError(f"{lack} ({reasons})." if reasons else f"{lack}. Update the GPU's driver.")
        from loadstone.runtimes.llama_cpp import trial
    except (OSError, AttributeError, RuntimeError) as error:
        raise InstallError(f"It does not load ({str(error).replace(f'{folder}{os.sep}', '')}).") from None
    try:
        trial.check_decode(scratch, usable_cores(), on_gpu=bool(devices))
        cpu_is_faster = False
        if devices and devices[0].integrated and devices[0].backend != "MTL":
            parent.report("Timing the integrated graphics against the CPU")
            on_cpu, on_gpu = trial.time_turns(scratch, usable_cores())
            cpu_is_faster = on_cpu < on_gpu
    except OSError as error:
        raise DiskFullError(f"{scratch.parent} cannot be written to: {error}. Free some space there.") from None
    parent.send(Libraries(folder, devices, cpu_is_faster))
