"""The `remote` loader: the same chat and API in front of another server."""

from dataclasses import replace
from functools import partial

from loadstone.errors import LoadError, RemoteError
from loadstone.models.catalog.entry import Served
from loadstone.models.catalog.remotes import list_models
from loadstone.models.loaders.base import LoadContext, Loader, opening
from loadstone.models.loaders.options import loader_options
from loadstone.models.memory.context import wanted_context
from loadstone.models.plan import LoadPlan, RemoteConfig
from loadstone.models.remote.dialects import cannot, takes
from loadstone.runtimes.placement import MemoryPlan

_UNSTATED_CONTEXT = 4096  # Ollama's own default


def plan_remote(context: LoadContext) -> LoadPlan:
    entry, served = context.entry, context.entry.served
    assert served is not None
    if "lora" in context.options:
        raise cannot(served, "a LoRA")
    notes = [f"{name} has no effect on another server." for name in context.options if name != "context_length"]
    asked = context.options.get("context_length")
    length = wanted_context(entry, asked or entry.context_length or _UNSTATED_CONTEXT)
    if not (asked or entry.context_length):
        notes.append(
            f"The server does not state its context, so chats are cut to {length:,} tokens. Set context_length."
        )
    runtime_config = RemoteConfig(served, length, context.settings.limits.remote_seconds)
    load_plan = context.make_plan(
        "remote", f"{served.id}, run by another server", runtime_config, notes, MemoryPlan(context_length=length)
    )
    chat_sampling = {} if takes(served, "min_p") else {"temperature": 0.7, "top_p": 0.9}
    return replace(load_plan, chat_sampling=chat_sampling, finish=partial(_still_served, served))


def _still_served(served: Served, load_plan: LoadPlan) -> LoadPlan:
    """The catalog's list may be some seconds old."""
    try:
        listed = list_models(served.remote)
    except RemoteError as error:
        raise LoadError(str(error)) from None
    if not any(one.served and one.served.id == served.id for one in listed):
        raise LoadError(f"The server {served.remote.name} no longer has {served.id}. Choose another of its models.")
    return load_plan


REMOTE = Loader(
    "remote",
    "A model on an OpenAI-compatible server, given with --remote or in the settings file.",
    loader_options("context_length"),
    plan_remote,
    opening("remote"),
)
