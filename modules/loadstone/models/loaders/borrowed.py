"""Folders that lend a model its config or its tokenizer."""

from functools import partial
from pathlib import Path

from loadstone.errors import LoadError
from loadstone.models.catalog.download import download_files
from loadstone.models.catalog.hub import DownloadError, look_up, repository_name
from loadstone.models.catalog.scan import Catalog
from loadstone.process.parent import run_job
from loadstone.settings import Settings
from loadstone.tasks import Report, Task

_WHOLE = ".complete"


def borrowed_folder(name: str, trusted: bool, catalog: Catalog, settings: Settings, task: Task | None) -> Path:
    """A folder under the model folders, or a repository's small files. Only a `trusted` name may be a path."""
    if trusted and Path(name).is_absolute():
        if not Path(name).is_dir():
            raise LoadError(f"There is no folder {name}. Give the one that it has moved to.")
        return Path(name)
    if folder := catalog.folder(name):
        return folder
    try:
        folder = settings.data_dir / "borrowed" / repository_name(name)
        if not (folder / _WHOLE).is_file():
            if task is None:
                raise LoadError(f"The config of {name} is fetched at the first load. Until then there is no estimate.")
            task.report(f"Fetching the config and tokenizer of {name}")
            run_job(partial(_fetch, name, folder), "download", task, online=True)
    except DownloadError as error:
        raise LoadError(f"There is no folder named '{name}' in the model folders. {error}") from None
    return folder


def _fetch(name: str, folder: Path, report: Report) -> None:
    repository = look_up(name, None, report)
    download_files(repository, repository.small_files(), folder, None, report)
    (folder / _WHOLE).touch()
