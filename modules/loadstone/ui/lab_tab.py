"""The Lab tab's form, and the job that it starts."""

from typing import Any

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.lab.corpus import Corpus
from loadstone.lab.data_sets import NAMED, DataSet
from loadstone.lab.evaluation import Subject
from loadstone.lab.options import CALIBRATING, METHODS, QUANTIZING, SAMPLES, SAMPLING, WINDOWING, parse_loader_options
from loadstone.lab.torch_copies import SearchResults
from loadstone.lab.windows import Windowing
from loadstone.options import Option
from loadstone.shared import SharedState
from loadstone.training.saved_chats import read_chats
from loadstone.ui.controls import (
    chat_choices,
    fixed_list,
    name_list,
    on_commit,
    option_control,
    option_value,
    or_none,
    text_box,
)
from loadstone.ui.fragments import fragment
from loadstone.ui.lab_results import LabResults
from loadstone.ui.transfers import Uploads
from loadstone.ui.wiring import Updates, clear_on_change, in_lane, on_signal, panel, reporting, signal

_BUTTONS = {"survey": "Make and measure", "quantize": "Quantize", "calibrate": "Calibrate", "measure": "Measure"}
_METHODS = {"GGUF": "gguf", "GPTQ": "gptq", "AWQ": "awq", "bitsandbytes, 8-bit": "8bit", "bitsandbytes, 4-bit": "4bit"}
_LANE = in_lane("lab")  # reading a large file is slow


