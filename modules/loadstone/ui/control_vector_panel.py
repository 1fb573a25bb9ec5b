"""The Soft prompts tab's form for making a control vector."""

from collections.abc import Iterator
from functools import partial

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.shared import SharedState
from loadstone.training.control_vectors import SAMPLE_QUESTION, ControlVectorJob, ControlVectorMaker
from loadstone.ui.controls import name_list, text_box
from loadstone.ui.fragments import fragment
from loadstone.ui.wiring import YIELDING, Updates, clear_on_change, on_signal, panel

_UPDATE_SECONDS = 0.25


class ControlVectorPanel:
    def __init__(self, shared: SharedState) -> None:
        self._shared, self._maker = shared, ControlVectorMaker(shared.models, shared.soft_prompts, shared.prompter)
        with gr.Column(elem_classes="card", elem_id="control-vector"):
            panel("vector-heading", fragment("control_vector.heading"))
            with gr.Row(elem_classes="vector-fields"):
                toward = text_box("Toward", "vector-toward", placeholder="cheerful and excited")
                away_from = text_box("Away from", "vector-away", placeholder="gloomy and tired")
            with gr.Row(elem_classes="vector-fields"):
                name = text_box("Call it", "vector-name", placeholder="mood")
                self._model = name_list("For the model", "vector-model", value=None)
            self._make = gr.Button("Make it", elem_id="make-vector", elem_classes="action")
            self._result = panel("made-vector")
        self._texts = [name, toward, away_from]

    def wire(self, changed: gr.HTML) -> None:
        inputs = [self._model, *self._texts]
        gr.on([self._make.click, *(box.submit for box in self._texts)], self._make_it, inputs, self._result, **YIELDING)
        on_signal(changed, self._refresh, self._model, {self._model})
        clear_on_change(self._result, inputs)

    def _refresh(self, chosen: str | None) -> Updates:
        usable = [entry.name for entry in self._shared.catalog.scan() if entry.is_local_and_usable]
        update, current = gr.update(choices=usable), self._shared.models.current
        if not chosen and current and current.name in usable:
            update["value"] = current.name
        return {self._model: update}

    def _make_it(self, model: str | None, name: str | None, toward: str | None, away_from: str | None) -> Iterator[str]:
        job = ControlVectorJob("Making a control vector")
        try:
            if not model:
                raise LoadstoneError("Choose a model first.")
            self._shared.jobs.submit(job, partial(self._maker.make, name or "", model, toward or "", away_from or ""))
        except LoadstoneError as error:
            yield fragment("common.problem", text=error)
            return
        while not job.ended.wait(_UPDATE_SECONDS):  # if the tab goes, it is still made and saved
            yield fragment("status.unfinished", job=job)
        if job.result:
            yield fragment("control_vector.made", made=job.result, question=SAMPLE_QUESTION)
        elif job.state == "cancelled":
            yield fragment("common.remark", text="It was cancelled, and nothing was saved.")
        else:
            yield fragment("common.problem", text=job.detail)
