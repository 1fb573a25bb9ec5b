"""What is decided at start and stays fixed while the app runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from loadstone.units import GIB, MIB

App = Literal["Ollama", "LM Studio", "Hugging Face"]
OptionValue = int | float | str
Options = Mapping[str, OptionValue]
UPLOAD_PATH = "/ui/uploads"  # the one route that `upload_bytes` bounds, in the place of `request_bytes`


@dataclass(frozen=True)
class Limits:
    """Each can be changed with `--limit NAME=VALUE`."""

    request_bytes: int = 16 * MIB
    upload_bytes: int = 256 * MIB
    archive_member_bytes: int = 256 * MIB
    prefix_bytes: int = 4 * GIB
    import_bytes: int = 16 * GIB
    scanned_pages: int = 32
    json_depth: int = 64
    waiting_requests: int = 256
    reply_logprobs: int = 1_000_000
    unread_bytes: int = 64 * MIB
    stored_response_bytes: int = 128 * MIB
    template_seconds: int = 2
    template_bytes: int = 16 * MIB
    repack_cache_bytes: int = 64 * GIB
    prefix_cache_bytes: int = 2 * GIB
    prefix_disk_bytes: int = 8 * GIB
    loaded_models: int = 3
    remote_seconds: int = 300
    rank_seconds: int = 20
    document_seconds: int = 120
    stall_seconds: int = 600
    tool_seconds: int = 120


def limit_hint(name: str) -> str:
    return f"Start Loadstone with --limit {name}=VALUE to raise it."


@dataclass(frozen=True)
class Launch:
    """This process's place among those that `deepspeed` or `torchrun` started."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    address: str  # rank 0's
    port: int


@dataclass(frozen=True)
class Remote:
    """An OpenAI-compatible server."""

    name: str
    url: str  # ends with /v1 or the like
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Alias:
    pattern: str
    target: str | None  # None is whichever model is the current one

    @property
    def is_pattern(self) -> bool:
        return "*" in self.pattern or "?" in self.pattern


@dataclass(frozen=True)
class Store:
    """Where another app may keep its models."""

    app: App
    path: Path


@dataclass(frozen=True)
class Settings:
    model_dirs: tuple[Path, ...]
    softprompt_dir: Path
    extension_dir: Path
    data_dir: Path
    lora_dir: Path
    limits: Limits = Limits()
    trust_remote_code: bool = False
    verbose: bool = False
    force_cpu: bool = False
    # Command-line choices for every model of this run. They outrank remembered ones, and are not remembered.
    default_loader: str | None = None
    default_options: Options = field(default_factory=dict)
    rwkv_cuda_kernel: bool = False
    # For any model that has none: a name, or an absolute path.
    tokenizer: str | None = None
    chat_template: str | None = None
    base_model: str | None = None
    disk_cache_dir: Path | None = None
    nvme_offload_dir: Path | None = None
    launch: Launch | None = None
    remotes: tuple[Remote, ...] = ()
    mcp_servers: object = field(default_factory=dict, repr=False)  # the settings file's mcpServers, as it stands
    aliases: tuple[Alias, ...] = ()
    spare_worker: bool = True
    read_ahead: bool = True
    serves: bool = False  # it is the one server on its data folder, so it may mend what a crash has left
    idle_seconds: float | None = None
    extensions: tuple[str, ...] = ()
    stores: tuple[Store, ...] = ()
    # What set each flag that is set, by its name in the settings file: the flag, or that file's name.
    origins: Mapping[str, str] = field(default_factory=dict)
    # For extensions to read: the command line, and the settings file.
    flags: Mapping[str, object] = field(default_factory=dict, repr=False)
    stored: Mapping[str, object] = field(default_factory=dict, repr=False)

    def offload_home(self, loader: str) -> Path:
        return (
            (self.nvme_offload_dir if loader == "deepspeed" else None)
            or self.disk_cache_dir
            or self.cache_dir / "offload"
        )

    @property
    def cache_dir(self) -> Path:
        return self.data_dir / "cache"

    @property
    def measurement_dir(self) -> Path:
        return self.cache_dir / "measured"

    @property
    def prefix_dir(self) -> Path:
        return self.cache_dir / "prefixes"


def home_folder() -> Path:
    """Where the models, the data and the other folders are by default."""
    import platformdirs  # not at the top: the first run's installer needs this module before anything is installed

    return checkout_root() or platformdirs.user_data_path("loadstone", appauthor=False)


def checkout_root() -> Path | None:
    """The clone that this code runs from, or None when it is installed as a package."""
    root = Path(__file__).resolve().parents[2]
    return root if (root / "server.py").is_file() and (root / "modules" / "loadstone").is_dir() else None
