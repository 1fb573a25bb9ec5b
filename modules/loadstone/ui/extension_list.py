"""The Extensions tab: a switch for each, what it adds, and what has gone wrong."""

import ast
from contextlib import suppress
from pathlib import Path

from loadstone.extension.classic import PAGE_HOOKS, REPLY_HOOKS, hook_of
from loadstone.extension.enabled import Enabled
from loadstone.extension.host import extension_folders
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment


def list_html(shared: SharedState) -> str:
    enabled, installer = {one.name: one for one in shared.extensions.enabled}, shared.installer
    statuses = {package.name: installer.status(package) for package in installer.packages}
    folders = extension_folders(shared.settings) | {name: one.script.folder for name, one in enabled.items()}
    rows = []
    for name in sorted(folders, key=str.casefold):
        one = enabled.get(name)
        packages = [(package, statuses[package.lower()]) for package in _packages(one)] if one else []
        rows.append((name, one, _about(folders[name]), _parts(one) if one else [], packages))
    return fragment("extensions.list", rows=rows, settings=shared.settings)


def _packages(one: Enabled) -> list[str]:
    return [name for name, _, _ in one.api.hooks.packages] if one.started else []


def _parts(one: Enabled) -> list[str]:
    hooks = one.api.hooks
    return [
        *(name for name in ("input", "messages", "prompt", "logits", "output") if getattr(hooks, name)),
        *(name for name in (*REPLY_HOOKS, *PAGE_HOOKS) if hook_of(one, name)),
        *["panel"] * bool(hooks.panels),
        *(f"{method} /extensions/{one.name}/{path}" for method, path in hooks.routes),
        *(f"tool {name}" for name in hooks.tools),
        *(f"loader {name}" for name in hooks.loaders),
    ]


def _about(folder: Path) -> str:
    """The start of its docstring, which is read without running it."""
    with suppress(OSError, SyntaxError, ValueError):
        return (ast.get_docstring(ast.parse((folder / "script.py").read_bytes())) or "").split("\n\n")[0]
    return ""
