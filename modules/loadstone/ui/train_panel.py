"""The Soft prompts tab's form for training, and the commands on a run."""

from contextlib import suppress
from functools import partial

import gradio as gr

from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.shared import SharedState
from loadstone.training.data_files import bundled_example, read_dataset
from loadstone.training.document.text import Document, read_text_document
from loadstone.training.examples import Dataset
from loadstone.training.launcher import TrainingJob
from loadstone.training.saved_chats import read_chats
from loadstone.training.sweeps import plan_sweep, start_sweep
from loadstone.ui.controls import chat_choices, name_list, on_commit, or_none, text_box
from loadstone.ui.fragments import fragment
from loadstone.ui.train_options import TrainOptions
from loadstone.ui.transfers import Uploads
from loadstone.ui.wiring import AT_ONCE, Updates, clear_on_change, in_lane, on_signal, panel, reporting, signal

_FILE, _DOCUMENT, _SYSTEM, _CHATS = "file", "document", "system", "chats"
_METHODS = {_DOCUMENT: "document", _SYSTEM: "system prompt"}
_EXAMPLE = "example"  # in the place of an upload's id
_LANE = in_lane("training")  # reading a large file is slow


class TrainPanel:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared, self._uploads = shared, uploads
        with gr.Column(elem_classes="card", elem_id="train-form"):
            self._sources = panel("train-sources", fragment("training.sources", chosen=_FILE))
            hint = "A long instruction, or a character"
            self._system_prompt = text_box(
                "System prompt", "train-system-prompt", lines=5, max_lines=14, placeholder=hint, visible=False
            )
            self._chats = name_list("Chats", "train-chats", value=[], multiselect=True, visible=False)
            self._preview = panel("train-preview")
            with gr.Row(elem_classes="fields"):
                self._name = text_box("Name", "train-name")
                self._model = name_list("Model", "train-model")
            self._options = TrainOptions()
            self._origin = panel("train-origin")  # what start_from holds, as that is folded away
            self._notice = panel("train-notice")
            self._train = gr.Button("Train", variant="primary", elem_id="train", elem_classes="action")
            self._sweep = panel("train-sweep")  # below the button, which must not move as it is being pressed
        self._source = signal("train-source")
        self._files = {
            _FILE: signal("train-data"),
            _SYSTEM: signal("train-questions"),
            _DOCUMENT: signal("train-document"),
        }

    def wire(self, changed: gr.HTML) -> None:
        options, start_from = self._options, self._options.start_from
        form = {self._source, self._name, *options.inputs}
        reading = {*form, *self._files.values(), self._chats}
        shaped = {*options.outputs, self._sweep}
        shown = {*shaped, self._sources, self._system_prompt, self._chats, self._preview, self._name, self._notice}
        for source in (self._source, *self._files.values()):
            on_signal(source, self._view, reading, {*shown, self._origin}, **_LANE)
        on_commit("train-chats", [self._chats], self._view, reading, {*shown, self._origin}, **_LANE)
        on_signal(options.kind, self._shape, form, {*shaped, self._origin}, **_LANE)
        on_commit("train-kinds", [options.kinds], self._shape, form, {*shaped, self._origin}, **_LANE)
        on_commit("train-option", [self._name, *options.editable], self._planned, form, self._sweep, **_LANE)
        outputs = {self._model, start_from, self._origin, self._notice}
        on_signal(changed, self._refresh, {self._model, start_from}, outputs, **_LANE)
        page = gr.context.get_blocks_context().root_block
        page.load(None, None, self._system_prompt, js="() => Loadstone._trainingPrompt()", **AT_ONCE)
        further, command = signal("train-further"), signal("run")
        on_commit("train-start-from", [start_from], partial(self._further, start_from), form, outputs | shaped, **_LANE)
        on_signal(further, partial(self._further, further), {*form, further}, outputs | shaped, **_LANE)
        on_signal(command, reporting(self._notice, self._command), command, self._notice, **_LANE)
        inputs = {*reading, self._system_prompt, self._model}
        self._train.click(reporting(self._notice, self._start), inputs, outputs, **_LANE)
        clear_on_change(self._notice, [self._name, self._model, self._system_prompt, options.kinds, *options.editable])

    def _method(self, values: Updates) -> str:
        return _METHODS.get(values[self._source], "examples")

    def _data(self, values: Updates) -> Dataset | Document | None:
        source = values[self._source] or _FILE
        if source == _CHATS:
            return read_chats(self._shared.chats.store, values[self._chats]) if values[self._chats] else None
        if not (upload := values[self._files[source]]):
            return None
        if source == _DOCUMENT:
            return read_text_document(*self._uploads.one(upload), self._shared.settings.limits)
        if upload == _EXAMPLE:
            return bundled_example()
        return read_dataset(*self._uploads.one(upload), replies=source == _FILE)

    def _view(self, values: Updates) -> Updates:
        source = values[self._source] or _FILE
        listing = {"choices": chat_choices(self._shared.chats.store)} if source == _CHATS else {}
        updates: Updates = {
            self._sources: fragment("training.sources", chosen=source),
            self._system_prompt: gr.update(visible=source == _SYSTEM),
            self._chats: gr.update(visible=source == _CHATS, **listing),
            self._preview: "",
            self._notice: "",
        }
        try:
            data = self._data(values)
        except LoadstoneError as error:
            return updates | self._shape(values) | {self._preview: fragment("common.problem", text=error)}
        if data and source in (_FILE, _DOCUMENT) and not (values[self._name] or "").strip():
            updates[self._name] = values[self._name] = data.name.rpartition(".")[0] or data.name
        if data:
            updates[self._preview] = fragment(f"training.{'document' if source == _DOCUMENT else 'preview'}", data=data)
        return updates | self._shape(values)

    def _shape(self, values: Updates) -> Updates:
        """The form as the kind and the source need it."""
        start = self._options.start(values, self._method(values))
        return self._options.show(values, self._method(values)) | {
            self._sweep: self._planned(values),
            self._origin: fragment("training.start", name=start) if start else "",
        }

    def _planned(self, values: Updates) -> str:
        """What a sweep would make. A fault in the options is told when Train is pressed."""
        with suppress(LoadstoneError):
            options = self._options.read(values, self._method(values))
            if len(runs := plan_sweep((values[self._name] or "").strip() or "name", options)) > 1:
                return fragment("training.sweep", names=[*runs])
        return ""

    def _refresh(self, values: Updates) -> Updates:
        shared = self._shared
        usable = [entry.name for entry in shared.catalog.scan() if entry.is_local_and_usable]
        model = gr.update(choices=usable)
        if values[self._model] not in usable and (current := shared.models.current):
            model["value"] = current.name
        names, start_from = shared.soft_prompts.names(), self._options.start_from
        if values[start_from] and values[start_from] not in names:
            return {self._model: model, start_from: gr.update(choices=or_none(names), value=""), self._origin: ""}
        return {self._model: model, start_from: gr.update(choices=or_none(names))}

    def _afresh(self) -> Updates:
        return {self._options.start_from: "", self._origin: ""}

    def _further(self, chooser: object, values: Updates) -> Updates:
        if not (name := values[chooser]):
            return self._afresh() | {self._notice: ""}
        try:
            prompt = self._shared.soft_prompts.get(name)
        except LoadstoneError as error:
            return self._afresh() | {self._notice: fragment("common.problem", text=error)}
        kind, start_from = "deep" if prompt.kv_shape else "shallow", self._options.start_from
        updates = self._shape(values | {self._options.kind: kind, start_from: name})
        updates[start_from]["value"] = name
        model = self._shared.workbench.own_model(prompt)
        return updates | {self._options.kind: kind, self._model: model or gr.skip(), self._notice: ""}

    def _start(self, values: Updates) -> Updates:
        shared, source = self._shared, values[self._source]
        options = self._options.read(values, self._method(values))
        system_prompt = (values[self._system_prompt] or "").strip() if source == _SYSTEM else ""
        if source == _SYSTEM and not system_prompt:
            raise LoadstoneError("Write the system prompt that is to be learnt.")
        if not (model := values[self._model]):
            raise LoadstoneError("Choose a model. If there is none, add one in the Models tab.")
        name, data = values[self._name] or "", self._data(values)
        if source == _DOCUMENT and not data:
            raise LoadstoneError("Choose the document that is to be learnt.")
        runs = start_sweep(shared.training, shared.jobs, name, model, data, system_prompt, options, in_background=True)
        if len(runs) > 1:
            shared.evaluator.follow_sweep(shared.jobs, runs)
        return self._afresh()  # what it started from was chosen for this run alone

    def _command(self, command: str) -> None:
        shared, (verb, _, wanted) = self._shared, command.partition(" ")
        if verb == "resume":
            shared.training.resume(wanted, {}, in_background=True)
        elif verb == "forget":
            shared.training.forget(wanted)
        elif verb == "cancel-waiting":
            for job in reversed(shared.jobs.recent(TrainingJob)):
                if job.waiting:
                    job.cancel()
        elif verb == "use-lora":
            if not shared.training.is_in_library(run := shared.training.runs.get(wanted)):
                raise NotFoundError(f"The LoRA of {run.name} is no longer in {shared.settings.lora_dir}.")
            shared.load_in_background(run.model, None, {"lora": run.saved_as, "lora_scale": 1})
