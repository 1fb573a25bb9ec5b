"""The Soft prompts tab's panel for the chosen soft prompt: inspect, compare and move."""

from collections.abc import Callable, Iterator
from functools import partial

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.jobs import Result
from loadstone.options import Option
from loadstone.shared import SharedState
from loadstone.softprompts.mixing import Part
from loadstone.tasks import Task
from loadstone.training.data_files import read_dataset
from loadstone.training.geometry import Inspection
from loadstone.training.workbench import Comparison, Move, WorkbenchJob
from loadstone.ui.controls import name_list, option_value, text_box
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads
from loadstone.ui.wiring import YIELDING, Updates, clear_on_change, in_lane, on_signal, panel, signal

_SEED = Option("The seed", "Seed", "", (0, 2**32 - 1))
_UPDATE_SECONDS = 0.25


class WorkbenchPanel:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared, self._uploads = shared, uploads
        self.model = name_list("On the model", "bench-model")
        with gr.Column(elem_classes="shallow-only"):  # the styles hide it for the other kinds
            _heading("inspect", "Inspect", "Each vector's norm, and the tokens that point most nearly its way.")
            self._inspect = gr.Button("Inspect", elem_id="inspect", elem_classes="action")
            self._inspection = panel("inspection")
        _heading("compare", "Compare", "The same message and seed, without it and with it.")
        with gr.Row(elem_id="compare-fields"):
            question = "What is the largest ocean?"
            self._message = text_box("Message to try", "compare-message", value=question, max_lines=4, scale=4)
            self._seed = text_box("Seed to use", placeholder="0", min_width=90)
        self._measuring = panel("compare-data", fragment("studio.measuring", file=None))
        self._compare = gr.Button("Compare", elem_id="compare", elem_classes="action")
        self._comparison = panel("comparison")
        with gr.Column(elem_classes="shallow-only"):
            about = "A copy, made through the tokens that both models know, to start a training from."
            _heading("move", "Move to another model", about)
            self._target = name_list("To the model", "move-target", value=None)
            self._move = gr.Button("Move", elem_id="move", elem_classes="action")
            self._moved = panel("moved")
        self._data = signal("compare-data")
        self.outputs = {self.model, self._target, self._inspection, self._comparison, self._moved}

    def wire(self, chosen: gr.HTML) -> None:
        inputs = [chosen, self.model]
        self._inspect.click(self._inspect_it, inputs, self._inspection, **YIELDING)
        comparing = [*inputs, self._message, self._seed, self._data]
        gr.on([self._compare.click, self._message.submit], self._compare_it, comparing, self._comparison, **YIELDING)
        self._move.click(self._move_it, [*inputs, self._target], self._moved, **YIELDING)
        on_signal(self._data, self._show_data, self._data, self._measuring, **in_lane("workbench"))
        clear_on_change(self._inspection, [self.model])
        clear_on_change(self._comparison, [self.model, self._message, self._seed])
        clear_on_change(self._moved, [self.model, self._target])

    def refresh(self) -> Updates:
        usable = [entry.name for entry in self._shared.catalog.scan() if entry.is_local_and_usable]
        return {self.model: gr.update(choices=usable), self._target: gr.update(choices=usable)}

    def show(self, model: str | None) -> Updates:
        """For a newly chosen soft prompt."""
        updates: Updates = self.refresh() | dict.fromkeys((self._inspection, self._comparison, self._moved), "")
        updates[self.model]["value"] = model
        return updates

    def _inspect_it(self, name: str, model: str) -> Iterator[str]:
        def work(task: Task) -> Inspection:
            return self._shared.workbench.inspect(name, _chosen(model), task)

        yield from self._follow("Inspecting", work, lambda found: fragment("studio.inspection", found=found, name=name))

    def _compare_it(self, name: str, model: str, message: str, seed: str, upload: str) -> Iterator[str]:
        result = Comparison((message or "").strip(), 0)
        show = partial(fragment, "studio.comparison", result=result, name=name)

        def work(task: Task) -> Comparison:
            result.seed = int(_SEED.parse(option_value(_SEED, seed) or 0))
            data = read_dataset(*self._uploads.one(upload)) if upload else None
            self._shared.workbench.compare(Part(name), _chosen(model), data, result, task)
            return result

        yield from self._follow("Comparing", work, lambda _: show(), meanwhile=show)

    def _move_it(self, name: str, model: str, target: str) -> Iterator[str]:
        def work(task: Task) -> Move:
            return self._shared.workbench.move(name, _chosen(model), _chosen(target), "", task)

        yield from self._follow("Moving", work, lambda move: fragment("studio.moved", move=move))

    def _follow(
        self,
        title: str,
        work: Callable[[Task], Result],
        show: Callable[[Result], str],
        meanwhile: Callable[[], str] = str,
    ) -> Iterator[str]:
        """Run a job, and yield the HTML of its progress and then of its result."""
        job = WorkbenchJob[Result](title)
        try:
            self._shared.jobs.submit(job, work)
        except LoadstoneError as error:
            yield fragment("common.problem", text=error)
            return
        try:
            while not job.ended.wait(_UPDATE_SECONDS):
                yield fragment("status.unfinished", job=job) + meanwhile()
        finally:
            job.cancel()  # for when the tab has gone
        if job.result is not None:
            yield show(job.result)
        elif job.state == "cancelled":
            yield fragment("common.remark", text="It was cancelled, or its model was switched.")
        else:
            yield fragment("common.problem", text=job.detail)

    def _show_data(self, upload: str) -> str:
        try:
            data = read_dataset(*self._uploads.one(upload)) if upload else None
        except LoadstoneError as error:
            return fragment("studio.measuring", file="that file") + fragment("common.problem", text=error)
        return fragment("studio.measuring", file=data and data.name)


def _heading(name: str, title: str, text: str) -> None:
    panel(f"{name}-heading", fragment("studio.heading", title=title, text=text))


def _chosen(model: str | None) -> str:
    if not model:
        raise LoadstoneError("Choose a model first.")
    return model
