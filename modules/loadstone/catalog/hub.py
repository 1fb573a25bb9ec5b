"""What a Hugging Face repository offers, and which of its files a model needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

import httpx2
from huggingface_hub import HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

from loadstone.catalog.gguf_files import part_names
from loadstone.catalog.weight_files import choose_weights, lone_files
from loadstone.errors import LoadstoneError
from loadstone.units import format_names

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/?#]+/[^/?#]+).*")
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")


class DownloadError(LoadstoneError):
    code = "download_failed"


class OfflineError(DownloadError):
    pass


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    checksum: str  # SHA-256 for large files; the Git blob id for small ones


@dataclass(frozen=True)
class Variant:
    """One model among a repository's files."""

    gguf: str | None  # a file that is a model by itself, most often a GGUF; None for the transformers folder
    files: tuple[RemoteFile, ...]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    files: dict[str, RemoteFile]

    def small_files(self) -> tuple[RemoteFile, ...]:
        return tuple(
            file
            for name, file in self.files.items()
            if "/" not in name and name.endswith(_SMALL_FILES) and not name.endswith(".index.json")
        )

    def variants(self) -> list[Variant]:
        found = []
        top = [name for name in self.files if "/" not in name]
        if "config.json" in top and (weights := choose_weights(top)):
            if weights[0].endswith(".index.json"):
                stem, suffix = weights[0].removesuffix(".index.json").rsplit(".", 1)
                weights += [name for name in top if name.startswith(stem) and name.endswith(f".{suffix}")]
            found.append(Variant(None, self.small_files() + tuple(self.files[name] for name in weights)))
        else:  # RWKV's files, bare weights, or several quantized copies
            found += [Variant(name, (*self.small_files(), self.files[name])) for name in lone_files(top)]
        for name in sorted(self.files):
            parts = part_names(name)
            if name.lower().endswith(".gguf") and "mmproj" not in name.lower() and name == parts[0]:
                found.append(Variant(name, tuple(self.files[part] for part in parts if part in self.files)))
        if not found:
            raise DownloadError(f"{self.name} has no weights that Loadstone reads.")
        return found

    def variant(self, gguf: str | None) -> Variant:
        variants = self.variants()
        for variant in variants:
            if variant.gguf == gguf or (gguf is None and len(variants) == 1):
                return variant
        names = [variant.gguf for variant in variants if variant.gguf]
        raise DownloadError(f"Choose one of the files in {self.name}: {format_names(names, 40) or 'it has no GGUF'}.")


def repository_name(text: str) -> str:
    """`org/name`, from that or from the address of the model's page."""
    page = _PAGE.fullmatch(text.strip())
    name = page[1] if page else text.strip().strip("/")
    if not _NAME.fullmatch(name) or ".." in name or "--" in name or name.endswith(".") or len(name) > 192:
        raise DownloadError(f"'{text}' is not a repository name. It should look like Qwen/Qwen2.5-0.5B-Instruct.")
    return name


def look_up(text: str, token: str | None = None) -> Repository:
    name, api = repository_name(text), HfApi(token=token)
    with hub_errors(name):
        revision = api.model_info(name, timeout=15).sha or "main"
        listing = [f for f in api.list_repo_tree(name, recursive=True, revision=revision) if isinstance(f, RepoFile)]
    for file in listing:
        path = PurePosixPath(file.path)
        if path.is_absolute() or ".." in path.parts or re.search(r"[\\:]", file.path):
            raise DownloadError(f"{name} lists a file that would land outside its folder: {file.path}.")
    files = {f.path: RemoteFile(f.path, f.size, f.lfs.sha256 if f.lfs else f.blob_id) for f in listing}
    return Repository(name, revision, files)


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        if error.response.headers.get("X-Error-Code") == "GatedRepo":
            why = "is gated. Accept its licence on its Hugging Face page, then give an access token"
        elif status in (401, 403, 404):
            why = "was not found. Check the name; a private or gated model needs an access token"
        else:
            why = f"could not be fetched: Hugging Face answered {status}. Try again later"
        raise DownloadError(f"{name} {why}.") from None
    except (httpx2.TransportError, OfflineModeIsEnabled) as error:
        cause = "HF_HUB_OFFLINE is set" if isinstance(error, OfflineModeIsEnabled) else error
        raise OfflineError(f"Hugging Face cannot be reached ({cause}). Try again when you are online.") from None
