"""Lists the tensors of a safetensors file, without reading them."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from loadstone.errors import BadFileError
from loadstone.formats.signatures import first_bytes, wrong_kind
from loadstone.formats.tensors import TensorInfo

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
}


def is_safetensors(start: bytes) -> bool:
    # A 64-bit header length, then the header's opening bracket.
    return start[4:9] == b"\0\0\0\0{"


def read_safetensors_header(path: Path) -> dict[str, TensorInfo]:
    if not is_safetensors(first_bytes(path)):
        raise wrong_kind(path, "safetensors")
    try:
        # The library checks every offset against the file's length.
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return {
                name: TensorInfo(_DTYPES.get(part.get_dtype(), part.get_dtype().lower()), tuple(part.get_shape()), path)
                for name, part in slices.items()
            }
    except SafetensorError as error:
        raise BadFileError(f"{path.name} is cut short or damaged ({error}). Download it again.") from None