class LabTab:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared, self._lab, self._uploads = shared, shared.lab, uploads
        hidden: dict[str, Any] = {"visible": False}
        with gr.Column(elem_id="lab-layout", elem_classes="cards"):
            with gr.Column(elem_classes="card", elem_id="lab-form"):
                self._intro = panel("lab-intro", fragment("lab.intro", job="survey"))
                with gr.Row(elem_classes="fields", elem_id="lab-subjects"):
                    self._model = name_list("Model", "lab-model")
                    self._copies = fixed_list(
                        "Copies", "lab-copies", [("GGUF, in minutes", ""), ("Every method", "all")]
                    )
                    self._method = fixed_list("Method", "lab-method", [*_METHODS.items()], **hidden)
                    self._models = name_list("Models", "lab-models", value=[], multiselect=True, **hidden)
                    self._reference = name_list("Against", "lab-reference", value="", **hidden)
                    self._loaders = name_list("Loaders", "lab-loaders", value=[], multiselect=True, **hidden)
                    self._soft_prompt = name_list("Also with the soft prompt", "lab-soft-prompt", value="", **hidden)
                self._texts = panel("lab-texts", fragment("lab.texts", job="survey", source="own"))
                self._chats = name_list("Chats", "lab-chats", value=[], multiselect=True, **hidden)
                data_sets = [name for name, (repository, _) in NAMED.items() if repository]
                self._data_set = name_list(
                    "Data set", "lab-data-set", data_sets, info="Or type a repository's name.", **hidden
                )
                with gr.Accordion("Options", open=False, elem_id="lab-options"), gr.Row(elem_classes="fields"):
                    options = dict.fromkeys((*QUANTIZING, *CALIBRATING, *WINDOWING))
                    self._options = {option: option_control(option, "lab") for option in options}
                    for option, control in self._options.items():
                        control.visible = option in WINDOWING
                    self._loader_options = text_box(
                        "Also with the loader options", "lab-loader-options", placeholder="cache_8bit=on", **hidden
                    )
                self._notice = panel("lab-notice")
                self._button = gr.Button(
                    _BUTTONS["survey"], variant="primary", elem_id="lab-start", elem_classes="action"
                )
                panel("lab-job-holder", '<div id="lab-job"></div>')
            self._job, self._source, self._files, self._search = map(
                signal, ("lab-job", "lab-source", "lab-files", "lab-search")
            )
            self._results = LabResults(shared, self._job, self._model)

    def wire(self, changed: gr.HTML) -> None:
        choices = {self._job, self._source, self._files, self._search, self._method}
        measuring = {self._models, self._reference, self._loaders, self._soft_prompt, self._loader_options}
        fields = {self._model, self._copies, self._chats, self._data_set, *measuring, *self._options.values()}
        shown = {*fields, self._method, self._intro, self._texts, self._notice, self._button}
        for source in (self._job, self._source, self._files, self._search):
            on_signal(source, self._view, choices, shown, **_LANE)
        on_commit("lab-method", [self._method], self._view, choices, shown, **_LANE)
        on_signal(changed, self._refresh, {self._model, *measuring}, {self._model, *measuring}, **_LANE)
        clear_on_change(self._notice, fields)
        self._button.click(reporting(self._notice, self._start), {*choices, *fields}, self._notice, **_LANE)
        self._results.wire(changed)

    def _chosen(self, values: Updates) -> tuple[str, str, tuple[Option, ...]]:
        """The job, where its text comes from if it needs any, and its options."""
        job, source, method = values[self._job] or "survey", values[self._source] or "own", values[self._method]
        source = "own" if source == "search" and (job, method) != ("quantize", "awq") else source
        if job != "quantize":
            return job, source, CALIBRATING if job == "calibrate" else WINDOWING
        options = tuple(option for option in METHODS[method] if source != "search" or option not in SAMPLING)
        return job, source if SAMPLES in METHODS[method] else "", options

    def _view(self, values: Updates) -> Updates:
        job, source, options = self._chosen(values)
        measuring = (self._models, self._reference, self._loaders, self._soft_prompt, self._loader_options)
        visible = {self._model: job != "measure", self._copies: job == "survey", self._method: job == "quantize"}
        visible |= {self._chats: source == "chats", self._data_set: source == "data set"}
        visible |= dict.fromkeys(measuring, job == "measure")
        visible |= {control: option in options for option, control in self._options.items()}
        updates: Updates = {control: gr.update(visible=shows) for control, shows in visible.items()}
        if source == "chats":
            updates[self._chats]["choices"] = chat_choices(self._shared.chats.store)
        try:
            upload = values[self._search if source == "search" else self._files]
            names, notice = [*self._uploads.get(upload)] if upload and source in ("files", "search") else [], ""
        except LoadstoneError as error:
            names, notice = [], fragment("common.problem", text=error)
        is_awq = (job, values[self._method]) == ("quantize", "awq")
        return updates | {
            self._intro: fragment("lab.intro", job=job),
            self._texts: fragment("lab.texts", job=job, source=source, files=names, is_awq=is_awq) if source else "",
            self._notice: notice,
            self._button: _BUTTONS[job],
        }

    def _refresh(self, values: Updates) -> Updates:
        shared = self._shared
        usable = [entry for entry in shared.catalog.scan() if entry.is_local_and_usable]
        model = gr.update(choices=(names := [entry.name for entry in usable]))
        if values[self._model] not in names:
            floats, current = [entry.name for entry in usable if entry.kind == "float"], shared.models.current
            model["value"] = current.name if current and current.name in floats else next(iter(floats + names), None)
        loaders = [loader.name for loader in shared.models.planner.loaders if loader.name != "remote"]
        offered = {
            self._models: names,
            self._reference: names,
            self._loaders: loaders,
            self._soft_prompt: shared.soft_prompts.names(),
        }
        return {self._model: model} | {one: _offering(offered[one], values[one], one.multiselect) for one in offered}

    def _start(self, values: Updates) -> None:
        job, source, options = self._chosen(values)
        given = {option.name: option_value(option, values[self._options[option]]) for option in options}
        if not (model := values[self._models if job == "measure" else self._model]):
            raise LoadstoneError("Choose a model. If there is none, add one in the Models tab.")
        corpus = self._corpus(source, values)
        if job == "survey":
            self._lab.start_survey(model, corpus, Windowing.of(given), bool(values[self._copies]))
        elif job == "quantize":
            if source == "search" and not values[self._search]:
                raise LoadstoneError("Choose the file of search results first.")
            results = SearchResults(*self._uploads.one(values[self._search])) if source == "search" else None
            self._lab.start_quantizing(model, values[self._method], given, corpus, results)
        elif job == "calibrate":
            self._lab.start_calibrating(model, given, corpus)
        else:
            self._lab.start_measuring(self._subjects(values), values[self._reference], corpus, Windowing.of(given))

    def _corpus(self, source: str, values: Updates) -> Corpus:
        if source == "files":
            if not values[self._files]:
                raise LoadstoneError("Choose a file first.")
            return Corpus.of_files([*self._uploads.get(values[self._files]).items()], self._shared.settings.limits)
        if source == "chats":
            return Corpus.of_examples(read_chats(self._shared.chats.store, values[self._chats] or ()))
        return Corpus.of_data_set(DataSet((values[self._data_set] or "").strip())) if source == "data set" else Corpus()

    def _subjects(self, values: Updates) -> list[Subject]:
        extra = parse_loader_options(values[self._loader_options] or "")
        return [
            Subject(name, loader, soft_prompt, options)
            for name in values[self._models]
            for loader in values[self._loaders] or [None]
            for soft_prompt in dict.fromkeys(("", values[self._soft_prompt] or ""))
            for options in ([{}, extra] if extra else [{}])
        ]


def _offering(names: list[str], chosen: str | list[str] | None, is_multiple: bool) -> dict[str, Any]:
    """A list's new choices. What was chosen and is no longer among them is dropped."""
    update: dict[str, Any] = gr.update(choices=names if is_multiple else or_none(names))
    if isinstance(chosen, list) and not {*chosen} <= {*names}:
        update["value"] = [name for name in chosen if name in names]
    elif isinstance(chosen, str) and chosen not in ("", *names):
        update["value"] = ""
    return update
