"""Downloads an archive with a pinned hash, and unpacks part of it into a folder that is whole or absent."""

import hashlib
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx2

from loadstone.install.errors import DiskFullError, InstallError, PassingInstallError, UnreachableError
from loadstone.install.releases import Archive
from loadstone.tasks import Task

TIMEOUT = httpx2.Timeout(120, connect=10)  # a mirror may be silent while it fills its cache
_TRIES = 3
_PARTIAL_CONTENT = 206


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a folder that becomes `target` if the block ends well. The caller holds a lock."""
    stage = target.with_name(f"{target.name}.part")
    shutil.rmtree(stage, ignore_errors=True)  # what a killed install has left
    try:
        stage.mkdir(parents=True)
        yield stage
        shutil.rmtree(target, ignore_errors=True)
        stage.rename(target)
    except OSError as error:
        raise DiskFullError(f"{target.parent} cannot be written to: {error.strerror}. Free some space there.") from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def fetch(
    client: httpx2.Client, url: str, archive: Archive, folder: Path, place: Callable[[str], str | None], task: Task
) -> None:
    """`place` gives a member's path in `folder`, or None for one that is not needed."""
    file = folder / archive.name
    if path := local_path(url):
        if not path.is_file():
            raise PassingInstallError(f"There is no {archive.name} in {path.parent}.")
        shutil.copyfile(path, file)
    else:
        with file.open("wb") as output:
            _download(client, url, archive, output, task)
    with file.open("rb") as downloaded:
        if hashlib.file_digest(downloaded, "sha256").hexdigest() != archive.sha256:
            raise InstallError(f"{archive.name} from {host_of(url)} does not have the pinned SHA-256.")
    task.report(f"Unpacking {archive.name}")
    _unpack(file, folder, place)
    file.unlink()


def local_path(url: str) -> Path | None:
    if url.lower().startswith(("http://", "https://")):
        return None
    return Path(url2pathname(urlsplit(url).path) if url.startswith("file:") else url).expanduser()


def host_of(url: str) -> str:
    """For messages: a whole address may hold a password."""
    return str(local_path(url) or urlsplit(url).hostname)


def _download(client: httpx2.Client, url: str, archive: Archive, output: IO[bytes], task: Task) -> None:
    """A download that is cut goes on where it stopped."""
    expected = archive.megabytes * 10**6
    for _ in range(_TRIES):
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={output.tell()}-"} if output.tell() else {})
        try:
            with client.stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT) as response:
                if not response.is_success:
                    raise PassingInstallError(f"{host_of(url)} answered {response.status_code} for {archive.name}.")
                if response.status_code != _PARTIAL_CONTENT:
                    output.seek(0)
                    output.truncate()
                for chunk in response.iter_raw():
                    task.raise_if_cancelled()
                    output.write(chunk)
                    if output.tell() > 2 * expected:
                        raise InstallError(f"{archive.name} from {host_of(url)} is far larger than it should be.")
                    task.report(f"Downloading {archive.name}", min(1, output.tell() / expected))
            return
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            if not output.tell() and not isinstance(error, httpx2.RemoteProtocolError | httpx2.ReadError):
                raise UnreachableError(f"{host_of(url)} cannot be reached ({error}).") from None
    raise PassingInstallError(f"The download of {archive.name} from {host_of(url)} was cut off.")


def _unpack(file: Path, folder: Path, place: Callable[[str], str | None]) -> None:
    def target_of(member: str) -> Path | None:
        if (path := place(member)) is None:
            return None
        parts = PurePosixPath(path).parts
        if any(map(_is_unsafe, parts)):
            raise InstallError(f"{file.name} holds a file with an unsafe name.")
        (target := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
        return target

    def write(source: IO[bytes] | None, target: Path) -> None:
        assert source is not None
        with source, target.open("wb") as output:
            shutil.copyfileobj(source, output)

    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir() and (target := target_of(entry.filename)):
                    write(zipped.open(entry), target)
        return
    with tarfile.open(file, "r|gz") as tar:
        for member in tar:
            if member.isfile() and (target := target_of(member.name)):
                write(tar.extractfile(member), target)
            elif member.issym() and (target := target_of(member.name)):  # a library's other names, beside it
                if _is_unsafe(member.linkname):
                    raise InstallError(f"{file.name} holds a link that leads out of its folder.")
                target.symlink_to(member.linkname)


def _is_unsafe(name: str) -> bool:
    return name == ".." or any(letter in name for letter in "/\\:")
