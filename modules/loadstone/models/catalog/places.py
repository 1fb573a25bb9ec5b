"""Where Ollama, LM Studio and Hugging Face's libraries keep their models."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from loadstone.errors import BadFileError
from loadstone.files import read_object, read_text
from loadstone.models.catalog.listing import OLLAMA_MANIFESTS
from loadstone.settings import App, Store

# Those of Ollama's Linux service, as its own script, distributions and the snap set it up.
_SERVICE_FOLDERS = (
    "usr/share/ollama/.ollama/models", "var/lib/ollama", "var/lib/ollama/models", "var/lib/ollama/.ollama/models",
    "var/snap/ollama/common/models",
)  # fmt: skip
_SERVICE_SETTING = re.compile(r"""^\s*Environment=.*?(?:"OLLAMA_MODELS=([^"]+)"|OLLAMA_MODELS=(\S+))""", re.MULTILINE)


def usual_stores(home: Path, environment: Mapping[str, str], system: Path | None) -> tuple[Store, ...]:
    """Whether or not they exist. `system` is the root folder, under which services keep theirs."""
    places: dict[App, Iterator[str | Path | None]] = {
        "Ollama": _of_ollama(home, environment, system),
        "LM Studio": _of_lm_studio(home),
        "Hugging Face": _of_hugging_face(home, environment),
    }
    stores = (Store(app, Path(os.path.expanduser(path))) for app, paths in places.items() for path in paths if path)
    return tuple(dict.fromkeys(store for store in stores if store.path.is_absolute() and "\0" not in str(store.path)))


def app_at(real_path: Path, stores: Sequence[Store]) -> App | None:
    """The app in whose store a folder lies. Only LM Studio's has no layout to know it by."""
    parts = real_path.parts
    if any(one.startswith("models--") and inner in ("snapshots", "blobs") for one, inner in pairwise(parts)):
        return "Hugging Face"
    if real_path.name == "blobs" and any(os.path.isdir(real_path.with_name(name)) for name in OLLAMA_MANIFESTS):
        return "Ollama"
    moved = (os.path.realpath(store.path) for store in stores if store.app == "LM Studio")
    is_in_usual = any(one in (".lmstudio", "lm-studio") and inner == "models" for one, inner in pairwise(parts))
    return "LM Studio" if is_in_usual or any(map(real_path.is_relative_to, moved)) else None


def _of_ollama(home: Path, environment: Mapping[str, str], system: Path | None) -> Iterator[str | Path | None]:
    yield environment.get("OLLAMA_MODELS", "").strip().strip("\"'")
    yield home / ".ollama" / "models"
    if system is None:
        return
    units = system / "etc/systemd/system"
    for unit in (units / "ollama.service", *sorted(units.glob("ollama.service.d/*.conf"))):
        yield from (quoted or bare.strip("\"'") for quoted, bare in _SERVICE_SETTING.findall(_text(unit)))
    yield from (system / folder for folder in _SERVICE_FOLDERS)


def _of_lm_studio(home: Path) -> Iterator[str | Path | None]:
    pointer = _text(home / ".lmstudio-home-pointer").strip()
    with suppress(ValueError, RecursionError):
        pointer = str(json.loads(pointer))  # some versions quote it
    for own_home in (*[Path(pointer)] * bool(pointer), home / ".lmstudio", home / ".cache" / "lm-studio"):
        with suppress(BadFileError, ValueError):
            yield str(read_object(own_home / "settings.json").get("downloadsFolder") or "")
        yield own_home / "models"


def _of_hugging_face(home: Path, environment: Mapping[str, str]) -> Iterator[str | Path | None]:
    yield from map(environment.get, ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"))
    if own_home := environment.get("HF_HOME"):
        yield Path(own_home, "hub")
    if cache := environment.get("XDG_CACHE_HOME"):
        yield Path(cache, "huggingface", "hub")
    yield home / ".cache" / "huggingface" / "hub"


def _text(path: Path) -> str:
    with suppress(BadFileError):
        return read_text(path)
    return ""
