"""Small float arrays from the bytes of .npy, safetensors and torch files. Nothing in them is run."""

import io
import json
import math
import pickletools
import tokenize
from typing import Any

import numpy as np
import safetensors
from numpy.lib import format as npy
from numpy.typing import NDArray

from loadstone.errors import BadFileError
from loadstone.formats.archives import Archive
from loadstone.formats.pickle_header import StoredTensor, TensorLister

Floats = NDArray[np.float32]

_SAFETENSORS_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def read_npy(data: bytes, where: str) -> Floats:
    stream = io.BytesIO(data)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise BadFileError(f"{where} is not a NumPy array ({error}). Download it again.") from None
    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (dtype.kind in "fV" and size > len(data) - stream.tell()):
        raise BadFileError(f"{where} is cut short. Download it again.")
    kind = "bfloat16" if dtype == np.dtype("V2") else dtype  # how bfloat16 comes out of np.save
    return np.ascontiguousarray(
        _floats(stream.read(size), kind, where).reshape(shape, order="F" if by_columns else "C")
    )


def read_safetensors(data: bytes, where: str) -> dict[str, Floats]:
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise BadFileError(f"{where} is not a readable safetensors file ({error}). Download it again.") from None
    return {
        name: _floats(one["data"], _SAFETENSORS_TYPES.get(one["dtype"], one["dtype"]), where).reshape(one["shape"])
        for name, one in tensors
    }


def safetensors_header(start: bytes) -> Any:
    """Unchecked. The library gives the metadata only for a whole file on disk."""
    return json.loads(start[8 : 8 + int.from_bytes(start[:8], "little")])


def read_pickled(data: bytes, where: str, member_limit: int) -> dict[str, Floats]:
    """What `torch.save` or `pickle.dumps` made of a state dict, or of one tensor, which is named ""."""
    try:
        storages = _Storages(where)
        if data.startswith(b"PK"):
            archive = Archive(data, where, member_limit)
            state = storages.load(io.BytesIO(archive.read("data.pkl") or b""))
            storages.bytes = {key: archive.read(key) or b"" for key in storages.sizes}
        else:
            state = storages.load_old(data)
        tensors = state if isinstance(state, dict) else {"": state}
        return {str(name): _values(t, storages.bytes[t.storage.key], where) for name, t in tensors.items()}
    except BadFileError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadFileError(f"{where} is damaged, or holds more than tensors ({error}). Download it again.") from None


class _Storages:
    """Gathers the bytes behind a file's tensors."""

    def __init__(self, where: str) -> None:
        self._where = where
        self.sizes: dict[str, int] = {}
        self.bytes: dict[str, bytes] = {}

    def load(self, stream: io.BytesIO) -> Any:
        start, outer = stream.tell(), self
        # The unpickler allocates whatever lengths and memo indexes claim. This pass only reads them.
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if opcode.name.endswith("PUT") and int(argument or 0) > count:
                raise ValueError("a memo index is out of range")
        end = stream.tell()

        class Lister(TensorLister):
            def find_class(self, module: str, name: str) -> Any:
                # The real one would unpickle its argument freely.
                is_nested = (module, name) == ("torch.storage", "_load_from_bytes")
                return (lambda data: outer.load_old(data)) if is_nested else super().find_class(module, name)

        lister = Lister(io.BytesIO(stream.getbuffer()[start:end]), self._where)
        value = lister.load()
        self.sizes |= lister.storage_bytes
        return value

    def load_old(self, data: bytes) -> Any:
        """A plain pickle, or torch's format of before 1.6: five pickles, then each storage behind its count."""
        stream = io.BytesIO(data)
        if not isinstance(first := self.load(stream), int):
            return first
        _version, _system, value, keys = (self.load(stream) for _ in range(4))
        for key in keys:
            self.bytes[key] = stream.read(8 + self.sizes[key])[8:]
        return value


def _values(tensor: StoredTensor, data: bytes, where: str) -> Floats:
    stored = _floats(data, tensor.storage.dtype, where)
    if math.prod(tensor.shape) > len(stored):
        raise ValueError("a tensor is larger than its data")
    strides = [stride * stored.itemsize for stride in tensor.strides]
    # Unlike as_strided, the constructor checks the bounds.
    return np.ndarray(tensor.shape, np.float32, stored, tensor.offset * stored.itemsize, strides).copy()


def _floats(data: bytes, kind: str | np.dtype[Any], where: str) -> Floats:
    if isinstance(kind, str) and kind == "bfloat16":  # the top half of a float32. ml_dtypes takes a second to import
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if not (kind.startswith("float") if isinstance(kind, str) else kind.kind == "f"):
        raise BadFileError(f"{where} holds {kind} values. It must hold float32, float16 or bfloat16.")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.frombuffer(data, kind).astype(np.float32)
