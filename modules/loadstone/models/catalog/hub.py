"""Asks Hugging Face for models and their files, and explains what goes wrong."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from pathlib import PurePosixPath
from typing import Any, TypeVar

import httpx2
from huggingface_hub import HfApi, ModelInfo, RepoFile, get_session
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from loadstone.models.catalog.repository import DownloadError as DownloadError
from loadstone.models.catalog.repository import HubModel, RemoteFile, Repository
from loadstone.tasks import Report
from loadstone.units import format_seconds

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/?#]+/[^/?#]+).*")
_SECONDS = 15
_LISTED = ("downloads", "likes", "gated", "lastModified", "pipeline_tag", "gguf", "safetensors")
_RESULTS = 40
_ORDERS = {"downloads": "downloads", "trending": "trendingScore", "updated": "lastModified"}
_BUSY = (429, 502, 503, 504)
_MOST_WAITS, _LONGEST_WAIT = 6, 900  # in a row; seconds

Result = TypeVar("Result")


class OfflineError(DownloadError):
    pass


class WebPageError(OfflineError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "Hugging Face cannot be reached: a web page came in place of its answer. This network may want you to "
            "sign in first. Do that in a browser, or check HF_ENDPOINT, and try again."
        )


class HubBusyError(DownloadError):
    def __init__(self, message: str, seconds: float | None = None) -> None:
        super().__init__(message)
        self.seconds = seconds  # that it asks to be left alone for


def repository_name(text: str) -> str:
    """`org/name`, from that or from the address of the model's page."""
    page = _PAGE.fullmatch(text.strip())
    name = page[1] if page else text.strip().strip("/")
    if not _NAME.fullmatch(name) or ".." in name or "--" in name or name.endswith(".") or len(name) > 192:
        raise DownloadError(f"'{text}' is not a repository name. It should look like Qwen/Qwen2.5-0.5B-Instruct.")
    return name


def look_up(text: str, token: str | None = None, report: Report | None = None) -> Repository:
    """It waits for a busy hub only if there is a `report` to say so with."""
    name, api = repository_name(text), HfApi(token=token)

    def ask() -> tuple[HubModel, str, list[RepoFile]]:
        with hub_errors(name), _answer_about(name):
            info = api.model_info(name, timeout=_SECONDS)
            listed = api.list_repo_tree(name, recursive=True, revision=info.sha or "main")
            return HubModel.of(info), info.sha or "main", [file for file in listed if isinstance(file, RepoFile)]

    about, revision, listing = patiently(ask, report) if report else ask()
    for file in listing:
        path = PurePosixPath(file.path)
        if path.is_absolute() or ".." in path.parts or re.search(r"[\\:]", file.path):
            raise DownloadError(f"{name} lists a file that would land outside its folder: {file.path}.")
    files = {f.path: RemoteFile(f.path, f.size, f.lfs.sha256 if f.lfs else f.blob_id) for f in listing}
    return Repository(name, revision, files, about)


def search(words: str, *, only_gguf: bool, order: str = "downloads", token: str | None = None) -> list[HubModel]:
    """Language models whose names have these words.

    It is the request of `HfApi.list_models`, which has no timeout and, offline, tries again for half a minute.
    """
    query: dict[str, Any] = {"filter": ["gguf"]} if only_gguf else {}
    query |= {"search": words, "sort": _ORDERS[order], "limit": _RESULTS, "expand": _LISTED}
    address, headers = f"{HfApi().endpoint}/api/models", build_hf_headers(token=token)
    with hub_errors(name := f"“{words}”"), _answer_about(name):
        response = get_session().get(address, params=query, headers=headers, timeout=_SECONDS)
        if response.status_code in (401, 403, 404) and not is_web_page(response):
            raise DownloadError(
                f"Hugging Face refused the search ({response.status_code}). Check the access token, if you gave one. "
                "A mirror may have no search: give a model's whole name, such as org/name."
            )
        hf_raise_for_status(response)
        found = [HubModel.of(ModelInfo(**item)) for item in response.json()]  # type: ignore[no-untyped-call]
    return [model for model in found if model.is_language_model]


@contextmanager
def _answer_about(name: str) -> Iterator[None]:
    try:
        yield
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise WebPageError from None
    except (KeyError, TypeError, AttributeError):  # JSON, but not the hub's
        raise DownloadError(f"The answer about {name} is not Hugging Face's. Check HF_ENDPOINT.") from None


def patiently(attempt: Callable[[], Result], report: Report, done: Callable[[], object] = int) -> Result:
    """Tries again while the hub is busy, as long as `done` changes now and then."""
    waits, before = 0, done()
    while True:
        try:
            return attempt()
        except HubBusyError as error:
            waits, before = (waits + 1 if done() == before else 1), done()
            seconds = max(1, 2**waits if error.seconds is None else error.seconds)
            if waits > _MOST_WAITS or seconds > _LONGEST_WAIT:
                raise
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            report(f"Hugging Face is busy. Going on in {format_seconds(max(1, left))}", None)
            time.sleep(min(1, left))


def is_web_page(response: httpx2.Response) -> bool:
    return "html" in response.headers.get("Content-Type", "").lower()


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        status, seconds = error.response.status_code, _asked_wait(error.response)
        if status in _BUSY:
            when = "later" if seconds is None else f"in {format_seconds(seconds)}"
            why = "has had too many requests from here" if status == 429 else f"is not answering ({status})"
            raise HubBusyError(f"Hugging Face {why}. Try {name} again {when}.", seconds) from None
        from_the_hub = "X-Error-Code" in error.response.headers or not is_web_page(error.response)
        if status in (407, 511) or (status in (401, 403) and not from_the_hub):
            raise WebPageError from None
        if error.response.headers.get("X-Error-Code") == "GatedRepo":
            why = "is gated. Accept its licence on its Hugging Face page, then give an access token"
        elif status in (401, 403, 404):
            why = "was not found. Check the name; a private or gated model needs an access token"
        else:
            why = f"could not be fetched: Hugging Face answered {status}. Try again later"
        raise DownloadError(f"{name} {why}.") from None
    except httpx2.TooManyRedirects:
        raise WebPageError from None
    except (httpx2.TransportError, OfflineModeIsEnabled) as error:
        cause = "HF_HUB_OFFLINE is set" if isinstance(error, OfflineModeIsEnabled) else error
        raise OfflineError(f"Hugging Face cannot be reached ({cause}). Try again when you are online.") from None


def _asked_wait(response: httpx2.Response) -> float | None:
    """From Retry-After, which holds seconds or a date, or else from the hub's own RateLimit header."""
    asked = response.headers.get("Retry-After", "").strip()
    if found := re.fullmatch(r"(\d{1,9})(\.\d*)?", asked):
        return float(found[0])
    try:
        return max(0, parsedate_to_datetime(asked).timestamp() - time.time())
    except (ValueError, OverflowError):
        found = re.search(r"\bt=(\d{1,9})", response.headers.get("RateLimit", ""))
        return float(found[1]) if found else None
