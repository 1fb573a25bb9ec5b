"""The documents among the chat's settings: two switches, the files, and a way to add and remove them."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from html import escape
from pathlib import Path

import gradio as gr

from loadstone.extension import Extension, Refusal
from loadstone.files import safe_file_name, writing_to, written_aside
from loadstone.retrieval.folder_index import Document, FolderIndex
from loadstone.units import format_number

_MOST_LISTED = 200
# The button goes with its row, so the focus moves on to what is sure to stay.
_ON_REMOVE = """element.addEventListener("click", (event) => {
  const button = event.target.closest("[data-document]");
  if (!button) return;
  trigger("click", { name: button.dataset.document });
  document.getElementById("documents-add").focus();
});"""


def build_panel(
    extension: Extension, index: Callable[[], AbstractContextManager[FolderIndex]], folder: Path, uploads: Path
) -> None:
    def shown(work: Callable[[FolderIndex], object] = bool) -> str:
        """The list, after some work on it. It is also shown where that fails."""
        files, problem = [], ""
        try:
            with index() as documents:
                try:
                    work(documents)
                finally:
                    files = documents.documents()
        except Refusal as refusal:
            problem = f'<p class="problem" role="alert">{escape(str(refusal))}</p>'
        return problem + _listing(files, folder, uploads)

    def add(paths: list[str]) -> str:
        def work(documents: FolderIndex) -> None:
            try:
                for path in map(Path, paths):
                    target = uploads / safe_file_name(path.name.lstrip("~$"))
                    with writing_to(uploads, "--data-dir"), written_aside(target) as aside:
                        shutil.copyfile(path, aside)
            finally:
                for path in map(Path, paths):  # Gradio's copy would outlive the document
                    path.unlink(missing_ok=True)
            documents.refresh()

        return shown(work)

    def remove(event: gr.EventData) -> str:
        def work(documents: FolderIndex) -> None:
            for one in documents.documents():
                if one.path.parent == uploads and one.name == event.name:
                    one.path.unlink(missing_ok=True)
            documents.forget_deleted()

        return shown(work)

    def switch(setting: str, label: str) -> None:
        box = gr.Checkbox(lambda: extension.settings[setting] is True, label=label)
        box.input(lambda on: extension.remember(**{setting: on}), box, queue=False, trigger_mode="always_last")

    switch("on", "Look things up in my documents")
    switch("shared", "Share them with all users")
    listing = gr.HTML(lambda: shown(), elem_id="documents-list", js_on_load=_ON_REMOVE, apply_default_css=False)
    with gr.Row():
        upload = gr.UploadButton("Add files", file_count="multiple", size="sm", min_width=0, elem_id="documents-add")
        read = gr.Button("Read the folder now", size="sm", min_width=0)
    upload.upload(add, upload, listing, queue=False, trigger_mode="multiple")
    read.click(lambda: shown(FolderIndex.refresh), None, listing, queue=False)
    listing.click(remove, None, listing, queue=False, trigger_mode="multiple")


def _listing(files: list[Document], folder: Path, uploads: Path) -> str:
    """Those that could not be read come first, so that a long list never hides them."""
    files = sorted(files, key=lambda one: (not one.is_unreadable, one.path.parent != uploads))
    rows = "".join(_row(one, is_upload=one.path.parent == uploads) for one in files[:_MOST_LISTED])
    more = f"And {len(files) - _MOST_LISTED:,} more. " if len(files) > _MOST_LISTED else ""
    advice = f"{more}Add text, PDF or .docx files, or put them in <code>{escape(str(folder))}</code>"
    return f'<ul aria-label="Documents">{rows}</ul><p class="quiet">{advice}</p>'


def _row(one: Document, *, is_upload: bool) -> str:
    name = escape(one.name)
    state = format_number(len(one.embedded.passages), "passage") if one.embedded else "Not read yet"
    remark = f'<p class="{"problem" if one.is_unreadable else "remark"}">{escape(one.remark)}</p>' if one.remark else ""
    button = f'<button type="button" class="link" data-document="{name}" aria-label="Remove {name}">Remove</button>'
    state = "" if one.is_unreadable else state
    return f'<li><span>{name}</span><span class="quiet">{state}</span>{button if is_upload else ""}{remark}</li>'
