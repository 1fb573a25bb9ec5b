"""Model downloads, as jobs that take turns. One that is cancelled can be resumed."""

import logging
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from loadstone.files import read_object
from loadstone.jobs import Job, Jobs
from loadstone.models.catalog.download import download_files, download_model
from loadstone.models.catalog.hub import look_up, repository_name
from loadstone.models.catalog.repository import DownloadError, Repository
from loadstone.models.catalog.scan import Catalog
from loadstone.models.catalog.support import why_unloadable
from loadstone.process.child import Parent
from loadstone.process.parent import Child
from loadstone.tasks import Report, Task

log = logging.getLogger(__name__)


class DownloadJob(Job[str]):
    """Its result is the model's name in the catalog."""

    queue = "network"

    def __init__(self, repository: str, gguf: str | None, parent: Task | None = None) -> None:
        super().__init__(f"Downloading {repository}", (repository, gguf), parent)
        self.repository = repository
        self.gguf = gguf  # as it was asked for and, once the hub has answered, the file's own name
        self.total_bytes = 0  # from then on too

    @property
    def model_name(self) -> str:
        return f"{self.repository}/{self.gguf}" if self.gguf else self.repository

    @property
    def done_bytes(self) -> int:
        return self.total_bytes if self.state == "done" else int(self.total_bytes * (self.fraction or 0))


class Downloads:
    def __init__(self, catalog: Catalog, jobs: Jobs) -> None:
        self._catalog, self._jobs = catalog, jobs

    def start(self, repository: str, gguf: str | None = None, token: str | None = None) -> DownloadJob:
        """`gguf` is a file's name, a quantization such as Q4_K_M, or "latest" for the usual choice."""
        job = DownloadJob(repository_name(repository), gguf)
        self._jobs.submit(job, lambda _: self._work(job, token))
        return job

    def fetch(self, repository: str, parent: Task) -> str:
        """Download on this thread, as a stage of `parent`. Returns the model's name in the catalog."""
        job = DownloadJob(repository, None, parent)
        return self._jobs.run(job, lambda _: self._work(job, None))

    def _work(self, job: DownloadJob, token: str | None) -> str:
        job.report("Looking it up")
        folder = self._folder(job.repository)
        log.info("Downloading %s to %s", job.repository, folder)
        work = partial(_download, job.repository, job.gguf, token, folder, bool(self._catalog.has_added_loaders()))
        with closing(Child(work, "download", online=True)) as child:
            job.gguf, job.total_bytes = child.wait(job)
            child.wait(job)
        # Another model folder may have a model of that name, so that this one is listed with a number.
        path, entries = folder / (job.gguf or ""), self._catalog.scan()
        return next((entry.name for entry in entries if entry.path == path), job.model_name)

    def _folder(self, name: str) -> Path:
        """Where it has begun, unless that is in another app's store, or else in the first model folder."""
        stored = [entry.path for entry in self._catalog.scan() if entry.store]
        folders = [root / name for root in self._catalog.roots]
        ours = [folders[0], *(one for one in folders[1:] if not any(path.is_relative_to(one) for path in stored))]
        return next((folder for folder in ours if folder.is_dir()), folders[0])


def _download(name: str, gguf: str | None, token: str | None, folder: Path, any_type: bool, parent: Parent) -> None:
    repository = look_up(name, token, parent.report)
    variant = repository.variant(gguf)
    if not (variant.gguf or any_type or (folder / "config.json").is_file()):
        _refuse_unloadable(repository, token, parent.report)
    parent.send((variant.gguf, variant.size))
    download_model(repository, variant, folder, token, parent.report)
    parent.send(None)


def _refuse_unloadable(repository: Repository, token: str | None, report: Report) -> None:
    """By its config.json, before any weights are fetched."""
    with tempfile.TemporaryDirectory() as folder:
        download_files(repository, [repository.files["config.json"]], Path(folder), token, report)
        config = read_object(Path(folder, "config.json"))
    if why := why_unloadable(config, repository.files):
        raise DownloadError(f"{repository.name} is not downloaded, because it could not be loaded. {why}")
