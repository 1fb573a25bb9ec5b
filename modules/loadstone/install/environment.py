"""Creates a checkout's .venv and moves the running script into it. Standard library only."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import venv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from loadstone.errors import LoadstoneError
from loadstone.files import locked
from loadstone.install.errors import InstallError
from loadstone.install.pip import pip_install, run_logged
from loadstone.tasks import Report

_LINE_WIDTH = 60


def environment_of(root: Path) -> Path:
    return root / ".venv"


def records_of(environment: Path) -> Path:
    """Where finished installs are noted. They go with the environment when that is deleted."""
    return environment / "loadstone"


def is_inside(environment: Path) -> bool:
    return Path(sys.prefix).resolve() == environment.resolve()


def enter_environment(root: Path, requirement_files: Sequence[str]) -> None:
    """Returns only inside .venv, with the requirements installed. Otherwise the script starts again there."""
    environment = environment_of(root)
    python = environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    files = [root / name for name in requirement_files]
    try:
        if not (python.exists() and all(_is_installed(environment, file) for file in files)):
            with locked(records_of(environment) / "lock"):
                _install(environment, python, files)
    except KeyboardInterrupt:
        sys.exit("\nThe install was interrupted. Run the same command again to resume it.")
    except (LoadstoneError, OSError) as error:
        sys.exit(f"\n{error}")
    if is_inside(environment):
        return
    command = [str(python), *sys.argv]
    sys.stdout.flush()
    if sys.platform == "win32":  # its exec leaves the console behind; Ctrl+C reaches the child by itself
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command))
    os.execv(python, command)


def forget_half_installed(environment: Path) -> None:
    """pip writes INSTALLER and RECORD last, yet takes a package without them for installed."""
    for pattern in ("lib/*/site-packages/*.dist-info", "Lib/site-packages/*.dist-info"):
        for folder in environment.glob(pattern):
            if not all(
                (folder / name).is_file() and (folder / name).stat().st_size for name in ("INSTALLER", "RECORD")
            ):
                shutil.rmtree(folder)


def _stamp(environment: Path, file: Path) -> Path:
    return records_of(environment) / f"{file.name}.sha256"


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _is_installed(environment: Path, file: Path) -> bool:
    stamp = _stamp(environment, file)
    return stamp.is_file() and stamp.read_text() == _digest(file)


def _install(environment: Path, python: Path, files: Sequence[Path]) -> None:
    forget_half_installed(environment)
    if not python.exists() or subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
        _create(environment)
    for file in files:
        if _is_installed(environment, file):
            continue
        log_path = records_of(environment) / f"{file.stem}.log"
        log_path.unlink(missing_ok=True)
        print(f"Installing {file.name}. This is done once, and the log is in {log_path}", flush=True)
        try:
            with _progress() as report:
                run_logged(pip_install(python, "-r", file), log_path, report)
        except InstallError as error:
            raise LoadstoneError(
                f"{file.name} could not be installed. {error} Then run the same command again: it resumes."
            ) from None
        _stamp(environment, file).write_text(_digest(file))


def _create(environment: Path) -> None:
    print(f"Creating {environment}", flush=True)
    for stamp in records_of(environment).glob("*.sha256"):
        stamp.unlink()
    for link in environment.glob("bin/python*"):
        if not link.exists():  # it points at a Python that has been removed
            link.unlink()
    try:
        venv.create(environment, with_pip=True, symlinks=sys.platform != "win32")
    except (subprocess.CalledProcessError, SystemExit):
        raise LoadstoneError(
            "Python could not create a virtual environment with pip in it. On Debian and Ubuntu, install "
            "python3-venv. Then run the same command again."
        ) from None


@contextmanager
def _progress() -> Iterator[Report]:
    """One line that is written over on a terminal. A log gets each kind of step once."""
    on_terminal, seen = sys.stdout.isatty(), set[str]()

    def report(step: str, _: float | None) -> None:
        if on_terminal:
            print(f"  {step:{_LINE_WIDTH}.{_LINE_WIDTH}}", end="\r", flush=True)
        elif (kind := step.split()[0]) not in seen:
            seen.add(kind)
            print(f"  {kind}", flush=True)

    try:
        yield report
    finally:
        if on_terminal:
            report("", None)
