"""Which backends a load can use, and the wait for those that are still to be installed."""

from importlib.util import find_spec

from loadstone.install.installer import Installer
from loadstone.install.packages import BACKENDS, LLAMA_CPP, TORCH
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.loaders.base import Loader
from loadstone.tasks import Task


def unavailable_backends(installer: Installer) -> dict[str, str]:
    """Each that can neither be used nor waited for, with the reason and the cure."""
    return _survey(installer)[0]


def backends_for(
    installer: Installer, entry: ModelEntry, loader: Loader, task: Task | None
) -> tuple[dict[str, str], frozenset[str]]:
    """The unavailable backends and the pending ones.

    With a `task`, it first waits for those that the load is sure to need, as they decide which GPUs there are.
    """
    is_auto, only_ggml = loader.name == "auto" and entry.kind != "remote", entry.kind == "gguf"
    if task and loader.opens(entry):
        if is_auto and entry.kind != "rwkv":
            installer.provide(LLAMA_CPP, task, compiling=only_ggml)
        on_torch = is_auto and not only_ggml and installer.status(LLAMA_CPP).state != "ready"
        # Only PyTorch reads its own pickled files, for any loader.
        for backend in (*loader.needs, *(["torch"] if on_torch or entry.format in ("pytorch", "rwkv") else [])):
            installer.provide(BACKENDS[backend], task)
    unavailable, pending = _survey(installer)
    if is_auto and not only_ggml and installer.is_compiling and "ggml" in pending:
        for backend in pending & {"ggml", "gptqmodel"}:  # which would wait for its turn
            unavailable[backend] = installer.status(LLAMA_CPP).explain(BACKENDS[backend].title)
    return unavailable, frozenset(pending - unavailable.keys())


def provide_backend(installer: Installer, task: Task | None, backend: str) -> str | None:
    """A preview has no `task`, and shows the plan as it will be."""
    return installer.provide(BACKENDS[backend], task) if task else None


def _survey(installer: Installer) -> tuple[dict[str, str], set[str]]:
    statuses = {package: installer.status(package) for package in {*BACKENDS.values()}}
    unavailable, pending = {}, set()
    for backend, package in BACKENDS.items():
        if statuses[package].is_coming:
            pending.add(backend)
        elif statuses[package].state != "ready":
            unavailable[backend] = statuses[package].explain(package.title)
        elif package == TORCH and find_spec(backend) is None:
            unavailable[backend] = (
                f"{backend} is not installed. Run `pip install {backend}` in Loadstone's environment."
            )
    return unavailable, pending
