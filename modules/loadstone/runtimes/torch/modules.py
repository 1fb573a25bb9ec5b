"""Finds the parts of a transformers model, whatever its class calls them."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from loadstone.errors import LoadError
from loadstone.formats.blocks import find_blocks

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")  # a model's own code has older names


class ModuleIndex:
    """transformers renames the outer parts of paths as it loads, so a path is known by its end."""

    def __init__(self, model: Any) -> None:
        self._paths = defaultdict(list)
        for path, _ in model.named_modules(remove_duplicate=False):
            self._paths[_end(path)].append(path)

    def find(self, path: str) -> str | None:
        parts = set(path.split("."))
        return min(self._paths[_end(path)], key=lambda own: len(parts ^ set(own.split("."))), default=None)


def parameter_blocks(model: Any) -> dict[str, list[str]]:
    return find_blocks({name: parameter.numel() for name, parameter in model.named_parameters()})


def device_map(model: Any, blocks: Mapping[str, object], main: Any) -> dict[str, object]:
    """For accelerate, whose entries may not overlap: the blocks, and the largest parts that hold none of them."""
    found, own = dict(blocks), main.index if main.type == "cuda" else main.type

    def add(module: Any, prefix: str) -> None:
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            found[prefix + name] = own
        for name, child in module.named_children():
            if any(path.startswith(f"{prefix}{name}.") for path in blocks):
                add(child, f"{prefix}{name}.")
            else:
                found.setdefault(prefix + name, own)

    add(model, "")
    return found


def compute_elsewhere(module: Any, there: tuple[Any, ...], here: tuple[Any, ...]) -> None:
    """For a module with one input. `there` and `here` are a device, and perhaps a type."""
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(*there))
    module.register_forward_hook(lambda _, __, output: output.to(*here))


def forward_name(module: Any) -> str:
    """The attribute to replace. accelerate's hook calls the method that it found under another name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def cache_argument(model: Any) -> str:
    accepted = inspect.signature(model.forward).parameters
    if (name := next((name for name in _CACHE_ARGUMENTS if name in accepted), None)) is None:
        raise LoadError(f"{type(model).__name__} keeps no cache between tokens, so it cannot stream a reply.")
    return name


def linear_shape(module: Any) -> tuple[int, int] | None:
    """Outputs and inputs, of a Linear, a quantized one or GPT-2's Conv1D."""
    for outputs, inputs in (("out_features", "in_features"), ("nf", "nx")):
        if hasattr(module, outputs) and hasattr(module, inputs):
            return getattr(module, outputs), getattr(module, inputs)
    return None


def _end(path: str) -> tuple[str, ...]:
    parts = path.split(".")
    return tuple(parts[next((at for at, part in enumerate(parts) if part.isdigit()), -1) :])
