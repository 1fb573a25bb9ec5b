"""From an extension's folder to its module."""

import importlib
import os
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from loadstone.errors import LoadError
from loadstone.extension import Extension, Refusal
from loadstone.extension.classic_modules import offer_modules


class ScriptLoadError(LoadError):
    """An extension's loader has raised."""


@dataclass(frozen=True)
class Script:
    """Enough to import it again in another process."""

    name: str
    folder: Path
    data_dir: Path
    flags: Mapping[str, Any] = field(default_factory=dict, compare=False)
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)  # all of the settings file's
    model_name: str = field(default="None", compare=False)  # text-generation-webui's word for no model

    @property
    def own_settings(self) -> dict[str, Any]:
        start = f"{self.name}-".lower()
        return {key[len(start) :]: value for key, value in self.settings.items() if key.lower().startswith(start)}


def import_script(script: Script) -> ModuleType:
    """As `extensions.NAME.script`, so that it can import its neighbours by that name or relatively."""
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    if not hasattr(sys.modules.get("modules"), "shared"):
        offer_modules(script.flags, script.settings, lambda: script.model_name)
    name = f"extensions.{script.name}"
    if getattr(sys.modules.get(name), "__path__", None) == [str(script.folder)] and f"{name}.script" in sys.modules:
        return sys.modules[f"{name}.script"]
    forget_script(script.name)
    parent = sys.modules.setdefault("extensions", _package("extensions", []))
    sys.modules[name] = _package(name, [str(script.folder)])
    setattr(parent, script.name, sys.modules[name])
    importlib.invalidate_caches()
    module = importlib.import_module(f"{name}.script")
    extension = extension_in(module)
    extension.data_dir = script.data_dir
    for settings in (extension.settings, getattr(module, "params", None)):
        if isinstance(settings, dict):
            known = {str(key).lower(): key for key in settings}
            settings |= {known[key.lower()]: new for key, new in script.own_settings.items() if key.lower() in known}
    return module


def forget_script(name: str) -> None:
    for known in [known for known in sys.modules if f"{known}.".startswith(f"extensions.{name}.")]:
        del sys.modules[known]


def extension_in(module: ModuleType) -> Extension:
    """A script of text-generation-webui's gets an empty one."""
    return next((value for value in vars(module).values() if isinstance(value, Extension)), None) or Extension()


def describe(error: BaseException) -> str:
    """With the last line of the script that it passed through."""
    if isinstance(error, Refusal):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name == "script.py"]
    where = f" (script.py, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:500].rstrip('.')}{where}.".encode(errors="replace").decode()


def _package(name: str, path: list[str]) -> ModuleType:
    package = ModuleType(name)
    package.__path__ = path
    return package
