"""All that a text-generation-webui script can import of that app: a read-only `modules.shared`, and a logger."""

import ast
import copy
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, NoReturn

_OFFERED = {"modules.shared": ("args", "settings", "model_name"), "modules.logging_colors": ("logger",)}


class _ReadOnly:
    def __init__(self, name: str, values: Mapping[str, Callable[[], Any]]) -> None:
        self.__dict__.update(__name__=name, _values=values)

    def __getattr__(self, name: str) -> Any:
        if name not in self._values:
            raise AttributeError(f"Loadstone does not offer {self.__name__}.{name}")
        return self._values[name]()

    def __setattr__(self, name: str, _: object) -> NoReturn:
        raise AttributeError(f"{self.__name__}.{name} is read-only")


def offer_modules(flags: Mapping[str, Any], settings: Mapping[str, Any], model_name: Callable[[], str]) -> None:
    args = _ReadOnly("modules.shared.args", {name: _copies_of(value) for name, value in flags.items()})
    values = {"args": lambda: args, "settings": lambda: MappingProxyType(copy.deepcopy(dict(settings)))}
    package, colors = ModuleType("modules"), ModuleType("modules.logging_colors")
    shared: Any = _ReadOnly("modules.shared", values | {"model_name": model_name})
    vars(colors).update(logger=logging.getLogger("loadstone.extensions"))
    vars(package).update(__path__=[], shared=shared, logging_colors=colors)
    sys.modules.update({"modules": package, "modules.shared": shared, colors.__name__: colors})


def missing_imports(folder: Path) -> list[str]:
    """What the folder's code wants of `modules` in vain, even inside a function that has not run yet."""
    wanted: list[str] = []
    for path in sorted(folder.glob("*.py")):
        with suppress(OSError, SyntaxError, ValueError):  # importing it will say so
            wanted += _wanted(ast.parse(path.read_bytes()))
    offered = {"modules", *_OFFERED, *(f"{module}.{name}" for module, names in _OFFERED.items() for name in names)}
    return [name for name in dict.fromkeys(wanted) if name.split(".")[0] == "modules" and name not in offered]


def _wanted(tree: ast.AST) -> list[str]:
    wanted, used, shared_as = [], [], set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
            wanted += [start + one.name for one in node.names]
            shared_as |= {one.asname or one.name for one in node.names if start + one.name == "modules.shared"}
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            used.append((node.value.id, node.attr))
    return wanted + [f"modules.shared.{name}" for owner, name in used if owner in shared_as]


def _copies_of(value: object) -> Callable[[], object]:
    return lambda: copy.deepcopy(value)
