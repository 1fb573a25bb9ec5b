"""The `remote` loader: the same chat and API in front of another server."""

from dataclasses import replace

from loadstone.errors import LoadError, RemoteError
from loadstone.models.catalog.remotes import list_models
from loadstone.models.loaders.base import Job, Loader, opening
from loadstone.models.loaders.options import CONTEXT_LENGTH
from loadstone.models.memory.context import wanted_context
from loadstone.models.model import RemoteRecipe, Route
from loadstone.models.remote.dialects import cannot, takes
from loadstone.runtimes.placement import MemoryPlan

_UNSTATED_CONTEXT = 4096  # Ollama's own default


def plan_remote(job: Job) -> Route:
    served = job.entry.served
    assert served is not None
    try:  # the catalog's list may be some seconds old
        listed = [job.entry] if job.preview else list_models(served.remote)
    except RemoteError as error:
        raise LoadError(str(error)) from None
    if (entry := next((one for one in listed if one.served and one.served.id == served.id), None)) is None:
        raise LoadError(f"The server {served.remote.name} no longer has {served.id}. Choose another of its models.")
    if "lora" in job.options:
        raise cannot(served, "a LoRA")
    notes = [f"{name} has no effect on another server." for name in job.options if name != CONTEXT_LENGTH.name]
    asked = job.options.get("context_length")
    context = wanted_context(entry, asked or entry.context_length or _UNSTATED_CONTEXT)
    if not (asked or entry.context_length):
        notes.append(
            f"The server does not state its context, so chats are cut to {context:,} tokens. Set context_length."
        )
    recipe = RemoteRecipe(served, context, job.settings.limits.remote_seconds)
    route = job.route(
        "remote", f"{served.id}, run by another server", recipe, notes, MemoryPlan(context_length=context)
    )
    return route if takes(served, "min_p") else replace(route, chat_sampling={"temperature": 0.7, "top_p": 0.9})


REMOTE = Loader(
    "remote", "A model on an OpenAI-compatible server, given with --remote or in the settings file.", (CONTEXT_LENGTH,),
    plan_remote, opening("remote"),
)  # fmt: skip
