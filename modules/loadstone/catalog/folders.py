"""Describes a transformers folder."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadstone.catalog.entry import ModelEntry, commonest, first_count, numbers_in
from loadstone.errors import BadFileError
from loadstone.files import read_object
from loadstone.formats.tensors import FLOAT_TYPES, TensorInfo
from loadstone.formats.weights import list_tensors
from loadstone.units import format_names

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
_NOT_WEIGHTS = ("adapter_", "training_args", "optimizer", "scheduler", "rng_state", "scaler", "ggml", "openvino", ".")
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.\w+)")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_SAMPLING_KEYS = {key: key for key in ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")}
# Causal masks that old checkpoints stored beside their parameters.
_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def choose_weights(names: Collection[str]) -> list[str]:
    """Among a folder's files, the one set of weights to use: an index, or the files themselves."""
    for suffix, standard in ((".safetensors", "model"), (".bin", "pytorch_model"), (".pt", "model"), (".pth", "model")):
        if standard + suffix in names:
            return [standard + suffix]
        if f"{standard}{suffix}.index.json" in names:
            return [f"{standard}{suffix}.index.json"]
        for ending in (f"{suffix}.index.json", suffix):
            found = sorted(n for n in names if n.lower().endswith(ending) and not n.startswith(_NOT_WEIGHTS))
            if found:
                return found if ending == suffix else found[:1]
    return []


def describe_folder(name: str, folder: Path, file_names: Collection[str]) -> ModelEntry:
    chosen = choose_weights(file_names)
    entry = ModelEntry(
        name,
        folder,
        "pytorch" if chosen and ".safetensors" not in chosen[0].lower() else "safetensors",
        has_tokenizer=has_tokenizer(folder),
    )
    try:
        if "config.json" not in file_names:
            raise BadFileError("These weights have no config.json. Copy it from the model that they were made from.")
        config = read_object(folder / "config.json")
        entry = _with_config(entry, config)
        expected = _expected_files(folder, chosen)
        present = tuple(path for path in expected if path.is_file() and path.stat().st_size > 0)
        entry = replace(entry, files=present, size=sum(path.stat().st_size for path in present))
        if not expected or len(present) < len(expected):
            missing = [path.name for path in expected if path not in present] or ["the weights"]
            problem = f"Missing or empty: {format_names(missing)}. Download the model again: whole files are kept."
            return replace(entry, problem=problem, incomplete=True)
        entry = _with_tensors(entry, config, list_tensors(present))
        generation = config | read_object(folder / "generation_config.json", optional=True)
        return replace(
            entry,
            sampling_defaults=_sampling_defaults(generation),
            end_tokens=_end_tokens(config, config.get("text_config"), generation),
            problem=_why_no_generator(config),
        )
    except BadFileError as error:
        return replace(entry, problem=str(error))


def _expected_files(folder: Path, chosen: list[str]) -> list[Path]:
    if chosen and chosen[0].endswith(".index.json"):
        weight_map = read_object(folder / chosen[0]).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise BadFileError(f"{chosen[0]} has no weight_map. Download the model again.")
        names = sorted({str(name) for name in weight_map.values()})
        if outside := [name for name in names if re.search(r"[/\\:\0]", name)]:
            raise BadFileError(f"{chosen[0]} points outside its folder ({outside[0]}). Download the model again.")
    elif chosen and (shard := _SHARD.fullmatch(chosen[0])):
        names = [f"{shard[1]}{number:05}{shard[3]}" for number in range(1, int(shard[4]) + 1)]
    elif len(chosen) > 1:
        raise BadFileError(
            f"There are several weight files and no index: {format_names(chosen)}. Keep one in each folder."
        )
    else:
        names = chosen
    return [folder / name for name in names]


def _with_config(entry: ModelEntry, config: Mapping[str, Any]) -> ModelEntry:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers = first_count(text, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    heads = first_count(text, "num_attention_heads", "n_head", "n_heads", "num_heads")
    head_size = first_count(text, "head_dim") or first_count(text, "hidden_size", "n_embd", "d_model") // (heads or 1)
    length = first_count(text, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
    return replace(
        entry,
        architecture=str(config.get("model_type", "unknown")),
        context_length=length or None,
        layers=layers,
        cache_values_per_token=2 * layers * head_size * (first_count(text, "num_key_value_heads") or heads),
    )


def _with_tensors(entry: ModelEntry, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> ModelEntry:
    weights = {name: info for name, info in tensors.items() if not name.endswith(_BUFFERS)}
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict) or any(name.endswith((".qweight", ".weight_packed")) for name in weights):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        return replace(entry, packed=True, precision=str(method or "quantized").upper())
    return replace(
        entry,
        parameters=sum(info.elements for info in weights.values()),
        precision=commonest((info.dtype, info.elements) for info in weights.values() if info.dtype in FLOAT_TYPES),
    )


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, float]:
    defaults = numbers_in(generation, _SAMPLING_KEYS)
    return defaults | {"temperature": 0.0} if generation.get("do_sample") is False else defaults


def _end_tokens(*sources: object) -> frozenset[int]:
    values = [source.get("eos_token_id") for source in sources if isinstance(source, dict)]
    tokens = [token for value in values for token in (value if isinstance(value, list) else [value])]
    return frozenset(token for token in tokens if isinstance(token, int))


def _why_no_generator(config: Mapping[str, Any]) -> str | None:
    kind = config.get("model_type", "unknown")
    if config.get("is_encoder_decoder"):
        return f"config.json describes an encoder-decoder model ({kind}). Choose a decoder-only language model."
    classes = config.get("architectures")
    generates = not isinstance(classes, list) or not classes or any(str(c).endswith(_GENERATORS) for c in classes)
    if generates or "AutoModelForCausalLM" in str(config.get("auto_map")):
        return None
    return f"config.json describes a model that does not write text ({kind}). Choose a language model."
