"""The Soft prompts tab's card that compares runs."""

from functools import partial

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.shared import SharedState
from loadstone.training.data_files import read_dataset
from loadstone.training.evaluation import EvaluationJob
from loadstone.training.examples import Dataset
from loadstone.ui.controls import name_list, text_box
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads
from loadstone.ui.wiring import Updates, clear_on_change, in_lane, on_signal, panel, reporting, signal

_LANE = in_lane("evaluation")  # reading a large file is slow
_THEIR_OWN = [("The one that they were made for", "")]


class EvaluationPanel:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared, self._uploads = shared, uploads
        with gr.Column(elem_classes="card", elem_id="evaluation-card"):
            self._heading = panel("evaluation-heading")  # the styles hide the card while it is empty
            self._names = name_list("Soft prompts and LoRAs", "evaluation-names", value=[], multiselect=True)
            with gr.Accordion("Data, baseline and model", open=False, elem_id="evaluation-options"):
                self._measuring = panel("evaluation-data", fragment("evaluation.measuring", file=None))
                hint = "Such as: Answer like a pirate."
                self._system_prompt = text_box(
                    "A system prompt to beat", "evaluation-baseline", max_lines=8, placeholder=hint
                )
                self._model = name_list("Evaluate on", "evaluation-model", value="")
            self._notice = panel("evaluation-notice")
            self._start = gr.Button("Evaluate", elem_id="evaluate", elem_classes="action")
            panel("evaluation-holder", '<div id="evaluation"></div>')
        self._data = signal("evaluation-data")

    def wire(self, changed: gr.HTML) -> None:
        on_signal(changed, self._refresh, None, {self._heading, self._names, self._model}, **_LANE)
        on_signal(self._data, self._show_data, self._data, [self._measuring, self._notice], **_LANE)
        inputs = [self._names, self._model, self._data, self._system_prompt]
        self._start.click(reporting(self._notice, self._evaluate), inputs, self._notice, **_LANE)
        clear_on_change(self._notice, [self._names, self._model])

    def _refresh(self) -> Updates:
        names = self._shared.evaluator.entrants.names()
        models = [(entry.name, entry.name) for entry in self._shared.catalog.scan() if entry.is_local_and_usable]
        is_wanted = names or self._shared.jobs.recent(EvaluationJob)
        return {
            self._heading: fragment("evaluation.heading") if is_wanted else "",
            self._names: gr.update(choices=names),
            self._model: gr.update(choices=_THEIR_OWN + models),
        }

    def _dataset(self, upload: str) -> Dataset | None:
        return read_dataset(*self._uploads.one(upload)) if upload else None

    def _show_data(self, upload: str) -> tuple[str, str]:
        try:
            data = self._dataset(upload)
        except LoadstoneError as error:
            return fragment("evaluation.measuring", file="that file"), fragment("common.problem", text=error)
        return fragment("evaluation.measuring", file=data and data.name), ""

    def _evaluate(self, names: list[str] | None, model: str | None, upload: str, system_prompt: str | None) -> None:
        """With none chosen, those of the table on show are measured again, as with another baseline."""
        evaluator, jobs = self._shared.evaluator, self._shared.jobs
        if not names and (boards := [job.result for job in jobs.recent(EvaluationJob) if job.result]):
            names = [row.name for row in boards[-1].rows if row.kind != "baseline"]
        evaluator.entrants.find(names or ())
        work = partial(evaluator.evaluate, names or (), model or "", self._dataset(upload), system_prompt or "")
        jobs.submit(EvaluationJob(key="chosen"), work)
