"""Writes a model's tensors as transformers keeps them, with no more than one file's worth in memory."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from loadstone.files import write_object
from loadstone.units import GIB

_SHARD_BYTES = 2 * GIB


def write_shards(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    shards, held, total = list[list[str]](), dict[str, torch.Tensor](), 0

    def write() -> None:
        try:
            save_file(held, folder / str(len(shards)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(0, str(error)) from None
        shards.append([*held])
        held.clear()

    for name, tensor in tensors:
        if held and sum(one.nbytes for one in held.values()) + tensor.nbytes > _SHARD_BYTES:
            write()
        held[name], total = tensor.contiguous(), total + tensor.nbytes
    write()
    files = [f"model-{at:05}-of-{len(shards):05}.safetensors" for at in range(1, len(shards) + 1)]
    for number, file in enumerate(files if shards[1:] else ["model.safetensors"]):
        (folder / str(number)).rename(folder / file)
    if shards[1:]:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_object(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})


def write_config(config: Mapping[str, Any], dtype: torch.dtype, quantization: Mapping[str, Any], folder: Path) -> None:
    types = dict.fromkeys({"dtype"} | ({"torch_dtype"} & config.keys()), str(dtype).removeprefix("torch."))
    write_object(folder / "config.json", {**config, **types, "quantization_config": quantization})


def half_type(stored: str) -> torch.dtype:
    """For what is not packed. The kernels compute in 16 bits."""
    return torch.bfloat16 if stored == "bfloat16" else torch.float16
