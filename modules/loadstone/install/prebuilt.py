"""Gets llama.cpp's prebuilt libraries, or takes the user's own, and notes what passed its trial and what did not."""

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from loadstone.files import locked, write_object
from loadstone.hardware.gpus import driver_gpus, is_same
from loadstone.install.errors import InstallError, PassingInstallError, UnreachableError
from loadstone.install.llama_source import fetch_source
from loadstone.install.packages import PackageStatus
from loadstone.install.releases import COMMIT, RELEASE_URL, TAG, Way, this_machine, ways_for
from loadstone.install.trial import try_libraries
from loadstone.installed import (
    MIRROR,
    RECORD_VERSION,
    Libraries,
    install_home,
    libraries_record,
    own_libraries,
    read_libraries,
    read_record,
)
from loadstone.tasks import Task

# Not the programs, nor their libraries. Only macOS's ggml is linked to its RPC backend, which Loadstone never uses.
_NEEDED = re.compile(
    r"(lib)?(llama|mtmd|ggml|ggml-(?!rpc\.(so|dll))[\w.-]+|omp[\w.]*|cudart\w*|cublas\w*)(\.\d+)*\.(so|dll|dylib)(\.\d+)*"
    r"|LICENSE.*"
)
BY_HAND = f"Put llama.cpp's release {TAG} in a folder for --llama-cpp, or name a mirror with --llama-cpp-mirror."


def status() -> PackageStatus:
    record = read_record(libraries_record())
    if own_libraries() and record.get("files") != _own_files():
        return PackageStatus("missing", f"The libraries in {own_libraries()} have not been tried yet.")
    problems = record.get("problems", ())
    faster = " ".join(problem for problem in problems if not problem.startswith("The CPU build"))
    if read_libraries():
        return PackageStatus("ready", record["note"], faster)
    return PackageStatus("failed" if problems else "missing", " ".join(problems), faster)


def is_due(*, retry: bool, only_for_gpu: bool) -> bool:
    """`only_for_gpu` is for an environment that has a compiled llama.cpp for the CPU already."""
    record = read_record(libraries_record())
    if only_for_gpu and not any(way.needs_gpu for way in ways_for(this_machine())[0]):
        return False
    if record.get("wanted") != _wanted() or (record["folder"] and not read_libraries()):
        return True
    return bool(record["passing"] or (record["problems"] and (retry or own_libraries())))


def install(task: Task, *, retry: bool = False, only_for_gpu: bool = False) -> None:
    """It notes a failure, and raises none: compiling may follow."""
    with locked(install_home() / "llama.cpp.lock"):
        if not is_due(retry=retry, only_for_gpu=only_for_gpu):  # another Loadstone has done it meanwhile
            return
        if folder := own_libraries():
            _take_own(folder, task)
        else:
            _take_first_that_works(task, retry, only_for_gpu)


def forget() -> None:
    """Once llama.cpp has been compiled for this machine."""
    libraries_record().unlink(missing_ok=True)
    _remove_all_but(None)


def _take_own(folder: Path, task: Task) -> None:
    try:
        if not any(folder.glob("*ggml-base.*")):
            raise InstallError("It holds no shared libraries of llama.cpp.")
        if not find_spec("llama_cpp"):
            fetch_source(task)
        libraries = try_libraries(folder, task, needs_gpu=False)
    except InstallError as error:
        cure = f"Give --llama-cpp a build of commit {COMMIT} with BUILD_SHARED_LIBS, or leave the flag out."
        _note(None, "", [f"{folder} cannot be used. {error} {cure}"])
    else:
        _note(libraries, f"Your libraries in {folder}, {_where(libraries)}", [])


