"""The models as the acting person has them: what a name means, what they have chosen, and what they may do."""

import threading
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from loadstone.errors import ForbiddenError, LoadstoneError, NoModelError, NotFoundError
from loadstone.files import whole_text
from loadstone.formats.sentence_transformers import EncoderTask
from loadstone.models.catalog.entry import ModelEntry, ModelTask
from loadstone.models.context_lengths import ContextLengths
from loadstone.models.encoder import require_task
from loadstone.models.loaders.encoders import KIND_NAMES
from loadstone.models.manager import ModelManager
from loadstone.models.model import Model
from loadstone.models.residency import Lease
from loadstone.people import Person, acting, require_admin
from loadstone.settings import Alias
from loadstone.units import format_names

CURRENT = "@current"
SUGGESTED_ENCODERS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_OPENAI_EMBEDDERS = ("text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large")


class ModelSelection:
    """An administrator's choice is everyone's current model. Anyone else chooses among the loaded ones, alone."""

    def __init__(self, manager: ModelManager, aliases: Sequence[Alias] = ()) -> None:
        self.manager, self._catalog, self._aliases = manager, manager.catalog, aliases
        self.context_lengths = ContextLengths(manager)
        self._chosen: dict[Person, str] = {}

    @property
    def current(self) -> Model | None:
        return self.manager.find(self._chosen.get(acting(), "")) or self.manager.current

    def choosable(self) -> list[str]:
        if acting().is_admin:
            return [entry.name for entry in self._catalog.scan() if entry.task == "generate" and not entry.problem]
        return sorted(model.name for model in self.manager.residents if model.load_plan.task == "generate")

    def choose_resident(self, name: str) -> Model:
        """For someone who is no administrator."""
        name = self._known_as(name) or self._catalog.get(name).name
        if (model := self.manager.find(name)) is None:
            others = f" Choose from {', '.join(names)}." if (names := self.choosable()) else ""
            raise ForbiddenError(f"{name} is not loaded, and only an administrator can load a model.{others}")
        require_task(name, model.load_plan.task, "generate")
        self._chosen[acting()] = model.name
        self.manager.chosen = {*self._chosen.values()}
        return model

    def load(self, name: str, loader: str | None, options: Mapping[str, object]) -> Model:
        if not (acting().is_admin or loader or options):
            return self.choose_resident(name)
        require_admin("load a model")
        return self.manager.load(name, loader, options)

    def unload(self, name: str | None = None, *, everything: bool = False) -> None:
        require_admin("unload a model")
        self.manager.unload(None if name is None else self.resident(name).name, everything=everything)

    def lease(self, name: str | None = None, cancelled: threading.Event | None = None) -> Lease:
        """As `ModelManager.lease`, of whichever model the name means."""
        wanted = self.resolve(name)
        if acting().is_admin:
            return self.manager.lease(wanted, cancelled)
        while True:
            if wanted is None:
                self.manager.wait_for_loads(cancelled)
            if (model := self.choose_resident(wanted) if wanted else self.current) is None:
                raise NoModelError("No model is loaded. Ask an administrator to load one.")
            if lease := self.manager.lease_resident(model, cancelled):
                return lease

    def lease_encoder(self, name: str | None, task: EncoderTask, cancelled: threading.Event | None = None) -> Lease:
        """Of the embedding or rerank model that the name means."""
        wanted = self._encoder_named(name, task) or self._default_encoder(task)
        require_task(wanted, self._task_of(wanted) or task, task)
        if not (acting().is_admin or wanted in self.manager.offered_encoders):
            raise ForbiddenError(f"{wanted} is not loaded, and only an administrator can load a model.")
        return self.manager.lease_encoder(wanted, cancelled)

    def keep_alive(self, model: Model, seconds: float | None) -> bool:
        """As `ModelManager.keep_alive`. Only an administrator's wish counts, and it returns whether this one did."""
        if is_admin := acting().is_admin:
            self.manager.keep_alive(model, seconds)
        return is_admin

    def widen(self, name: str | None, context_length: int | None) -> None:
        """Before a lease, for a client that wants at least that context. Only an administrator's wish loads a model."""
        if not (context_length and acting().is_admin):
            return
        wanted = self.resolve(name) or (self.current.name if self.current else None)
        if wanted and (entry := self._catalog.find(wanted)):
            self.context_lengths.widen(entry, context_length)

    def lease_as(self, name: str, loader_name: str, cancelled: threading.Event | None = None) -> Lease:
        """As `ModelManager.lease_as`."""
        model = self.manager.find(name)
        is_in_force = model is not None and model.load_plan.loader == loader_name
        if model and is_in_force and (lease := self.manager.lease_resident(model, cancelled)):
            return lease
        require_admin("load a model")
        return self.manager.lease_as(name, loader_name, cancelled)

    def resolve(self, name: str | None) -> str | None:
        """The model that a request means, or None for the current one. A model's own name outranks an alias."""
        if not name:
            return None
        if found := self._known_as(name):
            return found
        alias = next((one for one in self._aliases if _matches(one, name)), None)
        if alias and alias.target is None:
            return None
        wanted = str(alias.target) if alias else name
        try:
            return self._known_as(wanted) or self._catalog.get(wanted).name
        except NotFoundError as error:
            if alias:
                raise NotFoundError(f"The alias {alias.pattern} leads nowhere. {error}") from None
            raise NotFoundError(
                f"{error} For a client with fixed names, add an alias in Settings, or see --alias."
            ) from None

    def entry_of(self, name: str) -> ModelEntry:
        """What is on disk under a name or an alias."""
        return self._catalog.get(self.resolve(name) or self.resident(name).name)

    def resident(self, name: str) -> Model:
        try:
            wanted = self.resolve(name)
        except NotFoundError:
            wanted = name
        if (model := self.current if wanted is None else self.manager.find(wanted)) is None:
            names = [model.name for model in self.manager.residents]
            loaded = f" The loaded model{'s are' if names[1:] else ' is'} {', '.join(names)}." if names else ""
            raise NotFoundError(f"'{name}' is not loaded.{loaded}")
        return model

    def _encoder_named(self, name: str | None, task: EncoderTask) -> str | None:
        """None is the default one. An alias for chat models, such as `*=@current`, is passed over."""
        if not name:
            return None
        if found := self._known_as(name):
            return found
        for alias in (one for one in self._aliases if one.target and _matches(one, name)):
            if (found := self._known_as(str(alias.target))) is None:
                raise NotFoundError(f"The alias {alias.pattern} leads nowhere. There is no model {alias.target}.")
            if self._task_of(found) == task:
                return found
        if task == "embed" and is_openai_embedder(name):
            return None
        names = self._encoders(task)
        cure = f"Choose from {format_names(names)}, or add an alias in Settings." if names else _download_one(task)
        raise NotFoundError(f"There is no model named '{whole_text(name[:200])}'. {cure}")

    def _default_encoder(self, task: EncoderTask) -> str:
        """The only one. An embedder then stays the default, as vectors of two models cannot be compared."""
        remembered, cure = self.manager.remembered, "Name one"
        if task == "embed":
            cure += ", or give it the alias text-embedding-* in Settings or with --alias"
            if (kept := remembered.default_embedder) and self._task_of(kept) == task:
                return kept
            if kept:
                raise NotFoundError(f"{kept} gave the embeddings so far, and is gone. Others' would not match. {cure}.")
        if not (names := self._encoders(task)):
            raise NotFoundError(f"This needs {KIND_NAMES[task]}. {_download_one(task)}")
        if names[1:]:
            raise LoadstoneError(f"Any of {format_names(names)} could be meant. {cure}.")
        if task == "embed":
            remembered.set_default_embedder(names[0])
        return names[0]

    def _encoders(self, task: EncoderTask) -> list[str]:
        return [entry.name for entry in self._catalog.scan() if entry.task == task and not entry.problem]

    def _task_of(self, name: str) -> ModelTask | None:
        """None if there is no such model, or if its files cannot tell."""
        if model := self.manager.find(name):
            return model.load_plan.task
        return entry.task if (entry := self._catalog.find(name)) and not entry.problem else None

    def _known_as(self, name: str) -> str | None:
        """A loaded model keeps its name, even if its folder has gone."""
        found = self.manager.find(name) or self._catalog.find(name) or self.manager.find(name.removesuffix(":latest"))
        return found.name if found else None


def is_openai_embedder(name: str | None) -> bool:
    return name in _OPENAI_EMBEDDERS


def _download_one(task: EncoderTask) -> str:
    return f"Download one in the Models tab, such as {SUGGESTED_ENCODERS[task]}."


def parse_alias(text: str) -> Alias:
    pattern, _, target = (part.strip() for part in text.partition("="))
    if not (pattern and target):
        raise LoadstoneError(f"An alias is PATTERN=NAME or PATTERN={CURRENT}, such as 'gpt-*={CURRENT}', not '{text}'.")
    return Alias(pattern, None if target.lower() == CURRENT else target)


def _matches(alias: Alias, name: str) -> bool:
    """In any letter case. Only * and ? are special: clients put brackets in names."""
    pattern, name = alias.pattern.casefold().replace("[", "[[]"), name.casefold()
    return fnmatchcase(name, pattern) or fnmatchcase(name.removesuffix(":latest"), pattern)
