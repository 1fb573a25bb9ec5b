"""`loadstone.Studio`: trains, sweeps and evaluates soft prompts and LoRAs for one model."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from os import PathLike as OsPath
from pathlib import Path
from typing import Any, Self

import numpy as np

from loadstone._python_api.places import PathLike, manager_for, settings_for
from loadstone.errors import LoadstoneError
from loadstone.files import read_bytes, writing_to
from loadstone.formats.spreadsheet import csv_file
from loadstone.generation.prompts import Prompter
from loadstone.jobs import Jobs
from loadstone.lab.charts import as_file
from loadstone.lab.plots import scoreboard_chart
from loadstone.privacy import make_private
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.tasks import Task
from loadstone.training.data_files import read_dataset
from loadstone.training.document.recall import Recall
from loadstone.training.document.text import Document, read_text_document
from loadstone.training.entrants import Entrants
from loadstone.training.evaluation import Evaluator
from loadstone.training.examples import Dataset
from loadstone.training.launcher import Training
from loadstone.training.runs import Run
from loadstone.training.scoreboard import Scoreboard
from loadstone.training.sweeps import start_sweep, stop_sweep

Data = PathLike | Iterable[Mapping[str, Any] | str]


@dataclass(frozen=True)
class TrainedRun:
    name: str  # of its soft prompt or LoRA; the run's own, if it saved nothing
    kind: str
    loss: float | None  # on what it held out, at the step that was kept
    loss_without: float | None
    seconds: float
    error: str
    options: dict[str, Any] = field(repr=False)
    losses: list[float] = field(repr=False)
    notes: list[str] = field(repr=False)
    recall: Recall | None = field(repr=False)


class Evaluation(Scoreboard):
    """Made by `Studio.evaluate`. Printing it gives the table."""

    def save_csv(self, path: PathLike) -> None:
        _write(path, csv_file(self.as_csv()))

    def save_plot(self, path: PathLike) -> None:
        if Path(path).suffix.lower() != ".svg":
            raise LoadstoneError(f"The plot is an SVG file, and {path} is not named like one. End it in .svg.")
        _write(path, as_file([scoreboard_chart(self)]))


class Studio:
    """`model` is as for `load`. What it trains goes into the app's folders, unless others are given."""

    def __init__(
        self,
        model: PathLike,
        *,
        data_dir: PathLike | None = None,
        softprompt_dir: PathLike | None = None,
        lora_dir: PathLike | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        settings, name = settings_for(model, data_dir, softprompt_dir, lora_dir, trust_remote_code)
        make_private(settings.data_dir)  # a run keeps a copy of its examples there
        with ExitStack() as held:
            held.callback((models := manager_for(settings)).close)
            self._model, self._limits, self._jobs = models.catalog.get(name).name, settings.limits, Jobs()
            library = SoftPromptLibrary(settings.softprompt_dir, settings.limits)
            held.callback((prompter := Prompter(settings, library)).close)
            held.callback(self._jobs.close)
            self._training = Training(settings, models, library, prompter, self._jobs)
            self._entrants = Entrants(library, settings.lora_dir, self._training)
            self._evaluator = Evaluator(models, prompter, self._entrants, self._training.runs)
            self._held, self._is_closed = held.pop_all(), False

    def train(
        self,
        name: str,
        data: Data | None = None,
        *,
        document: PathLike | None = None,
        system_prompt: str = "",
        **options: Any,
    ) -> TrainedRun:
        """Returns when it has ended. Ctrl+C keeps the best step so far."""
        if lists := [option for option, value in _plain(options).items() if isinstance(value, list | tuple | range)]:
            raise LoadstoneError(f"train takes one value for {lists[0]}. For several, call sweep.")
        (run,) = self.sweep(name, data, document=document, system_prompt=system_prompt, **options)
        if run.error:
            raise LoadstoneError(run.error)
        return run

    def sweep(
        self,
        name: str,
        data: Data | None = None,
        *,
        document: PathLike | None = None,
        system_prompt: str = "",
        **options: Any,
    ) -> list[TrainedRun]:
        """A run for each combination of the options that are lists. If one fails, the rest go on."""
        self._check_open()
        source: Dataset | Document | None
        if document is None:
            source = _dataset(data, replies=not system_prompt.strip())
        elif data is not None or system_prompt:
            raise LoadstoneError("A document is learnt alone. Leave out the data and the system prompt.")
        else:
            source = read_text_document(Path(document).name, read_bytes(Path(document).expanduser()), self._limits)
        started = start_sweep(self._training, self._jobs, name, self._model, source, system_prompt, _plain(options))
        try:
            for _, task in started:
                while not task.ended.wait(0.25):  # an endless wait would not hear Ctrl+C on Windows
                    pass
        except BaseException:
            stop_sweep(started)
            raise
        return [self._result(run, task) for run, task in started]

    def evaluate(
        self, runs: str | TrainedRun | Iterable[str | TrainedRun], data: Data | None = None, *, system_prompt: str = ""
    ) -> Evaluation:
        """Each is a run, the name of a soft prompt or a LoRA, or a pattern. Runs that failed are left out."""
        self._check_open()
        given = [runs] if isinstance(runs, str | TrainedRun) else [*runs]
        failed = [one.name for one in given if isinstance(one, TrainedRun) and one.error]
        names = [one if isinstance(one, str) else one.name for one in given]
        board = self._evaluator.evaluate(
            [name for name in names if name not in failed],
            self._model,
            _dataset(data),
            system_prompt,
            Task("Evaluating"),
        )
        return Evaluation(**vars(board.lacking(failed)))

    def close(self) -> None:
        self._is_closed = True
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise LoadstoneError("The studio has been closed. Make another.")

    def _result(self, run: Run, task: Task) -> TrainedRun:
        return TrainedRun(
            name=run.saved_as or run.name,
            kind=run.kind,
            loss=run.best[1] if run.best else None,
            loss_without=run.loss_without,
            seconds=run.seconds,
            error="" if task.state == "done" else task.detail or "It was stopped.",
            options=dict(run.options),
            losses=list(run.losses),
            notes=list(run.notes),
            recall=run.recall,
        )


def _dataset(data: Data | None, *, replies: bool = True) -> Dataset | None:
    """Records are read as the lines of a JSONL file would be. A plain string is a passage, or else a question."""
    if data is None:
        return None
    if isinstance(data, str | OsPath):
        return read_dataset(Path(data).name, read_bytes(Path(data).expanduser()), replies=replies)
    try:
        records = [{"text" if replies else "prompt": one} if isinstance(one, str) else dict(one) for one in data]
        lines = "\n".join(map(json.dumps, records))
    except (TypeError, ValueError):
        raise LoadstoneError(
            'The data is a file, or a list of records like {"prompt": "…", "response": "…"}.'
        ) from None
    return read_dataset("data.jsonl", lines.encode(), replies=replies)


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """NumPy's arrays and numbers, such as a `logspace` of learning rates, as Python's."""
    return {
        name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value for name, value in options.items()
    }


def _write(path: PathLike, data: bytes) -> None:
    with writing_to(target := Path(path).expanduser(), "path"):
        target.write_bytes(data)
