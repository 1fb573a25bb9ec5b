"""The Soft prompts tab's form for training, and the commands on a run."""

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.shared import SharedState
from loadstone.training.data_files import bundled_example, read_dataset
from loadstone.training.examples import Dataset
from loadstone.training.options import TRAINING_OPTIONS
from loadstone.training.saved_chats import read_chats
from loadstone.ui.controls import chat_choices, name_list, on_commit, option_control, option_value, or_none, text_box
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads
from loadstone.ui.wiring import AT_ONCE, Updates, clear_on_change, in_lane, on_signal, panel, reporting, signal

_FILE, _SYSTEM, _CHATS = "file", "system", "chats"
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
            with gr.Accordion("Options", open=False, elem_id="train-options"), gr.Row(elem_classes="fields"):
                self._options = {
                    option.name: option_control(option, "train", named=option.name == "start_from")
                    for option in TRAINING_OPTIONS
                }
            self._origin = panel("train-origin")  # what start_from holds, as that is folded away
            self._notice = panel("train-notice")
            self._train = gr.Button("Train", variant="primary", elem_id="train", elem_classes="action")
        self._source, self._data, self._questions = (
            signal(f"train-{name}") for name in ("source", "data", "questions")
        )

    def wire(self, changed: gr.HTML) -> None:
        reading = {self._source, self._data, self._questions, self._chats, self._name}
        shown = {self._sources, self._system_prompt, self._chats, self._preview, self._name, self._notice}
        for source in (self._source, self._data, self._questions):
            on_signal(source, self._view, reading, shown, **_LANE)
        on_commit("train-chats", [self._chats], self._view, reading, shown, **_LANE)
        start_from = self._options["start_from"]
        lists = {self._model, start_from}
        outputs = {*lists, self._origin, self._notice}
        on_signal(changed, self._refresh, lists, outputs, **_LANE)
        on_commit("train-start-from", [start_from], self._further, start_from, outputs, **_LANE)
        page = gr.context.get_blocks_context().root_block
        page.load(None, None, self._system_prompt, js="() => Loadstone._trainingPrompt()", **AT_ONCE)
        further, command = signal("train-further"), signal("run")
        on_signal(further, self._further, further, outputs, **_LANE)
        on_signal(command, reporting(self._notice, self._command), command, self._notice, **_LANE)
        inputs = {*reading, self._system_prompt, self._model, *self._options.values()}
        self._train.click(reporting(self._notice, self._start), inputs, outputs, **_LANE)
        typed = [control for control in self._options.values() if control is not start_from]
        clear_on_change(self._notice, [self._name, self._model, self._system_prompt, *typed])

    def _dataset(self, values: Updates) -> Dataset | None:
        source = values[self._source] or _FILE
        if source == _CHATS:
            return read_chats(self._shared.chats.store, values[self._chats]) if values[self._chats] else None
        upload = values[self._data if source == _FILE else self._questions]
        if upload == _EXAMPLE:
            return bundled_example()
        return read_dataset(*self._uploads.one(upload), replies=source == _FILE) if upload else None

    def _view(self, values: Updates) -> Updates:
        source = values[self._source] or _FILE
        listing = {"choices": chat_choices(self._shared.chats.store)} if source == _CHATS else {}
        updates: Updates = {
            self._sources: fragment("training.sources", chosen=source),
            self._system_prompt: gr.update(visible=source == _SYSTEM),
            self._chats: gr.update(visible=source == _CHATS, **listing),
            self._notice: "",
        }
        try:
            data = self._dataset(values)
        except LoadstoneError as error:
            return updates | {self._preview: fragment("common.problem", text=error)}
        if data and source == _FILE and not (values[self._name] or "").strip():
            updates[self._name] = data.name.rpartition(".")[0] or data.name
        return updates | {self._preview: fragment("training.preview", data=data) if data else ""}

    def _refresh(self, values: Updates) -> Updates:
        shared = self._shared
        usable = [entry.name for entry in shared.catalog.scan() if entry.is_local_and_usable]
        model = gr.update(choices=usable)
        if values[self._model] not in usable and (current := shared.models.current):
            model["value"] = current.name
        names, start_from = shared.soft_prompts.names(), self._options["start_from"]
        if values[start_from] and values[start_from] not in names:
            return {self._model: model, start_from: gr.update(choices=or_none(names), value=""), self._origin: ""}
        return {self._model: model, start_from: gr.update(choices=or_none(names))}

    def _starting_from(self, name: str) -> Updates:
        return {self._options["start_from"]: name, self._origin: fragment("training.start", name=name) if name else ""}

    def _further(self, name: str | None) -> Updates:
        if not name:
            return self._starting_from("") | {self._notice: ""}
        try:
            model = self._shared.workbench.own_model(self._shared.soft_prompts.get(name))
        except LoadstoneError as error:
            return self._starting_from("") | {self._notice: fragment("common.problem", text=error)}
        return self._starting_from(name) | {self._model: model or gr.skip(), self._notice: ""}

    def _start(self, values: Updates) -> Updates:
        distilling = values[self._source] == _SYSTEM
        options = {one.name: option_value(one, values[self._options[one.name]]) for one in TRAINING_OPTIONS}
        system_prompt = (values[self._system_prompt] or "").strip() if distilling else ""
        if distilling and not system_prompt:
            raise LoadstoneError("Write the system prompt that is to be learnt.")
        if not (model := values[self._model]):
            raise LoadstoneError("Choose a model. If there is none, add one in the Models tab.")
        name, data = values[self._name] or "", self._dataset(values)
        self._shared.training.start(name, model, data, system_prompt, options, in_background=True)
        return self._starting_from("")  # it was chosen for this run alone

    def _command(self, command: str) -> None:
        verb, _, run = command.partition(" ")
        if verb == "resume":
            self._shared.training.resume(run, {}, in_background=True)
        elif verb == "forget":
            self._shared.training.forget(run)
