"""Model downloads, one at a time, each a job that can be cancelled and resumed."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from loadstone.errors import BusyError
from loadstone.models.catalog.download import download_model
from loadstone.models.catalog.hub import look_up, repository_name
from loadstone.models.catalog.scan import Catalog
from loadstone.process.parent import run_job
from loadstone.tasks import Report, Task

log = logging.getLogger(__name__)


class Downloads:
    def __init__(self, catalog: Catalog) -> None:
        self.task: Task | None = None
        self.model_name: str | None = None  # what the last download brought
        self._catalog = catalog
        self._starting = threading.Lock()

    def start(
        self, repository: str, gguf: str | None = None, token: str | None = None, then: Callable[[str], object] = str
    ) -> Task:
        """`then` is given the model's name."""
        name = repository_name(repository)
        with self._starting:
            if self.task and self.task.running:
                raise BusyError(f"{self.task.title} is not finished. Wait for it, or cancel it.")
            self.model_name = None
            self.task = Task(f"Downloading {name}").start(lambda task: then(self.fetch(name, gguf, token, task)))
            return self.task

    def fetch(self, name: str, gguf: str | None, token: str | None, task: Task) -> str:
        """Download on this thread, and return the model's name in the catalog."""
        task.report("Looking it up")
        folder = self._folder(name)
        log.info("Downloading %s to %s", name, folder)
        self.model_name = run_job(partial(_download, name, gguf, token, folder), "download", task, online=True)
        return self.model_name

    def close(self) -> None:
        if self.task:
            self.task.cancel()

    def _folder(self, name: str) -> Path:
        folders = [root / name for root in self._catalog.roots]
        return next((folder for folder in folders if folder.is_dir()), folders[0])


def _download(name: str, gguf: str | None, token: str | None, folder: Path, report: Report) -> str:
    repository = look_up(name, token, report)
    variant = repository.variant(gguf)
    download_model(repository, variant, folder, token, report)
    return f"{name}/{variant.gguf}" if variant.gguf else name
