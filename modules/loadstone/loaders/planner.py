"""From a model's name and the user's choices to a job that a loader can plan."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from loadstone.catalog.entry import ModelEntry
from loadstone.catalog.hardware import Hardware, detect_hardware, private_memory
from loadstone.catalog.scan import Catalog
from loadstone.engine.json_vocabulary import TokenizerFiles
from loadstone.engine.model import Model
from loadstone.engine.recipes import GgmlRecipe
from loadstone.errors import LoadError
from loadstone.install.installer import Installer
from loadstone.install.packages import LLAMA_CPP
from loadstone.loaders.base import Job, Loader
from loadstone.loaders.options import resolve_options
from loadstone.loaders.registry import find_loader
from loadstone.loaders.remembered import Remembered
from loadstone.loaders.tokenizer import tokenizer_files
from loadstone.settings import Options, OptionValue, Settings
from loadstone.tasks import Task


class Planner:
    def __init__(self, settings: Settings, catalog: Catalog, installer: Installer, remembered: Remembered) -> None:
        self._settings, self._catalog, self._installer, self._remembered = settings, catalog, installer, remembered

    def unavailable(self) -> dict[str, str]:
        """Each runtime that cannot be used now, with the reason and the cure."""
        reasons = {}
        if (status := self._installer.status(LLAMA_CPP)).state != "ready":
            reasons["ggml"] = status.explain(LLAMA_CPP.name)
        if find_spec("torch") is None:
            reasons["torch"] = (
                "PyTorch is not installed. Run `pip install torch accelerate` in Loadstone's environment."
            )
        return reasons

    def why_not(self, loader: Loader, entry: ModelEntry | None) -> str | None:
        if entry and entry.format == "gguf" and not loader.opens_gguf:
            return f"The {loader.name} loader does not open GGUF files. Use llama.cpp or auto."
        return self.unavailable().get(loader.runtime or "")

    def choose(
        self, entry: ModelEntry, loader_name: str | None, given: Mapping[str, object]
    ) -> tuple[Loader, dict[str, OptionValue], dict[str, OptionValue]]:
        """The loader, the options to use, and those to remember: this run's defaults are not."""
        saved_loader, saved = self._remembered.choice(entry.name)
        loader = find_loader(loader_name or self._settings.default_loader or saved_loader)
        keep = resolve_options(loader.name, loader.options, saved, given)
        options = resolve_options(loader.name, loader.options, {**saved, **self._settings.default_options}, given)
        return loader, options, keep

    def job(self, entry: ModelEntry, loader: Loader, options: Options, resident: Model | None, task: Task) -> Job:
        if entry.problem:
            raise LoadError(f"{entry.name} cannot be loaded. {entry.problem}")
        if entry.packed:
            raise LoadError(
                f"{entry.name} holds {entry.precision} weights, which no loader here opens. "
                "Use a GGUF or the float version of the model."
            )
        if why := self.why_not(loader, entry):
            raise LoadError(why)
        recipe = resident.route.recipe if resident else None
        return Job(
            entry=entry,
            loader=loader.name,
            options=options,
            tokenizer=self._tokenizer(entry, options, task),
            settings=self._settings,
            hardware=_without(resident),
            unavailable=self.unavailable(),
            files_in_use=frozenset({recipe.path} if isinstance(recipe, GgmlRecipe) else ()),
            task=task,
        )

    def _tokenizer(self, entry: ModelEntry, options: Options, task: Task) -> TokenizerFiles | None:
        if "tokenizer" in options:
            folder = self._tokenizer_folder(entry, str(options["tokenizer"]))
        elif entry.has_tokenizer and entry.format == "gguf":
            return None
        elif not entry.has_tokenizer and self._settings.tokenizer:
            folder = self._settings.tokenizer
        else:
            folder = entry.path.parent if entry.format == "gguf" else entry.path
        return tokenizer_files(folder, self._settings, task)

    def _tokenizer_folder(self, entry: ModelEntry, name: str) -> Path:
        # A path is honoured only if it came from the command line, in this run or an earlier one.
        trusted = (str(self._settings.tokenizer), self._remembered.choice(entry.name)[1].get("tokenizer"))
        if name in trusted and Path(name).is_absolute():
            return Path(name)
        if folder := self._catalog.folder(name):
            return folder
        raise LoadError(f"There is no folder named '{name}' in the model folders to take a tokenizer from.")


def _without(resident: Model | None) -> Hardware:
    hardware = detect_hardware()
    if resident is None:
        return hardware
    free = min(hardware.total_memory, hardware.free_memory + private_memory(resident.pid))
    # A process's share of a GPU is hard to ask for. What was free before it started stands in for that.
    earlier = resident.route.gpus_before
    gpus = earlier if resident.runtime.device != "CPU" and len(earlier) == len(hardware.gpus) else hardware.gpus
    return replace(hardware, free_memory=free, gpus=gpus)
