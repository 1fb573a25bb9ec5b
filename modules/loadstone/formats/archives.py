"""Zip files, made in memory, and read there within a limit. Nothing is extracted to disk."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import IO

from loadstone.errors import BadFileError
from loadstone.settings import limit_hint
from loadstone.units import format_bytes

# zipfile bounds what one read unpacks for deflate only. Small reads bound it for LZMA and bzip2.
_READ_BYTES = 4096


class Archive:
    def __init__(
        self, data: bytes | IO[bytes], name: str, member_limit: int, limit_name: str = "archive_member_bytes"
    ) -> None:
        self.name, self._limit, self._limit_name = name, member_limit, limit_name
        with self._explained():
            self._zip = zipfile.ZipFile(io.BytesIO(data) if isinstance(data, bytes) else data)

    def read(self, name: str, about: int | None = None) -> bytes | None:
        """The one member whose path ends so, in any letter case. With `about`, only about so many bytes of it."""
        members = self._zip.infolist()
        found = [m for m in members if f"/{m.filename}".replace("\\", "/").lower().endswith(f"/{name}")]
        if len(found) > 1:
            raise BadFileError(f"{self.name} holds {len(found)} files named {name}. Put each in a zip of its own.")
        if not found:
            return None
        if found[0].file_size > self._limit:
            raise BadFileError(
                f"{name} in {self.name} unpacks to {format_bytes(found[0].file_size)}, past the limit of "
                f"{format_bytes(self._limit)}. {limit_hint(self._limit_name)}"
            )
        with self._explained(), self._zip.open(found[0]) as member:  # it stops at the declared size
            return b"".join(islice(iter(lambda: member.read(_READ_BYTES), b""), about and -(-about // _READ_BYTES)))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise BadFileError(f"{self.name} is not a readable zip file ({error}). Download it again.") from None


def zipped(files: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()
