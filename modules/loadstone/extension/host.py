"""Finds the enabled extensions, starts them, and hands out what they add."""

import logging
import uuid
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from loadstone.errors import LoadError, NotFoundError
from loadstone.extension import Refusal
from loadstone.extension.chain import Chain, changes_output
from loadstone.extension.classic import UNSUPPORTED, hook_of
from loadstone.extension.classic_modules import missing_imports, offer_modules
from loadstone.extension.enabled import Enabled
from loadstone.extension.script import Script, ScriptLoadError, extension_in, forget_script, import_script
from loadstone.extension.stored_settings import StoredSettings
from loadstone.extension.tools import Tool
from loadstone.extension.workers import Worker
from loadstone.install.installer import Installer
from loadstone.install.packages import TORCH, Package
from loadstone.models.loaders.base import Loader, opening
from loadstone.models.loaders.pytorch import CUSTOM_OPTIONS, plan_torch
from loadstone.models.loaders.registry import LOADERS
from loadstone.models.loaders.weight_formats import WeightFormat
from loadstone.models.model import Model
from loadstone.settings import Settings, checkout_root
from loadstone.tasks import Task
from loadstone.units import format_names

log = logging.getLogger(__name__)


def extension_folders(settings: Settings) -> dict[str, Path]:
    """By name. The user's own take the place of bundled ones. None of their code is run."""
    scripts = [*sorted(_bundled_scripts()), *sorted(settings.extension_dir.glob("*/script.py"))]
    return {script.parent.name: script.parent for script in scripts}


@cache
def _bundled_scripts() -> list[Path]:
    if root := checkout_root():
        return list(root.glob("extensions/*/script.py"))
    try:
        return [Path(file.locate()).resolve() for file in metadata.files("loadstone") or () if file.name == "script.py"]
    except metadata.PackageNotFoundError:
        return []


