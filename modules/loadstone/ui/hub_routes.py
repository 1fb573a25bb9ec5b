"""The Models tab's search of Hugging Face, and its downloads."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from loadstone.errors import LoadstoneError
from loadstone.models.catalog.hub import look_up, repository_name, search
from loadstone.models.catalog.quantizations import bits_of
from loadstone.models.catalog.repository import DownloadError, HubModel, Repository
from loadstone.models.downloads import DownloadJob
from loadstone.models.fit import fit_of_size
from loadstone.models.suggestions import recommend, recommend_file, suggest
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment


class _WithToken(BaseModel):
    token: str = ""  # in the body, to keep it out of logs

    def clean_token(self) -> str | None:
        text = self.token.strip()
        if not (text.isascii() and text.isprintable()):
            raise LoadstoneError("That is not an access token. Copy one from your Hugging Face settings.")
        return text or None


class _Search(_WithToken):
    words: str = ""
    format: Literal["gguf", "any"] = "gguf"
    order: Literal["downloads", "trending", "updated"] = "downloads"


class _Choice(_WithToken):
    repository: str
    file: str = ""
    again: bool = False  # only what is on this machine has changed, so the hub need not be asked


def hub_routes(shared: SharedState) -> APIRouter:
    router, forecasts = APIRouter(prefix="/hub"), shared.selection.context_lengths.forecasts
    latest: list[Repository] = []

    @router.post("/search")
    def find(body: _Search) -> dict[str, str]:
        """With no words, the suggestions. `open` is a repository to show at once."""
        if not (words := body.words.strip()[:200]):
            best, suggestions = recommend(hardware := forecasts.hardware()), suggest(hardware)
            fetching = {job.repository for job in shared.jobs.recent(DownloadJob) if job.running}
            usable = [entry.name for entry in shared.catalog.entries() if not entry.problem]
            have = {"/".join(name.split("/")[:2]): name for name in usable}  # by repository
            html = fragment("hub.suggestions", suggestions=suggestions, best=best, fetching=fetching, have=have)
            return {"html": html, "open": ""}
        token, only_gguf = body.clean_token(), body.format == "gguf"
        if name := _as_repository(words):
            try:
                latest[:] = [look_up(name, token)]
                found: list[HubModel] = [latest[0].about]
            except DownloadError:  # it may be the start of a name
                if not (found := _search_quietly(name, only_gguf, body.order, token)):
                    raise
        else:
            found = search(words, only_gguf=only_gguf, order=body.order, token=token)
        html = fragment("hub.results", models=found, only_gguf=only_gguf)
        return {"html": html, "open": found[0].name if found else ""}

    @router.post("/repository")
    def repository(body: _Choice) -> dict[str, str]:
        known = next((one for one in latest if body.again and one.name == body.repository), None)
        latest[:] = [offered := known or look_up(body.repository, body.clean_token())]
        variants, hardware = sorted(offered.variants(), key=lambda one: one.size), forecasts.hardware()
        states = {entry.name: "paused" if entry.incomplete else "here" for entry in shared.catalog.entries()}
        states |= {job.model_name: "coming" for job in shared.jobs.recent(DownloadJob) if job.running}
        files = [
            {
                "variant": variant,
                "name": (name := f"{offered.name}/{variant.gguf}" if variant.gguf else offered.name),
                "state": states.get(name, ""),
                "bits": bits_of(variant.quantization),
                "fit": fit_of_size(variant.size, hardware),
                "has_room": variant.size <= hardware.free_disk,
                "is_told_apart": [one.quantization for one in variants].count(variant.quantization) == 1,
            }
            for variant in variants
        ]
        best = recommend_file(variants, hardware)
        return {"html": fragment("hub.repository", repository=offered, files=files, best=best)}

    @router.post("/download")
    def download(body: _Choice) -> None:
        shared.downloads.start(body.repository, body.file or None, body.clean_token())

    return router


def _as_repository(words: str) -> str | None:
    try:
        return repository_name(words) if "/" in words.strip("/") else None
    except DownloadError:
        return None


def _search_quietly(words: str, only_gguf: bool, order: str, token: str | None) -> list[HubModel]:
    try:
        return search(words, only_gguf=only_gguf, order=order, token=token)
    except DownloadError:
        return []
