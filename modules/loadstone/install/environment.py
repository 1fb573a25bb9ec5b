"""Creates a checkout's .venv and moves the running script into it. Standard library only."""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

from loadstone.errors import LoadstoneError
from loadstone.files import locked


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
        print(f"Installing {file.name}. This is done once, and can take several minutes.", flush=True)
        _install_gpu_torch(python, file)
        if subprocess.call([python, "-m", "pip", "install", "--disable-pip-version-check", "-r", file]):
            raise LoadstoneError(
                f"pip could not install {file.name}; its reason is above. Check the network, and that about 8 GB "
                "of disk is free. Then run the same command again: it resumes."
            )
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


def needs_vendor_torch(platform: str, has_nvidia: bool, has_amd: bool) -> bool:
    """The default PyTorch build drives NVIDIA cards on Linux and Apple's GPUs, and nothing else."""
    return has_nvidia if platform == "win32" else platform == "linux" and has_amd and not has_nvidia


def _install_gpu_torch(python: Path, file: Path) -> None:
    pin = re.search(r"^torch==[\w.]+", file.read_text("utf-8", errors="replace"), re.MULTILINE)
    has_amd = Path("/dev/kfd").exists() and bool(shutil.which("rocminfo") or Path("/opt/rocm").exists())
    if not pin or not needs_vendor_torch(sys.platform, bool(shutil.which("nvidia-smi")), has_amd):
        return
    print("Fetching the PyTorch build for this machine's GPU.", flush=True)
    # uv knows which build suits the installed driver.
    if subprocess.call([python, "-m", "pip", "install", "uv"]) or subprocess.call(
        [python, "-m", "uv", "pip", "install", "--python", python, "--torch-backend=auto", pin[0]]
    ):
        print("That failed, so the default build is used. The torch loaders will run on the CPU.", flush=True)
