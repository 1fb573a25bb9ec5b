"""The Soft prompts tab: training on one side, and the library on the other."""

import json

import gradio as gr

from loadstone.shared import SharedState
from loadstone.softprompts import peft
from loadstone.ui.control_vector_panel import ControlVectorPanel
from loadstone.ui.evaluation_panel import EvaluationPanel
from loadstone.ui.fragments import fragment
from loadstone.ui.train_panel import TrainPanel
from loadstone.ui.transfers import Uploads
from loadstone.ui.wiring import Updates, on_signal, panel, reporting, signal
from loadstone.ui.workbench_panel import WorkbenchPanel


class StudioTab:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared, self._uploads = shared, uploads
        with gr.Row(elem_id="studio-layout", elem_classes="cards"):
            with gr.Column(min_width=320):
                self._train = TrainPanel(shared, uploads)
                panel("runs-holder", '<div id="runs"></div>')
                self._evaluation = EvaluationPanel(shared, uploads)
                panel("earlier-runs-holder", '<div id="earlier-runs"></div>')
            with gr.Column(min_width=320):
                with gr.Column(elem_classes="card"):
                    self._library = panel("library")
                    self._notice = panel("library-notice")
                with gr.Column(elem_classes="card", elem_id="workbench"):
                    self._details = panel("soft-prompt-details")
                    self._workbench = WorkbenchPanel(shared, uploads)
                self._control_vector = ControlVectorPanel(shared)
        self._chosen = signal("library-entry")

    def wire(self, changed: gr.HTML) -> None:
        chosen, upload, removal = self._chosen, signal("library-upload"), signal("library-remove")
        outputs = {chosen, self._library, self._notice, self._details, *self._workbench.outputs}
        handlers = {
            chosen: self._select,
            upload: self._add,
            removal: self._remove,
            signal("library-rename"): self._rename,
        }
        for source, handler in handlers.items():
            on_signal(source, reporting(self._notice, handler), source, outputs)
        on_signal(changed, self._refresh, [chosen, self._workbench.model], outputs)
        self._train.wire(changed)
        self._control_vector.wire(changed)
        self._evaluation.wire(changed)
        self._workbench.wire(chosen)

    def _refresh(self, name: str, model: str | None) -> Updates:
        usable = [entry.name for entry in self._shared.soft_prompts.entries() if entry.prompt]
        if name in usable:
            return self._view(name) | self._workbench.refresh() if model else self._select(name)
        return self._select(next(iter(usable), ""))

    def _select(self, name: str) -> Updates:
        shared = self._shared
        prompt = next((entry.prompt for entry in shared.soft_prompts.entries() if entry.name == name), None)
        current = shared.models.current
        model = (prompt and shared.workbench.own_model(prompt)) or (current.name if current else None)
        return self._view(name) | self._workbench.show(model) | {self._chosen: name}

    def _view(self, name: str) -> Updates:
        library, model = self._shared.soft_prompts, self._shared.models.current
        entries = library.entries()
        prompt = next((entry.prompt for entry in entries if entry.name == name), None)
        return {
            self._library: fragment("studio.library", entries=entries, chosen=name, model=model, folder=library.folder),
            self._details: fragment("studio.details", prompt=prompt, model=model) if prompt else "",
        }

    def _add(self, upload: str) -> Updates:
        files = self._uploads.get(upload, last_use=True)
        outcomes = self._shared.soft_prompts.add_files(files)
        added = [outcome for outcome in outcomes if isinstance(outcome, str)]
        notice = fragment("common.remark", text=f"Added as {', '.join(added)}.") if added else ""
        if peft.CONFIG in map(str.lower, files) and isinstance(outcomes[-1], str):  # the adapter is added last
            notice += fragment("studio.unnamed", name=outcomes[-1])
        notice += "".join(fragment("common.problem", text=one) for one in outcomes if not isinstance(one, str))
        return (self._select(added[0]) if added else {}) | {self._notice: notice}

    def _rename(self, order: str) -> Updates:
        old, wanted = json.loads(order)
        new = self._shared.soft_prompts.rename(old, wanted)
        said = f"{old} is now called {new}. Chats and characters that use it go on as before."
        return self._select(new) | {self._notice: fragment("common.remark", text=said) if new != old else ""}

    def _remove(self, name: str) -> Updates:
        kept = self._shared.soft_prompts.remove(name)
        return self._refresh("", None) | {self._notice: fragment("common.remark", text=f"{name} was moved to {kept}.")}
