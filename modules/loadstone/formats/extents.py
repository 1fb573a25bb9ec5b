"""Where each tensor's bytes lie in its file, so that it can be read or mapped without the rest."""

import json
import math
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from loadstone.formats.flexgen_folder import is_npy, read_npy_header, tensor_name
from loadstone.formats.pickle_header import StoredTensor, list_zip
from loadstone.formats.safetensors_header import is_safetensors
from loadstone.formats.signatures import first_bytes
from loadstone.formats.tensors import TYPE_BYTES, TensorInfo


class Extent(NamedTuple):
    info: TensorInfo
    offset: int


def locate(tensors: Mapping[str, TensorInfo]) -> dict[str, Extent]:
    """Leaves out those that do not lie in one piece, row by row. The headers have been checked before."""
    offsets = {path: _offsets(path) for path in {info.path for info in tensors.values()}}
    return {
        name: Extent(info, offsets[info.path][name])
        for name, info in tensors.items()
        if name in offsets[info.path] and info.dtype in TYPE_BYTES and info.elements
    }


def _offsets(path: Path) -> dict[str, int]:
    start = first_bytes(path)
    if is_safetensors(start):
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
        return {name: 8 + length + one["data_offsets"][0] for name, one in header.items() if name != "__metadata__"}
    if is_npy(start):
        _, offset = read_npy_header(path)
        return {} if offset is None else {tensor_name(path.name): offset}
    return _zip_offsets(path) if start.startswith(b"PK") else {}


def _zip_offsets(path: Path) -> dict[str, int]:
    storages = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED and "/data/" in member.filename:
                file.seek(member.header_offset + 26)  # the lengths of the local header's name and padding
                start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                storages[member.filename.rpartition("/")[2]] = start, member.file_size
    offsets = {}
    for name, tensor in list_zip(path).items():
        (start, size), width = storages.get(tensor.storage.key, (0, -1)), TYPE_BYTES[tensor.storage.dtype]
        if _is_in_order(tensor) and 0 <= tensor.offset <= size // width - math.prod(tensor.shape):
            offsets[name] = start + tensor.offset * width
    return offsets


def _is_in_order(tensor: StoredTensor) -> bool:
    shape = tensor.shape
    return all(shape[axis] == 1 or step == math.prod(shape[axis + 1 :]) for axis, step in enumerate(tensor.strides))
