"""Where a program's model and folders are."""

import os
from pathlib import Path

from loadstone.install.installer import Installer, managed_records
from loadstone.models.catalog.scan import Catalog
from loadstone.models.manager import ModelManager
from loadstone.settings import Settings, home_folder

PathLike = str | os.PathLike[str]


def settings_for(
    model: PathLike,
    data_dir: PathLike | None,
    softprompt_dir: PathLike | None,
    lora_dir: PathLike | None,
    trusts_code: bool,
) -> tuple[Settings, str]:
    """The settings, and the model's name under them. A folder that is not given is the app's own."""
    home, path = home_folder(), Path(model).expanduser().absolute()
    models, name = (path.parent, path.name) if path.exists() else (home / "models", str(model))

    def folder(given: PathLike | None, usual: str) -> Path:
        return Path(given).expanduser().absolute() if given else home / usual

    settings = Settings(
        model_dirs=(models,),
        softprompt_dir=folder(softprompt_dir, "softprompts"),
        extension_dir=home / "extensions",
        data_dir=folder(data_dir, "data"),
        lora_dir=folder(lora_dir, "loras"),
        trust_remote_code=trusts_code,
        spare_worker=False,
    )
    return settings, name


def manager_for(settings: Settings) -> ModelManager:
    catalog = Catalog(settings.model_dirs, trusts_code=settings.trust_remote_code)
    return ModelManager(settings, catalog, Installer(managed_records()))
