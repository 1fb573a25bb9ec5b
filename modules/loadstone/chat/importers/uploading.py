"""An import from the browser. Its files arrive in pieces, end to end in one file with no name, and are then read."""

import io
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from loadstone.chat.importers.chats import ChatImport, ImportedChats
from loadstone.chat.importers.sources import Source
from loadstone.errors import LoadstoneError, TooLargeError
from loadstone.files import whole_text, writing_to
from loadstone.settings import Limits, limit_hint
from loadstone.tasks import Task
from loadstone.units import format_bytes

_SILENT_SECONDS = 120  # after which the page that was sending it is taken to have gone


class UploadedImport(Task):
    def __init__(self, files: Sequence[tuple[str, int]], folder: Path, limits: Limits) -> None:
        """`files` are their names and sizes."""
        super().__init__("Importing chats")
        self.outcome: ImportedChats | None = None
        self.size, self.received = sum(size for _, size in files), 0
        if self.size > limits.import_bytes:
            most, hint = format_bytes(limits.import_bytes), limit_hint("import_bytes")
            raise TooLargeError(f"These files come to {format_bytes(self.size)}, past the limit of {most}. {hint}")
        self._files, self._folder = files, folder
        self._arrived = threading.Condition()
        with writing_to(folder, "--data-dir"):
            self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`begin` closes it)

    @property
    def is_uploading(self) -> bool:
        return self.running and self.received < self.size

    def begin(self, make_import: Callable[[Task], ChatImport]) -> None:
        def work(_: Task) -> None:
            try:
                self._wait_for_the_files()
                self.report("", 0)
                self.outcome = make_import(self).run(self._sources())
            finally:
                with self._arrived:
                    self._spool.close()

        self.start(work)

    def add(self, at: int, piece: bytes) -> None:
        with self._arrived, writing_to(self._folder, "--data-dir"):
            if self._spool.closed or at != self.received or at + len(piece) > self.size:
                raise LoadstoneError("That upload has ended. Choose the files again.")
            self._spool.write(piece)
            self._spool.flush()
            self.received += len(piece)
            self._arrived.notify()

    def cancel(self) -> None:
        super().cancel()
        with self._arrived:
            self._arrived.notify()

    def _wait_for_the_files(self) -> None:
        with self._arrived:
            while self.received < self.size:
                self.raise_if_cancelled()
                sent = f"Uploading: {format_bytes(self.received)} of {format_bytes(self.size)}"
                self.report(sent, self.received / self.size)
                if not self._arrived.wait(_SILENT_SECONDS):
                    raise LoadstoneError("The upload broke off. Choose the files again, and keep the page open.")

    def _sources(self) -> list[Source]:
        starts = accumulate((size for _, size in self._files), initial=0)
        return [
            Source(whole_text(PureWindowsPath(name).name), size, partial(_open_part, self._spool, start, size))
            for (name, size), start in zip(self._files, starts, strict=False)
        ]


def _open_part(whole: IO[bytes], start: int, size: int) -> IO[bytes]:
    return io.BufferedReader(_Part(whole, start, size))


class _Part(io.RawIOBase):
    """A range of a file, as a file of its own. One thread may read several in turn."""

    def __init__(self, whole: IO[bytes], start: int, size: int) -> None:
        self._whole, self._start, self._size, self._at = whole, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("it is cut short")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        self._whole.seek(self._start + self._at)
        data = self._whole.read(min(len(buffer), self._size - self._at))
        buffer[: len(data)], self._at = data, self._at + len(data)
        return len(data)
