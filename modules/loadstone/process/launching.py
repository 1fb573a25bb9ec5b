"""The command line and the environment of every child process."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import loadstone

# The package's folder goes first only if it is not on the path already, so site-packages never hides the
# standard library.
_START = """import sys
if sys.argv[1] not in sys.path: sys.path.insert(0, sys.argv[1])
from loadstone.process.{module} import main
main()"""
_ENVIRONMENT = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as nvidia-smi, and so every plan, numbers the cards
    "GGML_NO_BACKTRACE": "1",  # or an abort starts a debugger, whose output buries the reason
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would spin against the runtime's
    "ORT_DISABLE_TELEMETRY": "1",  # ONNX Runtime, which reads replies aloud, would report to its maker
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",
    "TOKENIZERS_PARALLELISM": "false",
}


def child_environment(defaults: Mapping[str, str], *, online: bool = False) -> dict[str, str]:
    return {**defaults, **os.environ, **_ENVIRONMENT, **({} if online else {"HF_HUB_OFFLINE": "1"})}


def launch(
    module: str, role: str, environment: Mapping[str, str], *, own_session: bool = False, **streams: Any
) -> "subprocess.Popen[bytes]":
    """Runs that module's `main` in a new interpreter."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _START.format(module=module), str(Path(loadstone.__file__).parents[1]), role],
        env=environment,
        # A group of its own: Ctrl+C reaches the server alone, and one signal ends all that the child started.
        process_group=None if sys.platform == "win32" or own_session else 0,
        start_new_session=own_session,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        **streams,
    )
