"""Finds LoRA adapters, and readies one for a runtime."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from loadstone.engine.runtime import Adapter
from loadstone.errors import LoadError, NotFoundError
from loadstone.formats.lora import CONFIG_NAME
from loadstone.formats.lora_gguf import write_lora_gguf
from loadstone.models.catalog.gguf_files import part_names
from loadstone.models.loaders.base import LoadContext
from loadstone.models.loaders.repack_cache import convert, plan_conversion, source_identity
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.units import format_names

ADAPTER_OPTIONS = ("lora", "lora_scale")  # these change without a reload


def find_adapters(folder: Path) -> dict[str, Path]:
    """PEFT folders and GGUF adapters, by their paths under `folder`."""
    paths = [path for pattern in ("*", "*/*") for path in folder.glob(pattern)]
    found = [path for path in paths if path.suffix.lower() == ".gguf" or (path / CONFIG_NAME).is_file()]
    return {path.relative_to(folder).as_posix(): path for path in sorted(found)}


def prepare_adapter(context: LoadContext, runtime_config: object) -> Adapter | None:
    if not (name := str(context.options.get("lora", ""))):
        own = context.entry.modelfile.adapter
        return Adapter("from Ollama", own, float(context.options.get("lora_scale", 1)), own.name) if own else None
    known = find_adapters(context.settings.lora_dir)
    if name not in known:
        cure = f"Choose from {format_names([*known])}." if known else f"Put its folder in {context.settings.lora_dir}."
        raise NotFoundError(f"There is no LoRA named '{name}'. {cure}")
    path = known[name]
    if isinstance(runtime_config, LlamaCppConfig) and path.is_dir():
        parts = [runtime_config.path.with_name(part) for part in part_names(runtime_config.path.name)]
        sources = sorted(path.glob("adapter_*"))
        if not any(source.suffix == ".safetensors" for source in sources):
            context.require("torch")  # to read its pickled file
        identity = source_identity([*sources, *context.entry.files], runtime_config.path.name)
        size = 2 * sum(source.stat().st_size for source in sources)
        conversion = plan_conversion(context, f"{identity}.gguf", size, partial(write_lora_gguf, path, parts), "ggml")
        path = convert(context, conversion, keep=[runtime_config.path])
    elif path.is_file() and not isinstance(runtime_config, LlamaCppConfig):
        raise LoadError(f"The LoRA {name} is a GGUF file, which only llama.cpp takes. Use its PEFT folder.")
    return Adapter(name, path, float(context.options.get("lora_scale", 1)), _fingerprint(known[name]))


def is_replaced(adapter: Adapter | None, folder: Path) -> bool:
    """Whether other files have taken the place of those that it was read from."""
    return adapter is not None and _fingerprint(folder / adapter.name) not in ("", adapter.fingerprint)


def _fingerprint(path: Path) -> str:
    with suppress(OSError):
        return source_identity(sorted(path.glob("adapter_*")) if path.is_dir() else [path])
    return ""
