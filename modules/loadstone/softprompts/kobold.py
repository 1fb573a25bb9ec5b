"""KoboldAI's soft-prompt zips: tensor.npy and meta.json. Nothing is extracted to disk."""

import io
import lzma
import math
import tokenize
import zipfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from loadstone.errors import BadFileError
from loadstone.files import decode_text, parse_object
from loadstone.settings import limit_hint
from loadstone.softprompts.soft_prompt import SoftPrompt
from loadstone.units import format_bytes

# zipfile bounds what one read unpacks for deflate only. Small reads bound it for LZMA and bzip2.
_READ_BYTES = 4096


def read_kobold_zip(path: Path, member_limit: int) -> SoftPrompt:
    try:
        with zipfile.ZipFile(path) as archive:
            tensor, meta = (_member(archive, name, path, member_limit) for name in ("tensor.npy", "meta.json"))
    except (zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise BadFileError(f"{path.name} is not a readable zip file ({error}). Download it again.") from None
    if tensor is None:
        raise BadFileError(f"{path.name} has no tensor.npy in it, so it is not a KoboldAI soft prompt.")
    where = f"meta.json in {path.name}"
    facts = parse_object(decode_text(meta, where), where) if meta and meta.strip() else {}
    title, author, description = (str(facts.get(key) or "") for key in ("name", "author", "description"))
    return SoftPrompt(path.stem, _rows(tensor, f"tensor.npy in {path.name}"), title, author, description)


def _member(archive: zipfile.ZipFile, name: str, path: Path, limit: int) -> bytes | None:
    found = [m for m in archive.infolist() if PurePosixPath(m.filename.replace("\\", "/")).name.lower() == name]
    if len(found) > 1:
        raise BadFileError(f"{path.name} holds {len(found)} files named {name}. Put each soft prompt in its own zip.")
    if not found:
        return None
    if found[0].file_size > limit:
        raise BadFileError(
            f"{name} in {path.name} unpacks to {format_bytes(found[0].file_size)}, past the limit of "
            f"{format_bytes(limit)}. {limit_hint('archive_member_bytes')}"
        )
    with archive.open(found[0]) as member:  # it stops at the declared size
        return b"".join(iter(lambda: member.read(_READ_BYTES), b""))


def _rows(data: bytes, where: str) -> NDArray[np.float32]:
    stream = io.BytesIO(data)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise BadFileError(f"{where} is not a NumPy array ({error}). Download it again.") from None
    if dtype == np.dtype("V2"):  # how bfloat16 comes out of np.save
        import ml_dtypes  # late, because importing it takes over a second

        dtype = np.dtype(ml_dtypes.bfloat16)
    elif dtype.kind != "f":
        raise BadFileError(f"{where} holds {dtype} values. A soft prompt holds float32, float16 or bfloat16.")
    if len(shape) != 2 or min(shape) < 1:
        raise BadFileError(f"{where} has shape {list(shape)}. A soft prompt has two dimensions: rows and width.")
    if math.prod(shape) * dtype.itemsize > len(data) - stream.tell():
        raise BadFileError(f"{where} is cut short. Download it again.")
    values = np.frombuffer(data, dtype, math.prod(shape), stream.tell()).reshape(
        shape, order="F" if by_columns else "C"
    )
    with np.errstate(over="ignore", invalid="ignore"):
        rows = np.ascontiguousarray(values, np.float32)
    if bad := np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist():
        raise BadFileError(
            f"{where} has NaN or infinite values, first in row {bad[0] + 1}. Its training diverged. "
            "Use an earlier save."
        )
    return rows
