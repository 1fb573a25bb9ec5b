"""Model downloads, as jobs that take turns. One that is cancelled can be resumed."""

import logging
from functools import partial
from pathlib import Path

from loadstone.jobs import Job, Jobs
from loadstone.models.catalog.download import download_model
from loadstone.models.catalog.hub import look_up, repository_name
from loadstone.models.catalog.scan import Catalog
from loadstone.process.parent import run_job
from loadstone.tasks import Report, Task

log = logging.getLogger(__name__)


class DownloadJob(Job[str]):
    """Its result is the model's name in the catalog."""

    queue = "network"

    def __init__(self, repository: str, gguf: str | None, parent: Task | None = None) -> None:
        super().__init__(f"Downloading {repository}", (repository, gguf), parent)
        self.repository = repository


class Downloads:
    def __init__(self, catalog: Catalog, jobs: Jobs) -> None:
        self._catalog, self._jobs = catalog, jobs

    def start(self, repository: str, gguf: str | None = None, token: str | None = None) -> DownloadJob:
        job = DownloadJob(repository_name(repository), gguf)
        self._jobs.submit(job, partial(self._work, job.repository, gguf, token))
        return job

    def fetch(self, repository: str, parent: Task) -> str:
        """Download on this thread, as a stage of `parent`. Returns the model's name in the catalog."""
        return self._jobs.run(DownloadJob(repository, None, parent), partial(self._work, repository, None, None))

    def _work(self, name: str, gguf: str | None, token: str | None, task: Task) -> str:
        task.report("Looking it up")
        folder = self._folder(name)
        log.info("Downloading %s to %s", name, folder)
        return run_job(partial(_download, name, gguf, token, folder), "download", task, online=True)

    def _folder(self, name: str) -> Path:
        folders = [root / name for root in self._catalog.roots]
        return next((folder for folder in folders if folder.is_dir()), folders[0])


def _download(name: str, gguf: str | None, token: str | None, folder: Path, report: Report) -> str:
    repository = look_up(name, token, report)
    variant = repository.variant(gguf)
    download_model(repository, variant, folder, token, report)
    return f"{name}/{variant.gguf}" if variant.gguf else name