class Extensions:
    def __init__(
        self,
        settings: Settings,
        installer: Installer,
        model_name: Callable[[], str | None],
        read_text: Callable[[Path], str],
        open_index: Callable[..., Any] | None = None,
    ) -> None:
        self.enabled: list[Enabled] = []
        self.settings_revision = uuid.uuid4().hex  # changes whenever a panel may show a setting that is not in force
        self._settings, self._installer, self._read_text = settings, installer, read_text
        self._open_index = open_index
        self._tools: dict[str, Tool] = {}
        self._loaders: dict[str, tuple[Enabled, Loader]] = {}
        self._workers: dict[str, list[Worker]] = {}  # by extension
        self._paused: dict[str, Enabled] = {}  # switched off after their setup, which must not run twice
        self._model_name = model_name
        folders = extension_folders(settings)
        for wanted in settings.extensions:
            name = wanted if wanted in folders else next((n for n in folders if n.lower() == wanted.lower()), wanted)
            if all(one.name != name for one in self.enabled):
                self.enabled.append(self._start(name, folders))

    @property
    def changes_output(self) -> bool:
        return any(map(changes_output, self.enabled))

    def get(self, name: str) -> Enabled:
        if (one := next((one for one in self.enabled if one.name == name), None)) is None:
            raise NotFoundError(
                f"No extension named '{name}' is on. Switch it on in the Extensions tab, or with --extensions NAME."
            )
        return one

    def chain(self, model: Model, *, is_chat: bool) -> Chain:
        return Chain([one for one in self.enabled if one.is_on], self._tools, model, is_chat)

    def loaders(self) -> list[Loader]:
        return [loader for one, loader in self._loaders.values() if one.is_on]

    def check_exists(self, name: str) -> None:
        if name not in extension_folders(self._settings) and all(one.name != name for one in self.enabled):
            raise NotFoundError(f"There is no such extension in {self._settings.extension_dir}.")

    def switch_on(self, name: str) -> None:
        """Also one that has failed. If that was before it had started, its script is read again."""
        old = next((one for one in self.enabled if one.name == name), None)
        if old and old.started:
            old.problem = ""
            return
        if one := self._paused.pop(name, None):
            one.problem = ""
            with one.attempt("its script"):
                self._register(one)
        else:
            self._unregister(name)
            one = self._start(name, extension_folders(self._settings))
        self.enabled = [one if other is old else other for other in self.enabled] if old else [*self.enabled, one]

    def switch_off(self, name: str) -> None:
        """Replies that are being written keep its hooks."""
        self._paused |= {one.name: one for one in self.enabled if one.name == name and one.started}
        self.enabled = [one for one in self.enabled if one.name != name]
        self._unregister(name)

    def close(self) -> None:
        for workers in [*self._workers.values()]:
            for worker in workers:
                worker.close()

    def _unregister(self, name: str) -> None:
        self._tools = {key: tool for key, tool in self._tools.items() if tool.owner.name != name}
        self._loaders = {key: pair for key, pair in self._loaders.items() if pair[0].name != name}
        for worker in self._workers.get(name, ()):
            worker.close()

    def _start(self, name: str, folders: dict[str, Path]) -> Enabled:
        settings = self._settings
        offer_modules(settings.flags, settings.stored, lambda: self._model_name() or "None")
        folder, own_data = folders.get(name, settings.extension_dir / name), settings.data_dir / "extensions" / name
        one = Enabled(Script(name, folder, own_data, settings.flags, settings.stored))
        if name not in folders or "." in name:
            cure = "Take the dot out of its folder's name." if name in folders else f"There are: {', '.join(folders)}."
            one.problem = f"There is no extension named '{name}' in {settings.extension_dir}. {cure}"
            log.error("%s", one.problem)
            return one
        if missing := missing_imports(folder):
            one.note(f"It uses these parts of text-generation-webui, which are not here: {', '.join(missing)}.")
        configured, stored = one.script.own_settings, StoredSettings(one.script)
        with one.attempt("its script"):
            one.script = stored.restore()
            forget_script(name)
            one.module = import_script(one.script)
            one.api = extension_in(one.module)
            one.api.hooks.remember = partial(self._remember, stored, one)
            self._review(one, configured)
            self._register(one)
            if setup := hook_of(one, "setup"):
                setup()
            one.started = True
            log.info("The extension %s is on.", name)
        return one

    def _remember(self, stored: StoredSettings, one: Enabled, settings: dict[str, Any]) -> None:
        try:
            stored.remember(settings)
            one.api.settings.update(settings)
        finally:
            self.settings_revision = uuid.uuid4().hex

    def _review(self, one: Enabled, configured: dict[str, Any]) -> None:
        if unsupported := [name for name in UNSUPPORTED if hasattr(one.module, name)]:
            one.note(f"These hooks are not supported, and will not be called: {', '.join(unsupported)}.")
        known = [str(key).lower() for key in (*one.api.settings, *one.params)]
        if unknown := [key for key in configured if key.lower() not in known]:
            one.note(f"It has no setting named {format_names(unknown)}. It has: {', '.join(known) or 'none'}.")

    def _register(self, one: Enabled) -> None:
        hooks = one.api.hooks
        purpose, cure = f"The extension {one.name}", "The extension cannot work without it."
        packages = [Package(name.lower(), version, module, purpose, cure) for name, version, module in hooks.packages]
        known = {package.name: package for package in self._installer.packages}
        packages = [known.get(package.name, package) for package in packages]
        self._installer.packages = tuple(dict.fromkeys((*packages, *self._installer.packages)))
        workers = self._workers[one.name] = [Worker(one.script, number) for number in range(len(hooks.workers))]
        hooks.call_worker = partial(self._call_worker, workers, packages)
        hooks.read_text, hooks.open_index = self._read_text, self._open_index
        for name, function in hooks.tools.items():
            if name in self._tools:
                raise ValueError(f"the extension {self._tools[name].owner.name} has a tool named {name} already")
            self._tools = self._tools | {name: Tool(one, function)}  # a reply may be reading the old one
        for name, custom in hooks.loaders.items():
            if name in self._loaders or any(loader.name == name for loader in LOADERS):
                raise ValueError(f"there is a loader named {name} already")
            plan = partial(plan_torch, weight_format=WeightFormat("float16", "float32"), custom=(one.script, name))
            failed = partial(_loader_failed, one)
            loader = Loader(name, custom.description, CUSTOM_OPTIONS, plan, opening("float"), ("torch",), failed)
            self._loaders = self._loaders | {name: (one, loader)}

    def _call_worker(
        self, workers: list[Worker], packages: list[Package], number: int, arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:  # fmt: skip
        self._installer.provide(TORCH, Task("Waiting"))  # a worker may count on it without saying so
        for package in packages:
            if why := self._installer.provide(package, Task("Waiting")):
                raise Refusal(why)
        return workers[number].call(arguments, options)


def _loader_failed(one: Enabled, error: LoadError) -> None:
    if isinstance(error, ScriptLoadError):
        one.switch_off("its loader", str(error).partition(": ")[2])
