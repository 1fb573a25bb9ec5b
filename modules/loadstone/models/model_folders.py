"""The model folders that administrators add while the app runs, and other apps' folders to offer them."""

import os
from dataclasses import dataclass
from pathlib import Path

from loadstone.errors import LoadstoneError
from loadstone.files import whole_text
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.listing import list_folder
from loadstone.models.catalog.scan import Catalog
from loadstone.people import require_admin
from loadstone.preferences import Preferences
from loadstone.settings import App, Settings

_MOST_NAMES = 20_000  # files and folders. The open page has every one looked at again every few seconds


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    models: list[ModelEntry]  # those that can be loaded
    app: App | None
    is_added: bool = False  # in the page, so it can be removed there

    @property
    def size(self) -> int:
        """Ollama's names may share their weights."""
        return sum({entry.files: entry.size for entry in self.models}.values())

    @property
    def exists(self) -> bool:
        return os.path.isdir(self.path)


class ModelFolders:
    def __init__(self, settings: Settings, preferences: Preferences, catalog: Catalog) -> None:
        self._settings, self._preferences, self._catalog = settings, preferences, catalog
        self._others: dict[Path, Catalog] = {}  # kept, so that a model's headers are read once

    def in_use(self) -> list[ModelFolder]:
        apps = {store.path: store.app for store in self._settings.stores}
        return [
            ModelFolder(root, _usable(entries), apps.get(root), is_added=root not in self._settings.model_dirs)
            for root, entries in self._catalog.scan_by_root().items()
        ]

    def offered(self) -> list[ModelFolder]:
        """Other apps' folders that have a model, and are not in use."""
        offers: dict[str, ModelFolder] = {}
        for store in self._settings.stores:
            path, real_path = store.path, os.path.realpath(store.path)
            if real_path in offers or not os.path.isdir(path) or self._catalog.includes(path) or _is_too_large(path):
                continue
            catalog = self._others.setdefault(path, Catalog([path], trusts_code=self._settings.trust_remote_code))
            entries = catalog.scan()
            # /var/lib/ollama is the store on some systems, and holds it on others.
            if (models := _usable(entries)) and not any(
                models[0].files == one.models[0].files for one in offers.values()
            ):
                offers[real_path] = ModelFolder(path, models, store.app)
        return list(offers.values())

    def add(self, text: str) -> None:
        """Its models are used where they lie. Nothing is downloaded to it."""
        require_admin("add a model folder")
        path = _folder_named(text)
        if self._catalog.includes(path):
            raise LoadstoneError(f"{path} is among the model folders already.")
        if _is_too_large(path):
            raise LoadstoneError(
                f"{path} holds more than {_MOST_NAMES:,} files and folders. Add the one in it that has the models."
            )
        self._preferences.add_model_dir(path)

    def remove(self, text: str) -> None:
        """Its files stay, and so does a model that is loaded from it."""
        self._preferences.remove_model_dir(Path(text))

    def decline(self, text: str) -> None:
        require_admin("decline a model folder")
        for store in self._settings.stores:
            if str(store.path) == text:
                self._preferences.decline_model_dir(store.path)


def _usable(entries: list[ModelEntry]) -> list[ModelEntry]:
    return [entry for entry in entries if not entry.problem]


def _folder_named(text: str) -> Path:
    text = text.strip().strip("\"'")  # Windows copies a path in quotes
    path = Path(os.path.expanduser(text))
    if not text.isprintable() or not path.is_absolute():
        example = Path.home() / "models"
        raise LoadstoneError(f"Give the folder's whole path on the machine that runs Loadstone, such as {example}.")
    try:
        os.scandir(path).close()
    except NotADirectoryError:
        raise LoadstoneError(f"{path} is a file. Give the folder that holds it.") from None
    except OSError as error:
        raise LoadstoneError(
            f"{whole_text(text[:300])} cannot be read: {error.strerror}. It must be on the machine that runs "
            "Loadstone, and open to its account."
        ) from None
    return path


def _is_too_large(root: Path) -> bool:
    waiting, seen, names = [root], set(), 0
    while waiting and names <= _MOST_NAMES:
        if (listing := list_folder(waiting.pop())).real_path not in seen:
            seen.add(listing.real_path)
            names += len(listing.files) + len(listing.folders)
            waiting += (listing.path / name for name in listing.folders)
    return names > _MOST_NAMES
