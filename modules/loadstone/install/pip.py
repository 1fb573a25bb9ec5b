"""Runs pip with its output in a log, and tells its progress and its failure in a few words. Standard library only."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from loadstone.install.errors import DiskFullError, InstallError, UnreachableError
from loadstone.tasks import Report

_NETWORK_SIGNS = re.compile(r"Retrying \(Retry\(|ConnectionError|ReadTimeoutError|IncompleteRead|DO NOT MATCH THE HASH")
_DISK_SIGNS = re.compile("No space left|not enough space|Disk quota exceeded")
_DOWNLOAD = re.compile(r"\s*Downloading (?:\S*/)?(\w+)-\S+ (\([\d.]+ [MG]B\))")


def pip_install(python: Path | str, *arguments: str | Path) -> list[str | Path]:
    # Python compiles what is imported, which is a small part. Where it may not keep that, pip does it all, once.
    bytecode = [] if sys.dont_write_bytecode else ["--no-compile"]
    return [python, "-m", "pip", "install", "--disable-pip-version-check", "--progress-bar=off", *bytecode, *arguments]


def run_logged(
    command: Sequence[str | Path], log_path: Path, report: Report, environment: Mapping[str, str] | None = None
) -> None:
    lines = []
    variables = {**os.environ, **(environment or {}), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=variables, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            lines.append(line.strip())
            _log(log_path, line)
            if step := _step(line):
                report(step, None)
    if not process.returncode:
        return
    if any(map(_DISK_SIGNS.search, lines)):
        raise DiskFullError("The disk is full. Free some space.")
    if any(map(_NETWORK_SIGNS.search, lines)):
        raise UnreachableError("The package index cannot be reached. Check the network.")
    errors = [line for line in lines if "error" in line.lower()] or lines or ["it ended without a word"]
    raise InstallError(errors[-1][:300].rstrip(".") + ".")


def _log(path: Path, line: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as log:
            log.write(line)
    except OSError:  # the disk is full, as pip is about to say
        return


def _step(line: str) -> str | None:
    if download := _DOWNLOAD.match(line):
        return f"Downloading {download[1]} {download[2]}"
    if line.startswith("Collecting"):
        return "Downloading"
    if line.startswith("Installing collected"):
        return "Unpacking"
    if "Building wheel for" in line:
        return "Compiling, which can take ten minutes" if "llama" in line else "Compiling"
    return None
