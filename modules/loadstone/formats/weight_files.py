"""Which of a folder's files belong together, going by their names."""

import re
from collections.abc import Collection
from pathlib import Path

from loadstone.errors import BadFileError
from loadstone.files import read_object
from loadstone.formats.flexgen_folder import flexgen_files

_STANDARD = {".safetensors": "model", ".bin": "pytorch_model", ".pt": "model", ".pth": "model"}
_NOT_WEIGHTS = ("adapter_", "training_args", "optimizer", "scheduler", "rng_state", "scaler", "ggml", "openvino", ".")
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.\w+)")
_INDEX = ".index.json"


def one_for_each_tensor(names: Collection[str]) -> list[str]:
    """The files of a model that llm-awq has split, each named for the tensor in it."""
    files = sorted(name for name in names if re.fullmatch(r"([^/]+/)?\w+(\.\w+)+\.pt", name))
    return files if sum(name.endswith((".weight.pt", ".qweight.pt")) for name in files) > 2 else []


def choose_weights(names: Collection[str]) -> list[str]:
    """The folder's one model: an index, or the files themselves. Nothing if several files each hold a model."""
    if files := one_for_each_tensor(names) or flexgen_files(names):
        return files
    for suffix, stem in _STANDARD.items():
        for standard in (stem + suffix, stem + suffix + _INDEX):
            if standard in names:
                return [standard]
        if indexes := _ending(names, suffix + _INDEX):
            return indexes[:1]
        if found := _ending(names, suffix):
            shards = [name for name in found if _SHARD.fullmatch(name)]
            return shards or (found if len(found) == 1 else [])
    return []


def lone_files(names: Collection[str]) -> list[str]:
    """Files that may each hold a whole model of their own."""
    if one_for_each_tensor(names) or any(name.endswith(_INDEX) for name in names):
        return []
    standard = {stem + suffix for suffix, stem in _STANDARD.items()}
    return [n for suffix in _STANDARD for n in _ending(names, suffix) if n not in standard and not _SHARD.fullmatch(n)]


def reads_in_place(entry_file: Path, config_folder: Path) -> bool:
    """Whether transformers, given the folder, finds these weights as safetensors files."""
    return entry_file in (config_folder / "model.safetensors", config_folder / f"model.safetensors{_INDEX}")


def expected_files(folder: Path, chosen: list[str]) -> list[Path]:
    if chosen and chosen[0].endswith(_INDEX):
        weight_map = read_object(folder / chosen[0]).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise BadFileError(f"{chosen[0]} has no weight_map. Download the model again.")
        chosen = sorted({str(name) for name in weight_map.values()})
        if outside := [name for name in chosen if re.search(r"[/\\:\0]", name)]:
            raise BadFileError(f"The index points outside its folder ({outside[0]}). Download the model again.")
    elif chosen and (shard := _SHARD.fullmatch(chosen[0])):
        chosen = [f"{shard[1]}{number:05}{shard[3]}" for number in range(1, int(shard[4]) + 1)]
    return [folder / name for name in chosen]


def _ending(names: Collection[str], ending: str) -> list[str]:
    return sorted(name for name in names if name.lower().endswith(ending) and not name.startswith(_NOT_WEIGHTS))