def _take_first_that_works(task: Task, retry: bool, only_for_gpu: bool) -> None:
    (ways, problems), earlier = ways_for(this_machine()), read_record(libraries_record())
    is_as_before = earlier.get("wanted") == _wanted() and not retry
    refused: dict[str, str] = earlier["refused"] if is_as_before else {}  # these would only fail again
    kept, passing, is_offline = read_libraries(), False, False
    if not ways:
        problems.append("llama.cpp has no prebuilt libraries for this system.")
    for way in (way for way in ways if way.needs_gpu or not only_for_gpu):
        folder = install_home() / f"llama-{TAG}-{way.name.lower()}"
        if way.name in refused or (is_offline and not folder.is_dir()):
            problems += [refused[way.name]] if way.name in refused else []
            continue
        try:
            libraries = kept if is_as_before and kept and kept.folder == folder else _get(way, folder, task)
        except InstallError as error:
            problems.append(f"The {way.name} build: {error}")
            is_offline = is_offline or isinstance(error, UnreachableError)
            if isinstance(error, PassingInstallError):
                passing = True
            else:
                refused[way.name] = problems[-1]
            continue
        note = "Prebuilt for the CPU." if way.name == "CPU" else f"Prebuilt for {way.name}, {_where(libraries)}"
        _note(replace(libraries, folder=Path(folder.name)), note, problems, refused, passing)
        _remove_all_but(folder)
        return
    _note(None, "", problems, refused, passing)
    _remove_all_but(None)


def _get(way: Way, folder: Path, task: Task) -> Libraries:
    from loadstone.install.archives import fetch, staged  # late, as the HTTP client is slow to import
    from loadstone.install.index import client_for, pip_settings

    if folder.is_dir():
        return _try(way, folder, task)
    mirror = os.environ.get(MIRROR) or RELEASE_URL
    with client_for(pip_settings()) as client, staged(folder) as stage:
        for archive in way.archives:
            fetch(client, f"{mirror.rstrip('/')}/{archive.name}", archive, stage, needed_name, task)
        return _try(way, stage, task)


def _try(way: Way, folder: Path, task: Task) -> Libraries:
    task.report("Fetching its Python binding")
    fetch_source(task)
    libraries = try_libraries(folder, task, needs_gpu=way.needs_gpu)
    if way.name == "Vulkan" and libraries.devices[0].integrated:
        for card in driver_gpus():
            if not any(is_same(card, device) for device in libraries.devices):
                raise InstallError(f"It does not find the {card.name}. Install that card's Vulkan driver.")
    return libraries


def needed_name(member: str) -> str | None:
    name = member.rpartition("/")[2]
    return name if _NEEDED.fullmatch(name) else None


def _where(libraries: Libraries) -> str:
    names = " and ".join(dict.fromkeys(device.name for device in libraries.devices))
    if libraries.cpu_is_faster:
        return f"on the CPU, which was timed faster than the {names}."
    if libraries.devices and libraries.devices[0].integrated and libraries.devices[0].backend != "MTL":
        return f"on the {names}, which was timed faster than the CPU."
    return f"on the {names or 'CPU'}."


def _wanted() -> str:
    """Changes with whatever could change the outcome."""
    machine = this_machine()
    cards = [(card.name, card.driver) for card in machine.nvidia]
    return _digest(ways_for(machine), cards, _own_files() or os.environ.get(MIRROR))


def _own_files() -> str | None:
    if (own := own_libraries()) is None:
        return None
    files = sorted((path.name, path.lstat().st_mtime_ns) for path in own.glob("*") if needed_name(path.name))
    return _digest(COMMIT, own, files)


def _digest(*facts: object) -> str:
    """Not the facts themselves, as a mirror's address may hold a password."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _note(
    libraries: Libraries | None,
    note: str,
    problems: Sequence[str],
    refused: dict[str, str] | None = None,
    passing: bool = False,
) -> None:
    record = {"version": RECORD_VERSION, "wanted": _wanted(), "note": note, "problems": problems, "passing": passing}
    found = asdict(libraries) | {"folder": str(libraries.folder)} if libraries else {"folder": None}
    write_object(libraries_record(), record | found | {"refused": refused or {}, "files": _own_files()})


def _remove_all_but(kept: Path | None) -> None:
    for folder in install_home().glob(f"llama-{TAG}-*"):
        if folder != kept:
            shutil.rmtree(folder, ignore_errors=True)  # Windows keeps what a running model has loaded
