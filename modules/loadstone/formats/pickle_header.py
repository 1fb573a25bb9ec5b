"""Lists the tensors of a `torch.save` file, without torch and without running anything in it."""

import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from loadstone.errors import BadFileError
from loadstone.formats.signatures import first_bytes, truncated, wrong_kind
from loadstone.formats.tensors import TensorInfo
from loadstone.units import MIB

_ZIP = b"PK\x03\x04"
_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_LARGEST_LISTING = 64 * MIB
_STORAGES = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
}


def is_torch_file(start: bytes) -> bool:
    return start.startswith(_ZIP) or _LEGACY_MAGIC in start[:32]


@dataclass(frozen=True)
class Storage:
    dtype: str
    key: str


@dataclass(frozen=True)
class StoredTensor:
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class TensorLister(pickle.Unpickler):
    """Knows only the names that a state dict needs, and answers each with an inert stand-in."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        super().__init__(file)
        self._name = name
        self.storage_bytes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _stand_in
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise BadFileError(
            f"{self._name} holds more than tensors ({module}.{name}), so opening it could run code. "
            "Use a safetensors copy of it."
        )

    def persistent_load(self, identity: Any) -> Storage:
        _, (dtype, width), key, _, count = identity[:5]
        self.storage_bytes[key] = int(count) * width
        return Storage(dtype, key)


def _stand_in(storage: Any, offset: int, shape: Any, strides: Any, *_: object) -> StoredTensor:
    own = Storage(storage.dtype, storage.key)  # fails on anything but a storage
    return StoredTensor(own, int(offset), tuple(map(int, shape)), tuple(map(int, strides)))


def read_pickle_header(path: Path) -> dict[str, TensorInfo]:
    start = first_bytes(path)
    if not is_torch_file(start):
        raise wrong_kind(path, "PyTorch")
    try:
        state = list_zip(path) if start.startswith(_ZIP) else _list_legacy(path)
    except BadFileError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadFileError(f"{path.name} is cut short or damaged ({error}). Download it again.") from None
    if isinstance(state, dict) and "_strategy" in state:
        raise BadFileError(f"{path.name} is an RWKV model already converted for one strategy. Use the original file.")
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(value, StoredTensor) for name, value in state.items()
    ):
        raise BadFileError(
            f"{path.name} is not a plain set of named tensors. It may be a training checkpoint: "
            "save the model's `state_dict()` alone."
        )
    return {name: TensorInfo(tensor.storage.dtype, tensor.shape, path) for name, tensor in state.items()}


def list_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        listings = [member for member in archive.infolist() if member.filename.endswith("data.pkl")]
        if not listings or listings[0].file_size > _LARGEST_LISTING:
            raise wrong_kind(path, "PyTorch")
        with archive.open(listings[0]) as file:
            return TensorLister(file, path.name).load()


def _list_legacy(path: Path) -> object:
    with path.open("rb") as file:
        for _ in range(3):  # magic number, protocol version, system facts
            TensorLister(file, path.name).load()
        lister = TensorLister(file, path.name)
        state = lister.load()
        TensorLister(file, path.name).load()  # the order of the storages; each follows, behind a 64-bit count
        needed = file.tell() + sum(8 + size for size in lister.storage_bytes.values())
    if needed > path.stat().st_size:
        raise truncated(path, needed)
    return state
