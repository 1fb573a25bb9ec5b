"""From a model's name and the user's choices to a load plan: `context`, then `plan` or `prepare`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from loadstone.engine.tokenizers.huggingface import TokenizerFiles
from loadstone.errors import LoadError, NotFoundError
from loadstone.files import read_object
from loadstone.formats.flexgen_folder import TOKENIZER_REPOSITORY
from loadstone.formats.rwkv_header import PILE_ROWS, WORLD_ROWS
from loadstone.hardware import Hardware, detect_gpus
from loadstone.install.installer import Installer
from loadstone.install.packages import LLAMA_CPP
from loadstone.models.backends import backends_for, provide_backend, unavailable_backends
from loadstone.models.catalog.entry import NEEDS_BASE, ModelEntry, first_count
from loadstone.models.catalog.folders import describe_weights, has_tokenizer
from loadstone.models.catalog.scan import Catalog
from loadstone.models.encoder import require_task
from loadstone.models.loaders.adapters import prepare_adapter
from loadstone.models.loaders.auto import AUTO
from loadstone.models.loaders.base import LoadContext, Loader, UnsuitableError
from loadstone.models.loaders.borrowed import borrowed_folder
from loadstone.models.loaders.chat_template import chosen_template
from loadstone.models.loaders.encoders import plan_encoder
from loadstone.models.loaders.llama_cpp import reaches_a_gpu
from loadstone.models.loaders.options import resolve_options
from loadstone.models.loaders.registry import LOADERS, find_loader, why_not
from loadstone.models.loaders.repack_cache import convert, source_identity
from loadstone.models.loaders.rope_scaling import with_rope_scaling
from loadstone.models.loaders.tokenizer import tokenizer_files
from loadstone.models.loaders.tuning import plan_tuned
from loadstone.models.memory.budget import gpu_room
from loadstone.models.model import Model
from loadstone.models.plan import LoadPlan
from loadstone.models.remembered import Remembered
from loadstone.models.usage import hardware_without
from loadstone.process.parent import run_job
from loadstone.process.ranks.cluster import Cluster
from loadstone.process.scratch import check_writable
from loadstone.runtimes.placement import Place
from loadstone.settings import Options, OptionValue, Settings
from loadstone.tasks import Task

_PILE_FILE, _PILE_REPOSITORY = "20B_tokenizer.json", "EleutherAI/gpt-neox-20b"
_DESCRIBING = (".json", ".jinja", ".model", ".txt", ".tiktoken", ".py")


class Choice(NamedTuple):
    loader: Loader
    options: dict[str, OptionValue]
    to_remember: dict[str, OptionValue]  # without this run's defaults


class Planner:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        installer: Installer,
        remembered: Remembered,
        cluster: Cluster | None = None,
    ) -> None:
        self._cluster, self._gpu_builds = cluster, dict[object, bool]()
        self._settings, self._catalog, self._installer, self._remembered = settings, catalog, installer, remembered
        self.added_loaders: Callable[[], Sequence[Loader]] = tuple  # those of extensions

    @property
    def loaders(self) -> list[Loader]:
        return [*LOADERS, *self.added_loaders()]

    def unavailable(self) -> dict[str, str]:
        return unavailable_backends(self._installer)

    def loader_of(self, context: LoadContext) -> Loader:
        return find_loader(context.loader, self.loaders)

    def choose(
        self, entry: ModelEntry, loader_name: str | None = None, given: Mapping[str, object] | None = None
    ) -> Choice:
        """What is not given is as remembered."""
        given = given or {}
        saved_loader, saved = self._remembered.choice(entry.name)
        if all(loader.name != saved_loader for loader in self.loaders):  # its extension is no longer on
            saved_loader = LOADERS[0].name
        run_loader, run_options = self._settings.default_loader, self._settings.default_options
        if entry.task != "generate":  # the command line's choices are meant for the chat's model
            run_loader, run_options = (
                None,
                {key: run_options[key] for key in ("device", "threads") if key in run_options},
            )
        loader = find_loader(loader_name or run_loader or saved_loader, self.loaders)
        keep = resolve_options(loader.name, loader.options, saved, given)
        options = resolve_options(loader.name, loader.options, {**saved, **run_options}, given)
        return Choice(loader, options, keep)

    def context(
        self,
        entry: ModelEntry,
        loader: Loader,
        options: Options,
        residents: Sequence[Model],
        task: Task | None,
        *,
        replacing: bool = True,
        hardware: Hardware | None = None,
    ) -> LoadContext:
        """With a `task`, a config or a tokenizer that is lacking is fetched. With none, it is good only for `plan`."""
        entry = self._completed(entry, options, task)
        if entry.problem or entry.needs_base:
            raise LoadError(f"{entry.name} cannot be loaded. {entry.problem or NEEDS_BASE}")
        if not replacing:  # only a job plans that way, and every job is for a language model
            require_task(entry.name, entry.task, "generate")
        is_encoder = entry.task != "generate"
        unavailable, pending = backends_for(self._installer, entry, loader, task)
        if why := why_not(loader, entry, unavailable):
            raise LoadError(why)
        offload_home = self._settings.offload_home(loader.name)
        hardware = hardware or hardware_without(residents if replacing else (), offload_home)
        may_use_gpu = hardware.gpus or options.get("device") == "gpu" or options.get("gpu_layers")
        asks_ggml = may_use_gpu and "ggml" not in (*unavailable, *pending) and loader.name in ("auto", "llama.cpp")
        has_draft = "draft_model" in options and not is_encoder
        unread = TokenizerFiles(entry.path, entry.path / "tokenizer.json")
        return LoadContext(
            entry=entry if is_encoder else with_rope_scaling(entry, options),
            loader=loader.name,
            options=options,
            tokenizer=self._tokenizer(entry, options, task) if task and entry.kind != "remote" else unread,
            settings=self._settings,
            hardware=hardware,
            unavailable=unavailable,
            files_in_use=frozenset(path for model in residents for path in _files_of(model.load_plan)),
            task=task or Task("Planning"),
            ggml_reaches_gpu=bool(asks_ggml) and self._ggml_reaches_gpu(task or Task("Planning")),
            pending=pending,
            provide=partial(provide_backend, self._installer, task),
            cluster=self._cluster,
            draft=self._draft_context(str(options["draft_model"]), task) if has_draft else None,
            chat_template=self._chat_template(entry, options),
            tighter=_gpu_rooms_beside(entry.name, residents) if is_encoder and residents and hardware.gpus else {},
        )

    def plan(self, context: LoadContext) -> LoadPlan:
        """It only reads, so the memory bar in the UI and the load itself come from the same code."""
        is_encoder, fingerprint = context.entry.task != "generate", fingerprint_of(context.entry)
        plan = plan_encoder(context) if is_encoder else plan_tuned(self.loader_of(context), context, fingerprint)
        return replace(plan, fingerprint=fingerprint, chat_template=context.chat_template)

    def prepare(self, context: LoadContext) -> LoadPlan:
        """A plan that is ready to start, with its files converted."""
        made: set[Path] = set()
        plan = self.plan(context)
        while due := [one for one in plan.conversions if one.path not in made]:
            try:
                made.add(convert(context, due[0], keep={*made, *(one.path for one in due)}))
            except UnsuitableError as why:
                context = context.without(due[0].backend, str(why))
            plan = self.plan(context)  # a converted file's real sizes, or a failure to make it, can change it
        if plan.scratch:
            check_writable(plan.scratch.parent)
        if plan.recipe:
            return plan
        context = replace(context, files_in_use=context.files_in_use | made)
        return replace(plan, adapter=prepare_adapter(context, plan.runtime_config)).finished()

    def _draft_context(self, name: str, task: Task | None) -> LoadContext:
        try:
            return self.context(self._catalog.get(name), AUTO, {}, (), task, replacing=False)
        except (LoadError, NotFoundError) as error:
            raise LoadError(f"{name} cannot be the draft model. {error}") from None

    def _ggml_reaches_gpu(self, task: Task) -> bool:
        if (build := self._installer.status(LLAMA_CPP).detail) not in self._gpu_builds:
            self._gpu_builds[build] = run_job(reaches_a_gpu, "llama.cpp", task)
        return self._gpu_builds[build]

    def _completed(self, entry: ModelEntry, options: Options, task: Task | None) -> ModelEntry:
        """The entry as it is with its base model and hints. With no task, nothing is fetched."""
        name = options.get("base_model") or (self._settings.base_model if entry.needs_base else None)
        if entry.format == "flexgen" and not name and not (entry.path / "config.json").is_file():
            name = self._catalog.original_of(entry)
        hint = int(options.get("groupsize", 0))
        if not name and hint <= 0:
            return entry
        base = self._folder(entry, "base_model", str(name), task) if name else None
        if base and not (base / "config.json").is_file():
            raise LoadError(
                f"The base model {name} has no config.json. Choose the model that the weights were made from."
            )
        if base and entry.format in ("gguf", "rwkv"):
            raise LoadError(f"{entry.name} describes itself, and takes no base_model. Unset it.")
        if base and entry.format == "ggml":
            length = first_count(read_object(base / "config.json"), "max_position_embeddings")
            return replace(entry, base=base, context_length=length or None)
        return describe_weights(entry.name, entry.path, [*entry.chosen], base, hint) if entry.chosen else entry

    def _tokenizer(self, entry: ModelEntry, options: Options, task: Task) -> TokenizerFiles | None:
        """None stands for the one that comes with the runtime: a GGUF's own, or RWKV's World tokenizer."""
        folder = entry.path.parent if entry.kind == "gguf" else entry.path
        rows = entry.checkpoint.tensors["emb.weight"].shape[0] if entry.checkpoint and entry.kind == "rwkv" else 0
        if "tokenizer" in options:
            folder = self._folder(entry, "tokenizer", str(options["tokenizer"]), task)
        elif entry.base and not entry.has_tokenizer and has_tokenizer(entry.base):
            folder = entry.base
        elif (entry.has_tokenizer and entry.kind == "gguf") or rows == WORLD_ROWS:
            return None
        elif rows in PILE_ROWS:
            return self._pile_tokenizer(entry, task)
        elif not entry.has_tokenizer and (self._settings.tokenizer or entry.format == "flexgen"):
            folder = self._folder(entry, "tokenizer", self._settings.tokenizer or TOKENIZER_REPOSITORY, task)
        return tokenizer_files(folder, self._settings, task)

    def _pile_tokenizer(self, entry: ModelEntry, task: Task) -> TokenizerFiles:
        for folder in (entry.path, *self._catalog.roots):
            if (folder / _PILE_FILE).is_file():
                return TokenizerFiles(folder, folder / _PILE_FILE)
        try:
            name = self._settings.tokenizer or _PILE_REPOSITORY
            folder = entry.path if entry.has_tokenizer else self._folder(entry, "tokenizer", name, task)
        except LoadError as error:
            raise LoadError(f"{entry.name} needs {_PILE_FILE} beside it, which could not be fetched. {error}") from None
        return tokenizer_files(folder, self._settings, task)

    def _chat_template(self, entry: ModelEntry, options: Options) -> str | None:
        if not (name := str(options.get("chat_template", ""))):
            return None
        folders = [entry.path if entry.path.is_dir() else entry.path.parent, *self._catalog.roots]
        return chosen_template(name, folders, trusted=self._is_trusted(entry, "chat_template", name))

    def _folder(self, entry: ModelEntry, option: str, name: str, task: Task | None) -> Path:
        return borrowed_folder(name, self._is_trusted(entry, option, name), self._catalog, self._settings, task)

    def _is_trusted(self, entry: ModelEntry, option: str, name: str) -> bool:
        """A path is honoured only if it came from the command line, in this run or an earlier one."""
        return name in (getattr(self._settings, option), self._remembered.choice(entry.name)[1].get(option))


def fingerprint_of(entry: ModelEntry) -> str:
    """Changes with the weights, and with the configs and the tokenizer beside them."""
    with suppress(OSError):
        if entry.kind != "remote":
            beside = entry.path.glob("[!.]*") if entry.path.is_dir() else ()
            files = {*entry.files, *entry.modelfile.sources}
            return source_identity(sorted({*files, *(path for path in beside if path.suffix in _DESCRIBING)}))
    return ""


def _gpu_rooms_beside(name: str, residents: Sequence[Model]) -> dict[Place, int]:
    """An encoder takes only what the other models leave of a GPU. It does well enough on the CPU."""
    own = [model.load_plan.memory for model in residents if model.key == name and model.pids]
    gpus = enumerate(detect_gpus())
    return {index: gpu_room(gpu) + sum(plan.at(index).total for plan in own) for index, gpu in gpus}


def _files_of(load_plan: LoadPlan) -> list[Path]:
    """The cached files that it would need to start again."""
    paths = [conversion.path for conversion in load_plan.conversions]
    return paths + ([load_plan.adapter.path] if load_plan.adapter else [])
