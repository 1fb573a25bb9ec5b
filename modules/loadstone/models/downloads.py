"""Model downloads, as jobs that take turns. One that is cancelled can be resumed."""

import logging
import tempfile
from functools import partial
from pathlib import Path

from loadstone.files import read_object
from loadstone.jobs import Job, Jobs
from loadstone.models.catalog.download import download_files, download_model
from loadstone.models.catalog.hub import DownloadError, Repository, look_up, repository_name
from loadstone.models.catalog.scan import Catalog
from loadstone.models.catalog.support import why_unloadable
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
        any_type = bool(self._catalog.has_added_loaders())
        return run_job(partial(_download, name, gguf, token, folder, any_type), "download", task, online=True)

    def _folder(self, name: str) -> Path:
        folders = [root / name for root in self._catalog.roots]
        return next((folder for folder in folders if folder.is_dir()), folders[0])


def _download(name: str, gguf: str | None, token: str | None, folder: Path, any_type: bool, report: Report) -> str:
    repository = look_up(name, token, report)
    variant = repository.variant(gguf)
    if not (variant.gguf or any_type or (folder / "config.json").is_file()):
        _refuse_unloadable(repository, token, report)
    download_model(repository, variant, folder, token, report)
    return f"{name}/{variant.gguf}" if variant.gguf else name


def _refuse_unloadable(repository: Repository, token: str | None, report: Report) -> None:
    """By its config.json, before any weights are fetched."""
    with tempfile.TemporaryDirectory() as folder:
        download_files(repository, [repository.files["config.json"]], Path(folder), token, report)
        config = read_object(Path(folder, "config.json"))
    if why := why_unloadable(config):
        raise DownloadError(f"{repository.name} is not downloaded, because it could not be loaded. {why}")
