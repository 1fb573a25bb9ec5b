"""The models in an Ollama store. A manifest's path is the model's name, and its layers are files named by hash."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from loadstone.engine.sampling import LLAMA_CPP_NAMES, NUMBERS
from loadstone.errors import BadFileError
from loadstone.files import parse_json, parse_object, read_bytes, whole_text
from loadstone.formats.go_template import to_jinja
from loadstone.message import Message
from loadstone.models.catalog.entry import ModelEntry, first_count
from loadstone.models.catalog.gguf_files import describe_gguf
from loadstone.models.catalog.modelfile import Modelfile
from loadstone.units import MIB, format_names

_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_OWN_HOSTS = ("registry.ollama.ai", "ollama.com")
_LARGEST_TEXT = 16 * MIB
_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # Ollama's, where a model names none
_SAMPLING_NAMES = {LLAMA_CPP_NAMES.get(name, name): name for name in NUMBERS}
_OWN_ARCHITECTURES = ("gptoss", "mllama", "qwen25vl")  # that only Ollama's engine reads
_ELSEWHERE = "Download a GGUF of it from Hugging Face."

_Layers = dict[str, list[Path]]  # by kind, such as "model" or "system"


def short_name(name: str) -> str:
    """As `ollama list` has it: without Ollama's own host, or the namespace of its library."""
    host, _, rest = name.partition("/")
    return (rest if host in _OWN_HOSTS else name).removeprefix("library/")


def describe_store(store: Path, manifests: Iterable[str]) -> list[ModelEntry]:
    """`manifests` are paths like manifests/HOST/NAMESPACE/MODEL/TAG. Of two with one name, the later counts."""
    named = {}
    for manifest in manifests:
        host, namespace, model, tag = manifest.split("/")[1:]
        named[short_name(f"{unquote(host)}/{namespace}/{model}:{tag}")] = store / manifest
    describe = cache(lambda blob: describe_gguf("", blob))  # many names may share their weights
    return [
        replace(_described(store, manifest, describe), name=name, store="Ollama") for name, manifest in named.items()
    ]


def _described(store: Path, manifest: Path, describe: Callable[[Path], ModelEntry]) -> ModelEntry:
    try:
        layers = _layers(store, manifest)
        if why := _why_unusable(layers):
            return ModelEntry("", manifest, "gguf", problem=why, modelfile=Modelfile(sources=(manifest,)))
        return _with_layers(describe(layers["model"][0]), manifest, layers)
    except (BadFileError, OSError) as error:
        problem = f"Ollama's files for it cannot be read. Pull or create it again there. {error}"
        return ModelEntry("", manifest, "gguf", problem=problem, modelfile=Modelfile(sources=(manifest,)))


def _layers(store: Path, path: Path) -> _Layers:
    manifest = parse_object(_text(path), "Its manifest")
    if "manifests" in manifest:  # one for each of Ollama's runners, of which not all need be here
        listed = [one for one in _objects(manifest["manifests"]) if one.get("format", "gguf") == "gguf"]
        listed.sort(key=lambda one: one.get("runner") != "llamacpp")
        if not (path_here := next((blob for one in listed if (blob := _blob(store, one)).is_file()), None)):
            raise BadFileError("Only its GGUF form can be read here, and that has not been pulled.")
        manifest = parse_object(_text(path_here), "Its manifest")
    layers: _Layers = {}
    for layer in _objects(manifest.get("layers") or []):
        layers.setdefault(str(layer.get("mediaType")).rpartition(".")[2], []).append(_blob(store, layer))
    layers.pop("license", None)
    return layers


def _why_unusable(layers: _Layers) -> str | None:
    if "model" not in layers:
        what = "holds it in a format for Apple's MLX" if "tensor" in layers else "runs it on its own servers"
        return f"Ollama {what}, so there are no weights that can be read here. {_ELSEWHERE}"
    if layers["model"][1:] or layers.get("adapter", [])[1:]:
        return f"Ollama holds its weights, or its adapters, in several files, and only one can be read. {_ELSEWHERE}"
    if missing := [kind for kind, blobs in layers.items() if not all(blob.is_file() for blob in blobs)]:
        return f"Ollama's folder lacks its {format_names(missing)} layer. Pull or create it again there."
    return None


def _with_layers(entry: ModelEntry, manifest: Path, layers: _Layers) -> ModelEntry:
    last = {kind: blobs[-1] for kind, blobs in layers.items()}
    parameters = parse_object(_text(last["params"]), "Its list of parameters") if "params" in last else {}
    numbers = {key: one for key, one in parameters.items() if type(one) is int or _is_finite_float(one)}
    sampling = {_SAMPLING_NAMES[key]: value for key, value in numbers.items() if key in _SAMPLING_NAMES}
    stop = parameters.get("stop")
    applied = {"stop", "seed", "num_predict", "num_ctx", *(numbers.keys() & _SAMPLING_NAMES.keys())}
    others = [whole_text(key) for key in parameters if key not in applied]
    modelfile = Modelfile(
        system=_text(last["system"]) if "system" in last else "",
        examples=_examples(last["messages"]) if "messages" in last else (),
        stop=tuple(whole_text(one) for one in stop if one and isinstance(one, str)) if isinstance(stop, list) else (),
        max_tokens=first_count(numbers, "num_predict") or None,
        seed=int(numbers["seed"]) if numbers.get("seed", -1) >= 0 else None,
        context_length=first_count(numbers, "num_ctx") or None,
        adapter=last.get("adapter"),
        template=to_jinja(_text(last["template"])) if "template" in last else None,
        notes=(f"Of its parameters in Ollama, these have no effect here: {format_names(others)}.",) if others else (),
        sources=(manifest, *last.values()),
    )
    problem = entry.problem and entry.problem.replace(entry.path.name, "Its file")
    if entry.architecture in _OWN_ARCHITECTURES or any(name.startswith(("v.", "a.")) for name in entry.gguf_sizes):
        problem = f"Ollama holds it in a layout of its own, which llama.cpp does not read. {_ELSEWHERE}"
    projector = last.get("projector")
    return replace(
        entry, sampling_defaults={**_USUAL_SAMPLING, **entry.sampling_defaults, **sampling}, modelfile=modelfile,
        projector=projector, sees=projector is not None, problem=problem,
    )  # fmt: skip


def _examples(blob: Path) -> tuple[Message, ...]:
    turns = _objects(parse_json(_text(blob), "Its list of messages"))
    if any(one.get("role") not in ("system", "user", "assistant") for one in turns):
        raise BadFileError("One of its messages has an unknown role.")
    return tuple(Message(one["role"], whole_text(str(one.get("content") or ""))) for one in turns)


def _is_finite_float(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _objects(value: object) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(one, dict) for one in value)):
        raise BadFileError("They are not laid out as Ollama writes them.")
    return value


def _blob(store: Path, layer: dict[str, Any]) -> Path:
    """Only a hash makes a file's name, so no manifest leads out of the store."""
    if not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
        raise BadFileError("Its manifest has a layer with no SHA-256.")
    return store / "blobs" / f"sha256-{digest[1]}"


def _text(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > _LARGEST_TEXT:
        raise BadFileError(f"{path.name} is not a manifest, or a text of one.")
    return read_bytes(path).decode("utf-8-sig", errors="replace")
