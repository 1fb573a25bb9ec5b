"""What the lab does with PyTorch or llama.cpp. Only a child process imports the modules in here."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from loadstone.files import writing_to
from loadstone.imports import quick_imports
from loadstone.models.loaders.quantized import KERNEL_ENVIRONMENT
from loadstone.process.child import Parent
from loadstone.process.oom import explaining_oom
from loadstone.process.warm_worker import WarmWorker
from loadstone.tasks import Task

# Its packer would otherwise be compiled first, which takes longer than it saves.
_ENVIRONMENT = KERNEL_ENVIRONMENT | {"GPTQMODEL_DISABLE_PACK_EXT": "1"}


def run_worker(warm_worker: WarmWorker, task: Task, where: tuple[Path, str], function: str, *arguments: object) -> Any:
    """Calls "module.function" with the arguments and a `Report`. `where` is the folder that it fills, and its flag."""
    task.report("Starting PyTorch")
    child = warm_worker.child(partial(_call, where, function, arguments), "lab", _ENVIRONMENT, task)
    try:
        return child.wait(task)
    finally:
        child.close()


def _call(where: tuple[Path, str], function: str, arguments: tuple[object, ...], parent: Parent) -> None:
    module, name = function.split(".")
    with quick_imports():
        work = getattr(import_module(f"{__name__}.{module}"), name)
    with writing_to(*where), explaining_oom():
        parent.send(work(*arguments, parent.report))
