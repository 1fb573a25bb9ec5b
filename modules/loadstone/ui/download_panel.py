"""The Models tab's panel for downloads."""

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.hub import look_up
from loadstone.models.downloads import DownloadJob
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.ui.wiring import Updates, clear_on_change, in_lane, on_signal, panel, reporting, signal

_LANE = in_lane("download")  # it waits for the hub


class DownloadPanel:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        panel("suggestions-holder", '<h2>Download a model</h2><div id="suggestions"></div>')
        self._repository = gr.Textbox(
            label="Hugging Face repository", placeholder="org/name", max_lines=1, elem_id="repository"
        )
        self._token = gr.Textbox(
            label="Access token", type="password", placeholder="Only for gated models. It is not stored.",
            html_attributes=gr.InputHTMLAttributes(autocomplete="off"), elem_id="token", elem_classes="field",
        )  # fmt: skip
        self._button = gr.Button("Download", elem_id="download")
        self._notice, self._choices = panel("download-notice"), panel("download-choices")
        panel("download-state-holder", '<div id="download-state" role="status"></div>')

    def wire(self) -> None:
        named, variant = signal("repository"), signal("variant")
        inputs, outputs = [self._repository, self._token], {self._repository, self._notice, self._choices}
        gr.on([self._button.click, self._repository.submit], self._look_up, inputs, outputs, **_LANE)
        on_signal(named, self._look_up, [named, self._token], outputs, **_LANE)
        on_signal(variant, reporting(self._notice, self._start), [variant, self._token], outputs, **_LANE)
        clear_on_change(self._notice, inputs)

    def in_progress(self, entries: list[ModelEntry]) -> list[str]:
        """The names of those that are incomplete only because they are on their way."""
        fetching = {job.repository for job in self._shared.jobs.recent(DownloadJob) if job.running}
        return [entry.name for entry in entries if entry.incomplete and entry.repository in fetching]

    def _look_up(self, name: str, token: str) -> Updates:
        """Downloads at once, unless there is a choice to make."""
        try:
            repository = look_up(name or "", _clean(token))
            if len(variants := repository.variants()) == 1:
                return self._start(f"{repository.name}:{variants[0].gguf or ''}", token)
        except LoadstoneError as error:
            return {self._notice: fragment("common.problem", text=error), self._choices: ""}
        choices = fragment("models.variants", repository=repository.name, variants=variants)
        return {self._repository: repository.name, self._notice: "", self._choices: choices}

    def _start(self, choice: str, token: str) -> Updates:
        repository, _, gguf = choice.partition(":")
        self._shared.downloads.start(repository, gguf or None, _clean(token))
        return {self._repository: repository, self._notice: "", self._choices: ""}


def _clean(token: str | None) -> str | None:
    text = (token or "").strip()
    if not (text.isascii() and text.isprintable()):
        raise LoadstoneError("That is not an access token. Copy one from your Hugging Face settings.")
    return text or None
