"""The app's one state. It is built at start and passed to the UI and the API."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from loadstone.chat.cards import Characters
from loadstone.chat.conversations import Conversations
from loadstone.chat.documents import read_document, read_for_extension
from loadstone.chat.notebook.store import Notebooks
from loadstone.chat.notebook.writer import FreeText
from loadstone.chat.presets import Presets
from loadstone.chat.project_search import ProjectSearch
from loadstone.chat.read_ahead import ReadAhead
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.workspaces import Workspace, Workspaces
from loadstone.engine.disk.folders import PrefixFolders
from loadstone.errors import LoadstoneError
from loadstone.extension.host import Extensions
from loadstone.files import lowered
from loadstone.generation.pipeline import Generation, Pipeline
from loadstone.generation.prompts import Prompter
from loadstone.install.installer import Installer, managed_records
from loadstone.install.packages import LLAMA_CPP, Package
from loadstone.installed import read_libraries
from loadstone.jobs import Jobs
from loadstone.lab.jobs import Lab
from loadstone.mcp_client.servers import McpServers
from loadstone.models.catalog.hub import DownloadError
from loadstone.models.catalog.scan import Catalog
from loadstone.models.downloads import Downloads
from loadstone.models.manager import ModelManager
from loadstone.models.model_folders import ModelFolders
from loadstone.models.selection import ModelSelection
from loadstone.people import require_admin
from loadstone.preferences import Preferences
from loadstone.privacy import make_private
from loadstone.retrieval.embedder import MODEL_SETTING, Embedder
from loadstone.retrieval.folder_index import FolderIndex
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.tasks import Task
from loadstone.training.entrants import Entrants
from loadstone.training.evaluation import Evaluator
from loadstone.training.launcher import Training
from loadstone.training.workbench import Workbench

log = logging.getLogger(__name__)

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class SharedState:
    """`models` loads and evicts; `selection` is the acting person's view of them, and `chats` their conversations."""

    def __init__(self, settings: Settings, installer: Installer | None = None) -> None:
        make_private(settings.data_dir)
        self.settings = settings
        self.preferences = Preferences(settings)
        self.installer = installer or Installer(managed_records())
        self.catalog = Catalog(
            self.preferences.model_dirs, settings.remotes, settings.trust_remote_code, settings.stores
        )
        self.model_folders = ModelFolders(settings, self.preferences, self.catalog)
        self.prefix_folders = PrefixFolders(settings.prefix_dir, settings.limits.prefix_disk_bytes)
        self.jobs = Jobs()
        self.downloads = Downloads(self.catalog, self.jobs)
        self.models = ModelManager(settings, self.catalog, self.installer)
        self.selection = ModelSelection(self.models, self.preferences.aliases)
        self.soft_prompts = SoftPromptLibrary(settings.softprompt_dir, settings.limits)
        self.prompter = Prompter(settings, self.soft_prompts)
        read_text = partial(read_for_extension, settings.limits)
        self.embedder = Embedder(self.models, self.downloads, lowered(dict(settings.stored)).get(MODEL_SETTING))
        open_index = partial(FolderIndex, self.models, self.embedder, read_document, settings.limits)
        self.extensions = Extensions(settings, self.installer, self._model_name, read_text, open_index)
        self.models.planner.added_loaders = self.catalog.has_added_loaders = self.extensions.loaders
        self.pipeline: Pipeline = partial(Generation, self.prompter, self.extensions)
        self.mcp = McpServers(settings)
        self.presets = Presets(settings.data_dir / "presets")
        self.characters = Characters(settings.data_dir / "characters")
        self.workspaces = Workspaces(settings, self._new_workspace)
        self.training = Training(settings, self.models, self.soft_prompts, self.prompter, self.jobs)
        self.workbench = Workbench(self.models, self.soft_prompts, self.prompter, self.training.runs)
        entrants = Entrants(self.soft_prompts, settings.lora_dir, self.training)
        self.evaluator = Evaluator(self.models, self.prompter, entrants, self.training.runs)
        self.lab = Lab(settings, self.models, self.soft_prompts, self.prompter, self.jobs)
        self.installer.on_ready = self._package_ready
        self.preferences.on_change = self._apply_preferences
        self._apply_preferences()
        if settings.serves:
            self.prefix_folders.make_room()

    @property
    def chats(self) -> Conversations:
        """Those of the person who is acting."""
        return self.workspaces.own().chats

    @property
    def free_text(self) -> FreeText:
        return self.workspaces.own().free_text

    def load_in_background(
        self, name: str, loader: str | None = None, options: Mapping[str, object] | None = None
    ) -> Task:
        require_admin("load a model")
        entry = self.catalog.get(name)
        self.models.planner.choose(entry, loader, options or {})  # a bad option is refused at once
        work = partial(self.models.load_within, name=entry.name, loader=loader, options=options)
        return self.models.in_background(f"Loading {entry.name}", work)

    def download_and_load(self, repository: str, gguf: str | None) -> None:
        """The current model answers meanwhile, and finishes its replies before it makes way."""
        require_admin("download a model")
        download = self.downloads.start(repository, gguf)

        def switch(_: Task) -> None:
            download.ended.wait()
            if download.result:
                with suppress(LoadstoneError), self.models.lease(download.result):  # the load's own task shows errors
                    pass

        Task(f"Switching to {repository}").start(switch)

    def load_first_model(self, *, fetch_starter: bool) -> Task | None:
        """The model that was in use last time. With no models at all, the starter model."""
        last, entries = self.models.remembered.last_model, self.catalog.scan()
        if any(entry.name == last and not entry.problem for entry in entries):
            return self.load_in_background(last or "")
        writers = [entry for entry in entries if entry.task == "generate"]
        if fetch_starter and all(entry.name == STARTER_MODEL and entry.incomplete for entry in writers):
            return self.models.in_background("Fetching the starter model", self._fetch_starter)
        return None

    def switch_extension(self, name: str, *, on: bool) -> None:
        """At once, and for the next start."""
        require_admin("switch an extension on or off")
        self.extensions.check_exists(name)
        if on:  # first, or a script that hangs or ends the process would do so at every start
            self.extensions.switch_on(name)
        self.preferences.set_extension(name, on=on)
        if not on:
            self.extensions.switch_off(name)

    def close(self) -> None:
        self.installer.close()
        self.jobs.close()
        self.workspaces.stop()
        self.models.close()
        self.extensions.close()
        self.mcp.close()
        self.prompter.close()
        self.workspaces.close()

    def _apply_preferences(self) -> None:
        self.catalog.set_roots(self.preferences.model_dirs)
        self.models.set_idle_timeout(self.preferences.idle_seconds)

    def _new_workspace(self, store: ChatStore) -> Workspace:
        search = ProjectSearch(store, self.models, self.embedder)
        chats = Conversations(
            store, self.selection, self.prompter, self.pipeline, self.presets, self.characters, self.mcp, search,
            self.prefix_folders,
        )  # fmt: skip
        ahead = ReadAhead(chats, self.selection, self.prompter, self.extensions, self.mcp, search)
        return Workspace(chats, FreeText(Notebooks(store.database), self.selection, self.pipeline), ahead)

    def _model_name(self) -> str | None:
        return model.name if (model := self.selection.current) else None

    def _fetch_starter(self, task: Task) -> None:
        try:
            name = self.downloads.fetch(STARTER_MODEL, task)
        except DownloadError as error:
            raise DownloadError(
                f"{error} To add a model by hand, put its folder or GGUF file in {self.settings.model_dirs[0]}."
            ) from None
        task.title = f"Loading {name}"
        self.models.load_within(task, name)
        log.info("This is a small starter model. Larger ones are a click away, in the Models tab.")

    def _package_ready(self, package: Package) -> None:
        self.models.warm_worker.dismiss()  # transformers has noted which packages there are
        # A load in progress has waited for prebuilt libraries, but not for a compiler.
        if package == LLAMA_CPP and (self.models.current or not read_libraries()):
            self.models.reconsider()
