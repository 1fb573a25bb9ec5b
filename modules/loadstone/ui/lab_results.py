"""What the Lab tab shows below its form: measurements and calibrations, and their downloads."""

import json
from typing import Literal

import gradio as gr
from fastapi import APIRouter
from starlette.responses import Response

from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.files import safe_file_name
from loadstone.formats.archives import zipped
from loadstone.lab.charts import as_file
from loadstone.lab.comparisons import Comparison, comparisons, parse_budget
from loadstone.lab.measurements import as_csv, as_json
from loadstone.lab.options import parse_loader_options
from loadstone.lab.plots import layer_charts, quality_charts
from loadstone.people import require_admin
from loadstone.shared import SharedState
from loadstone.ui.controls import text_box
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import file_download
from loadstone.ui.wiring import IN_ORDER, Updates, on_signal, panel, signal


class LabResults:
    def __init__(self, shared: SharedState, job: gr.HTML, model: gr.Dropdown) -> None:
        self._shared, self._job, self._model = shared, job, model
        self._calibration = panel("lab-calibration")
        with gr.Column(elem_classes="card", elem_id="lab-results"):
            self._table = panel("lab-table")
            with gr.Row(elem_id="lab-advice-row"):
                self._budget = text_box(
                    "Memory budget, in GiB", "lab-budget", placeholder="What is free", scale=0, min_width=170
                )
                self._advice = panel("lab-advice")
            self._charts = panel("lab-charts")
        self._others = panel("lab-others")
        self._chosen = signal("lab-table")

    def wire(self, changed: gr.HTML) -> None:
        inputs = {self._chosen, self._budget, self._job, self._model}
        outputs = {self._calibration, self._table, self._advice, self._charts, self._others}
        for source in (self._chosen, self._job, changed):
            on_signal(source, self._view, inputs, outputs)
        changes = [self._budget.change, self._model.change]
        gr.on(changes, self._view, inputs, outputs, trigger_mode="always_last", **IN_ORDER)
        forget, run = signal("lab-forget"), signal("lab-run")
        on_signal(forget, self._forget, forget, None)
        on_signal(run, self._run, run, self._advice)

    def _view(self, values: Updates) -> Updates:
        updates = dict.fromkeys((self._calibration, self._table, self._advice, self._charts, self._others), "")
        if values[self._job] == "calibrate":
            return updates | {self._calibration: self._calibration_html(values[self._model] or "")}
        if not (tables := comparisons(self._shared.lab.evaluation.measurements.all())):
            return updates
        table = next((one for one in tables if one.key == values[self._chosen]), tables[-1])
        try:
            advice = table.advice(parse_budget("A budget", values[self._budget]))
            choice, said = advice.choice, fragment("lab.advice", advice=advice)
        except LoadstoneError as error:
            choice, said = None, fragment("common.problem", text=error)
        return updates | {
            self._table: fragment("lab.table", table=table, chosen=choice),
            self._advice: said,
            self._charts: fragment("lab.charts", charts=quality_charts(table, choice)),
            self._others: fragment("lab.others", tables=[one for one in reversed(tables) if one is not table]),
        }

    def _calibration_html(self, model: str) -> str:
        try:
            found = self._shared.lab.calibrations.find(model)
        except LoadstoneError as error:
            return fragment("common.problem", text=error)
        return fragment("lab.calibration", found=found, drawn=layer_charts(found.layers)) if found else ""

    def _forget(self, key: str) -> None:
        measurements = self._shared.lab.evaluation.measurements
        measurements.forget(
            [one for table in comparisons(measurements.all()) if table.key == key for one in table.every]
        )

    def _run(self, choice: str) -> object:
        chosen = json.loads(choice)
        try:
            self._shared.load_in_background(chosen["model"], chosen["loader"], parse_loader_options(chosen["options"]))
        except LoadstoneError as error:
            return fragment("common.problem", text=error)
        return gr.skip()


def lab_routes(shared: SharedState) -> APIRouter:
    router = APIRouter(prefix="/ui/lab")

    @router.get("/measurements")
    def measurements(table: str, format: Literal["csv", "json", "svg"]) -> Response:
        found = _table(shared, table)
        if format == "svg":
            return file_download("measurements.svg", as_file(quality_charts(found, None)))
        text = as_json(found.every) if format == "json" else f"\ufeff{as_csv(found.every)}"  # Excel needs the mark
        return file_download(f"measurements.{format}", text.encode(errors="replace"))

    @router.get("/calibration")
    def calibration(model: str) -> Response:
        require_admin("see the lab's results")
        if shared.lab.calibrations.find(model) is None:
            raise NotFoundError(f"{model} has not been calibrated. Calibrate it in the Lab tab.")
        files = {path.name: path.read_bytes() for path in sorted(shared.lab.calibrations.folder(model).iterdir())}
        return file_download(f"{safe_file_name(model)}-calibration.zip", zipped(files))

    return router


def _table(shared: SharedState, key: str) -> Comparison:
    require_admin("see the lab's results")
    for table in comparisons(shared.lab.evaluation.measurements.all()):
        if table.key == key:
            return table
    raise NotFoundError("Those measurements are no longer kept. Reload the page.")
