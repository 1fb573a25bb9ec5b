"""Describes weights that go with a config.json, or with none."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadstone.errors import BadFileError
from loadstone.files import read_object
from loadstone.formats.checkpoint import Checkpoint, describe_checkpoint
from loadstone.formats.flexgen_folder import flexgen_files, published_config
from loadstone.formats.model_types import text_config
from loadstone.formats.packed.claims import Claim
from loadstone.formats.rwkv_header import is_rwkv, rwkv_version
from loadstone.formats.sentence_transformers import longest_input, task_of
from loadstone.formats.tensors import FLOAT_TYPES, TensorInfo
from loadstone.formats.vision import can_see
from loadstone.formats.weight_files import expected_files, one_for_each_tensor
from loadstone.formats.weights import list_tensors
from loadstone.models.catalog.config_facts import with_planning_facts
from loadstone.models.catalog.entry import Format, ModelEntry, Shape, commonest, first_count, numbers_in, shape_of
from loadstone.models.catalog.support import why_no_generator
from loadstone.units import format_names

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
_SAMPLING_KEYS = {key: key for key in ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")}
_METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "8bit": "bitsandbytes", "4bit": "bitsandbytes"}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def describe_weights(
    name: str, folder: Path, chosen: list[str], base: Path | None = None, group_hint: int | None = None
) -> ModelEntry:
    """`base` is another folder to take the config from."""
    kind: Format = "pytorch" if chosen and ".safetensors" not in chosen[0].lower() else "safetensors"
    kind, home = "flexgen" if flexgen_files(chosen) else kind, base or folder
    entry = ModelEntry(name, folder, kind, chosen=tuple(chosen), base=base, has_tokenizer=has_tokenizer(folder))
    try:
        config = read_object(home / "config.json", optional=True)
        entry = _with_config(entry, config) if config else entry
        expected = expected_files(folder, chosen)
        present = tuple(path for path in expected if path.is_file() and path.stat().st_size > 0)
        entry = replace(entry, files=present, size=sum(path.stat().st_size for path in present))
        if not expected or len(present) < len(expected):
            missing = [path.name for path in expected if path not in present] or ["the weights"]
            if kind == "flexgen":
                return replace(entry, problem=f"Missing or empty: {format_names(missing)}. Convert the model again.")
            problem = f"Missing or empty: {format_names(missing)}. Download the model again: whole files are kept."
            return replace(entry, problem=problem, incomplete=True)
        tensors = list_tensors(present)
        if kind == "flexgen" and not config and (config := published_config(tensors)):
            entry = _with_config(entry, config)
        if one_for_each_tensor(chosen):
            _check_named_for_their_tensors(present, tensors)
        if is_rwkv(tensors):
            return _as_rwkv(entry, tensors)
        if task := task_of(home, config):
            entry = replace(entry, task=task, context_length=longest_input(home, config, entry.context_length))
        elif why := why_no_generator(config):
            raise BadFileError(why)
        claims = _claims(folder, {} if base else config)
        entry = _with_checkpoint(entry, describe_checkpoint(config, tensors, claims, group_hint))
        if task and entry.kind != "float":
            raise BadFileError(f"Embedding and rerank models are not read from {entry.precision}. Try a GGUF of it.")
        generation = config | read_object(home / "generation_config.json", optional=True)
        return replace(
            entry,
            needs_base=not config,
            sees=bool(entry.checkpoint and can_see(entry.checkpoint, home)),
            sampling_defaults=_sampling_defaults(generation),
            end_tokens=_end_tokens(config, config.get("text_config"), generation),
        )
    except BadFileError as error:
        return replace(entry, problem=str(error))


def _check_named_for_their_tensors(files: tuple[Path, ...], tensors: Mapping[str, TensorInfo]) -> None:
    wrong = {info.path for name, info in tensors.items() if info.path.stem != name}
    if wrong := wrong | {path for path in files if path.stem not in tensors}:
        raise BadFileError(
            f"{min(wrong).name} does not hold just the tensor that it is named for. Split the model again."
        )


def _claims(folder: Path, config: Mapping[str, Any]) -> list[Claim]:
    found = [
        (name, read_object(folder / name, optional=True)) for name in ("quantize_config.json", "quant_config.json")
    ]
    found.append(("config.json", config.get("quantization_config") or config.get("compression_config") or {}))
    return [Claim(name, values) for name, values in found if values and isinstance(values, dict)]


def _with_config(entry: ModelEntry, config: Mapping[str, Any]) -> ModelEntry:
    text = text_config(config)
    layers = first_count(text, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    length = first_count(text, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
    return replace(
        with_planning_facts(entry, text),
        architecture=str(config.get("model_type", "unknown")),
        context_length=length or None,
        layers=layers,
        shape=Shape(first_count(text, "hidden_size", "n_embd", "d_model")),
    )


def _with_checkpoint(entry: ModelEntry, checkpoint: Checkpoint) -> ModelEntry:
    method = checkpoint.method
    precision = (
        f"{_METHOD_NAMES.get(method, method)} {checkpoint.bits}-bit" if method else _float_type(checkpoint.plain)
    )
    precision = checkpoint.scaled.upper() or precision
    shape = shape_of(checkpoint.shapes, entry.shape.hidden_size)
    if checkpoint.bitsandbytes == 4:  # its matrices are stored as one long column
        shape = replace(shape, inner=2 * shape.inner // max(1, shape.hidden_size))
    return replace(entry, checkpoint=checkpoint, parameters=checkpoint.parameters, precision=precision, shape=shape)


def _as_rwkv(entry: ModelEntry, tensors: Mapping[str, TensorInfo]) -> ModelEntry:
    return replace(
        entry,
        format="rwkv",
        architecture=f"rwkv{rwkv_version(tensors)}",
        checkpoint=Checkpoint({}, tensors),
        parameters=sum(info.elements for info in tensors.values()),
        precision=_float_type(tensors),
        context_length=None,
        cache=(),
        shape=shape_of({name: info.shape for name, info in tensors.items()}, tensors["emb.weight"].shape[-1]),
        end_tokens=frozenset({0}),
    )


def _float_type(tensors: Mapping[str, TensorInfo]) -> str | None:
    return commonest((info.dtype, info.elements) for info in tensors.values() if info.dtype in FLOAT_TYPES)


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, float]:
    defaults = numbers_in(generation, _SAMPLING_KEYS)
    return defaults | {"temperature": 0.0} if generation.get("do_sample") is False else defaults


def _end_tokens(*sources: object) -> frozenset[int]:
    values = [source.get("eos_token_id") for source in sources if isinstance(source, dict)]
    tokens = [token for value in values for token in (value if isinstance(value, list) else [value])]
    return frozenset(token for token in tokens if isinstance(token, int))
