"""Fetches a repository's files, resumably and in bounded ranges.

huggingface_hub's own downloader starts a file afresh after an interruption, and cannot be cancelled.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx2
from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from loadstone.formats.signatures import first_bytes, is_lfs_pointer
from loadstone.models.catalog.hub import (
    DownloadError,
    WebPageError,
    hub_errors,
    is_web_page,
    patiently,
)
from loadstone.models.catalog.manifest import Manifest, forget_download, note_download
from loadstone.models.catalog.repository import RemoteFile, Repository, Variant
from loadstone.tasks import Report
from loadstone.units import MIB, format_bytes, format_seconds

_ATTEMPTS_WITHOUT_PROGRESS = 3
_SILENCE_SECONDS = 60
# The most that one request asks for. The hub's storage refuses very large ones, and a proxy may hold a whole reply.
_RANGE_BYTES = 256 * MIB
_FIRST_ETA_SECONDS = 3
_EDITABLE = (".json", ".jinja", ".py")


def download_model(repository: Repository, variant: Variant, folder: Path, token: str | None, report: Report) -> None:
    try:
        note_download(folder, Manifest(repository.name, variant.gguf, [file.name for file in variant.files]))
        download_files(repository, variant.files, folder, token, report)
        forget_download(folder, variant.gguf)
    except OSError as error:
        raise DownloadError(
            f"{folder} cannot be written: {error.strerror}. Free some space or choose another --model-dir, then resume."
        ) from None


def download_files(
    repository: Repository, files: Sequence[RemoteFile], folder: Path, token: str | None, report: Report
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    wanted = [file for file in files if not _is_there(folder / file.name, file)]
    total = sum(file.size for file in files)
    done = total - sum(file.size for file in wanted)
    needed = sum(file.size - _size(_partial(folder, file)) for file in wanted)
    if needed > (free := shutil.disk_usage(folder).free):
        raise DownloadError(
            f"{repository.name} needs {format_bytes(needed)} more, and the disk has {format_bytes(free)} free. "
            "Free some space, or choose another --model-dir."
        )
    started, fetched, reported = time.monotonic(), 0, 0.0

    def progress(have: int, new: int) -> None:
        nonlocal fetched, reported
        fetched += new
        if (now := time.monotonic()) - reported > 0.1:
            speed, reported = max(1, fetched / max(now - started, 0.1)), now
            detail = f"{format_bytes(done + have)} of {format_bytes(total)}, {format_bytes(speed)} a second"
            if now - started > _FIRST_ETA_SECONDS:
                detail += f", about {format_seconds(max(1, (total - done - have) / speed))} left"
            report(detail, (done + have) / total)

    def fetch(file: RemoteFile) -> None:
        partial = _partial(folder, file)
        partial.parent.mkdir(parents=True, exist_ok=True)
        url = hf_hub_url(repository.name, file.name, revision=repository.revision)

        def attempt() -> None:
            with hub_errors(repository.name):
                _fetch(url, file.size, partial, token, progress)

        patiently(attempt, report, lambda: _size(partial))
        report(f"Checking {file.name}", (done + file.size) / total)
        if _checksum(partial, file) != file.checksum:
            partial.unlink()
            raise DownloadError(f"{file.name} arrived damaged: its checksum is wrong. Download it again.")
        partial.replace(folder / file.name)

    for file in wanted:
        fetch(file)
        done += file.size


def _partial(folder: Path, file: RemoteFile) -> Path:
    # The checksum keeps a start of one revision from being continued with another.
    return folder / f"{file.name}.{hashlib.sha256(file.checksum.encode()).hexdigest()[:8]}.part"


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _is_there(path: Path, file: RemoteFile) -> bool:
    if not path.is_file():
        return False
    # A config or template of another size is the user's own edit, and stays.
    edited = path.suffix in _EDITABLE and _size(path) > 0 and not is_lfs_pointer(first_bytes(path))
    return _size(path) == file.size or edited


def _fetch(url: str, size: int, partial: Path, token: str | None, progress: Callable[[int, int], None]) -> None:
    partial.touch()
    failures = 0
    while (had := _size(partial)) < size:
        headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
        end = min(size, had + _RANGE_BYTES)
        if had or end < size:
            headers["Range"] = f"bytes={had}-{end - 1}"
        try:
            with get_session().stream("GET", url, headers=headers, timeout=_SILENCE_SECONDS) as response:
                hf_raise_for_status(response)
                if is_web_page(response):  # before the file is opened, which would drop what has come so far
                    raise WebPageError
                is_range = response.status_code == httpx2.codes.PARTIAL_CONTENT  # or else it is the whole file
                if is_range and not response.headers.get("Content-Range", "").startswith(f"bytes {had}-"):
                    raise DownloadError("The server sent another part of the file than was asked for. Try again later.")
                with partial.open("ab" if is_range else "wb") as output:
                    for chunk in response.iter_bytes():
                        output.write(chunk)
                        progress(output.tell(), len(chunk))
                        if output.tell() > size:
                            break  # the checksum will refuse it
                    output.flush()
                    os.fsync(output.fileno())
            if _size(partial) < (had + 1 if is_range else size):
                raise httpx2.ReadError("the reply ended early")
            failures = 0
        except httpx2.TransportError:
            failures = 1 if _size(partial) > had else failures + 1
            if failures >= _ATTEMPTS_WITHOUT_PROGRESS:
                raise
            time.sleep(failures)


def _checksum(path: Path, file: RemoteFile) -> str:
    is_blob_id = len(file.checksum) == hashlib.sha1().digest_size * 2
    digest = hashlib.sha1(f"blob {file.size}\0".encode()) if is_blob_id else hashlib.sha256()
    with path.open("rb") as data:
        return hashlib.file_digest(data, lambda: digest).hexdigest()
