"""Starts, stops and resumes training runs. Whatever can be refused is refused before one joins the queue."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from loadstone.engine.kv_prefix import KvPrefix
from loadstone.errors import BusyError, LoadstoneError
from loadstone.generation.prompts import Prompter
from loadstone.jobs import Job, Jobs
from loadstone.models.manager import ModelManager
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.soft_prompt import FloatArray
from loadstone.tasks import Task
from loadstone.training.data_files import bundled_questions
from loadstone.training.defaults import default_options
from loadstone.training.document.study import Study
from loadstone.training.document.text import Document
from loadstone.training.examples import Dataset, Example, split
from loadstone.training.lora_files import LoraFolder
from loadstone.training.messages import Plan, State
from loadstone.training.options import (
    MACHINE_OPTIONS,
    Method,
    TrainingOptions,
    check_all_apply,
    options_for,
    parse_options,
)
from loadstone.training.plans import TrainingLoadPlan, plan_training
from loadstone.training.results import Results
from loadstone.training.runs import Run, RunStore
from loadstone.training.session import Session


class TrainingJob(Job[Run]):
    queue = "machine"

    def __init__(self, run: Run) -> None:
        # Two runs of one name would both want to save their soft prompt under it.
        super().__init__(f"Training {run.name}", key=run.name.casefold())
        self.run = run


@dataclass(frozen=True)
class _NewRun:
    run: Run
    data: tuple[list[Example], list[Example]] | Document  # examples are those to train on, and those held out
    start: FloatArray | None


class Training:
    def __init__(
        self, settings: Settings, models: ModelManager, library: SoftPromptLibrary, prompter: Prompter, jobs: Jobs
    ) -> None:
        self.runs = RunStore(settings.data_dir / "training")
        self._settings, self._models, self._library, self._jobs = settings, models, library, jobs
        self._results, self._study = Results(library, LoraFolder(settings.lora_dir)), Study(models, prompter)

    def start(
        self,
        name: str,
        model: str,
        data: Dataset | Document | None,
        system_prompt: str,
        given: Mapping[str, object],
        *,
        in_background: bool = False,
    ) -> tuple[Run, Task]:
        """Queue a new run. With a system prompt, `data` holds only questions, and may be left out."""
        new = self._new_run(name, model, data, system_prompt.strip(), given)
        job = TrainingJob(new.run)
        self._jobs.submit(job, partial(self._train_new, new, in_background))
        return new.run, job

    def check(
        self, name: str, model: str, data: Dataset | Document | None, system_prompt: str, given: Mapping[str, object]
    ) -> None:
        """Raises what `start` would, and queues nothing."""
        self._new_run(name, model, data, system_prompt.strip(), given)

    def resume(self, wanted: str, given: Mapping[str, object], *, in_background: bool = False) -> tuple[Run, Task]:
        run, changes = self.runs.get(wanted), parse_options(given)
        if fixed := sorted(changes.keys() - {*MACHINE_OPTIONS}):
            raise LoadstoneError(f"A run keeps its {fixed[0]}. Only {', '.join(MACHINE_OPTIONS)} can change.")
        if run.state != "unfinished":
            raise LoadstoneError(f"{run.name} has ended. To train it further, start a new run from its soft prompt.")
        run.options |= changes
        job = TrainingJob(run)
        self._jobs.submit(job, partial(self._train, run, None, in_background))
        return run, job

    def forget(self, wanted: str) -> None:
        jobs = [job for job in self._jobs.recent(TrainingJob) if job.run.id == wanted]
        for job in jobs:
            if job.running:
                raise BusyError(f"{job.run.name} is still being trained. Wait for it, or stop it.")
        self.runs.forget(jobs[0].run if jobs else self.runs.get(wanted))  # one that never took a step is not stored
        for job in jobs:
            job.is_superseded = True

    def is_in_library(self, run: Run) -> bool:
        return self._results.has(run)

    def stop(self) -> None:
        """Stop the run that is being trained. Returns when what it has learnt is saved."""
        for job in self._jobs.recent(TrainingJob):
            if job.running and job.has_begun:
                job.stop()
                return

    def _new_run(
        self, name: str, model: str, data: Dataset | Document | None, system_prompt: str, given: Mapping[str, object]
    ) -> _NewRun:
        options, method = parse_options(given), _method(data, system_prompt)
        document, data = data if isinstance(data, Document) else None, data or bundled_questions()
        start = self._start(options)
        chosen, options = options, default_options(method, document, options) | options
        kind = options.get("kind", TrainingOptions.kind)
        check_all_apply(chosen, kind, method)
        options = {key: value for key, value in options.items() if key in options_for(kind, method)}
        self._results.check_free(name, kind)
        entry = self._models.catalog.get(model)
        if entry.context_length and options.get("vectors", 0) >= entry.context_length - 1:
            raise LoadstoneError(
                f"{options['vectors']:,} vectors fill the model's context of {entry.context_length:,} tokens. "
                "Use fewer."
            )
        run = Run(name.strip(), entry.name, options, data.name, method, document.text if document else system_prompt)
        run.notes = list(data.notes)
        for job in self._jobs.recent(TrainingJob):
            if job.running and job.key == run.name.casefold():
                raise BusyError(f"{job.title} is not finished. Wait for it, or cancel it.")
        if isinstance(data, Document):
            return _NewRun(run, data, start)
        trained, held_out = split(data.examples, options.get("held_out"), run.split_seed)
        run.held_out_count = len(held_out)
        if (seen := run.steps * options.get("batch_size", TrainingOptions.batch_size)) < len(trained):
            run.notes.append(f"Its steps reach {seen:,} of the {len(trained):,} examples. Raise steps to use more.")
            trained = random.Random(options.get("seed", TrainingOptions.seed)).sample(trained, seen)
        return _NewRun(run, (trained, held_out), start)

    def _start(self, options: dict[str, Any]) -> FloatArray | None:
        """The values of `start_from`. Its kind and length go into the options."""
        if "start_from" not in options:
            return None
        earlier = self._library.get(options["start_from"])
        rows, kind = earlier.prompt_embeds, "deep" if earlier.kv_shape else "shallow"
        if options.setdefault("kind", kind) != kind:
            raise LoadstoneError(f"{earlier.name} is {kind}, which training keeps. Unset kind, or start_from.")
        if options.setdefault("vectors", len(rows)) != len(rows):
            raise LoadstoneError(f"{earlier.name} has {len(rows)} vectors, which training keeps. Unset vectors.")
        return KvPrefix.of_rows(rows, earlier.kv_shape).values if earlier.kv_shape else rows

    def _train_new(self, new: _NewRun, in_background: bool, task: Task) -> Run:
        run = new.run
        if isinstance(new.data, Document):
            self._load_plan(run, task)  # a model that cannot be trained is refused before it writes its questions
            quiz = self._study.quiz(run, new.data, task)
            trained, held_out = quiz.trained, quiz.held_out
            run.held_out_count = len(held_out)
        else:
            trained, held_out = new.data
        # Not before its turn: the folder of a run that waits would pass for an abandoned one.
        self.runs.clear_abandoned()
        self.runs.save_examples(run, "trained", trained)
        self.runs.save_examples(run, "held-out", held_out)
        return self._train(run, new.start, in_background, task)

    def _train(self, run: Run, start: FloatArray | None, in_background: bool, task: Task) -> Run:
        try:
            with self.runs.holding(run):
                if run.checks and len(self.runs.get(run.id).losses) != len(run.losses):
                    raise LoadstoneError(f"{run.name} was trained further while this job waited. Resume it again.")
                arrays = self.runs.arrays(run) if run.checks else {}
                plan = replace(self._plan(run, start, task), in_background=in_background)
                if run.best:
                    state = State(len(run.losses), arrays["rows"], arrays["memory"])
                    plan = replace(plan, start=state.values, resumed=state, best=(run.best[1], arrays["best"]))
                limits, warm_worker = self._settings.limits, self._models.warm_worker
                Session(run, arrays, self.runs, self._results).follow(plan, limits, warm_worker, task)
                if run.method == "document":
                    self._examine(run, arrays, task)
        finally:
            if not run.checks:  # there is nothing to resume from
                self.runs.forget(run)
        return run

    def _examine(self, run: Run, arrays: dict[str, FloatArray], task: Task) -> None:
        run.state = "unfinished"  # if this is cut short, resuming the run does it
        self.runs.save(run, arrays)
        self._study.examine(run, task)
        run.state = "done"
        self.runs.save(run, arrays)

    def _plan(self, run: Run, start: FloatArray | None, task: Task) -> Plan:
        trained, held_out = self.runs.examples(run, "trained"), self.runs.examples(run, "held-out")
        plan = Plan(self._load_plan(run, task), TrainingOptions(**run.options), trained, held_out, start=start)
        if run.method == "document":
            return replace(plan, document=run.system_prompt)
        return replace(plan, system_prompt=run.system_prompt)

    def _load_plan(self, run: Run, task: Task) -> TrainingLoadPlan:
        options = TrainingOptions(**run.options)
        task.report("Planning")
        self._models.free_unused(task)
        context = self._models.context_beside(run.model, {"device": options.device, "threads": options.threads}, task)
        return plan_training(context, options.precision, context.loader, for_lora=run.kind == "lora")


def _method(data: Dataset | Document | None, system_prompt: str) -> Method:
    if isinstance(data, Document):
        if system_prompt:
            raise LoadstoneError("Learn from a document or from a system prompt, not from both.")
        return "document"
    if system_prompt:
        return "system prompt"
    if data is None:
        raise LoadstoneError("There is nothing to learn from. Give examples, a document or a system prompt.")
    return "text" if data.examples[0].text else "examples"
