"""Starts, stops and resumes training runs. Whatever can be refused is refused before one joins the queue."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from loadstone.errors import BusyError, LoadstoneError
from loadstone.jobs import Job, Jobs
from loadstone.models.manager import ModelManager
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.soft_prompt import FloatArray
from loadstone.tasks import Task
from loadstone.training.data_files import bundled_questions
from loadstone.training.examples import Dataset, Example, split
from loadstone.training.messages import Plan, State
from loadstone.training.options import MACHINE_OPTIONS, TrainingOptions, parse_options
from loadstone.training.plans import plan_training
from loadstone.training.runs import Run, RunStore
from loadstone.training.session import Session, has_soft_prompt_of

_DISTILLING_STEPS = 120


class TrainingJob(Job[Run]):
    queue = "machine"

    def __init__(self, run: Run) -> None:
        # Two runs of one name would both want to save their soft prompt under it.
        super().__init__(f"Training {run.name}", key=run.name.casefold())
        self.run = run


class Training:
    def __init__(self, settings: Settings, models: ModelManager, library: SoftPromptLibrary, jobs: Jobs) -> None:
        self.runs = RunStore(settings.data_dir / "training")
        self._settings, self._models, self._library, self._jobs = settings, models, library, jobs

    def start(
        self,
        name: str,
        model: str,
        data: Dataset | None,
        system_prompt: str,
        given: Mapping[str, object],
        *,
        in_background: bool = False,
    ) -> tuple[Run, Task]:
        """Queue a new run. With a system prompt, `data` holds only questions, and may be left out."""
        system_prompt, options = system_prompt.strip(), parse_options(given)
        if data is None and not system_prompt:
            raise LoadstoneError("There is nothing to learn from. Give examples, a text or a system prompt.")
        if "reply_length" in options and not system_prompt:
            raise LoadstoneError("reply_length is only for learning a system prompt. Unset it.")
        self._library.check_free(name)
        start = self._library.get(options["start_from"]).prompt_embeds if "start_from" in options else None
        if start is not None and options.setdefault("vectors", len(start)) != len(start):
            raise LoadstoneError(
                f"{options['start_from']} has {len(start)} vectors, which training keeps. Unset vectors."
            )
        options = {
            "steps": _DISTILLING_STEPS if system_prompt else TrainingOptions.steps,
            "vectors": TrainingOptions.vectors,
        } | options
        data = data or bundled_questions()
        trained, held_out = split(data.examples, options.get("held_out"), options.get("seed", TrainingOptions.seed))
        run = Run(name.strip(), self._models.catalog.get(model).name, options, data.name, "examples", system_prompt)
        run.method = "system prompt" if system_prompt else "text" if trained[0].text else "examples"
        run.notes, run.held_out_count = list(data.notes), len(held_out)
        if (seen := run.steps * options.get("batch_size", TrainingOptions.batch_size)) < len(trained):
            run.notes.append(f"Its steps reach {seen:,} of the {len(trained):,} examples. Raise steps to use more.")
            trained = random.Random(options.get("seed", TrainingOptions.seed)).sample(trained, seen)
        job = TrainingJob(run)
        self._jobs.submit(job, partial(self._train_new, run, trained, held_out, start, in_background))
        return run, job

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
        return has_soft_prompt_of(self._library, run)

    def stop(self) -> None:
        """Stop the run that is being trained. Returns when what it has learnt is saved."""
        for job in self._jobs.recent(TrainingJob):
            if job.running and job.has_begun:
                job.stop()
                return

    def _train_new(
        self,
        run: Run,
        trained: Sequence[Example],
        held_out: Sequence[Example],
        start: FloatArray | None,
        in_background: bool,
        task: Task,
    ) -> Run:
        # Not before its turn: the folder of a run that waits would pass for an abandoned one.
        self.runs.clear_abandoned()
        self.runs.save_examples(run, "trained", trained)
        self.runs.save_examples(run, "held-out", held_out)
        return self._train(run, start, in_background, task)

    def _train(self, run: Run, start: FloatArray | None, in_background: bool, task: Task) -> Run:
        try:
            with self.runs.holding(run):
                if run.checks and len(self.runs.get(run.id).losses) != len(run.losses):
                    raise LoadstoneError(f"{run.name} was trained further while this job waited. Resume it again.")
                arrays = self.runs.arrays(run) if run.checks else {}
                plan = replace(self._plan(run, start, task), in_background=in_background)
                if run.best:
                    state = State(len(run.losses), arrays["rows"], arrays["memory"])
                    plan = replace(plan, start=state.prompt_embeds, resumed=state, best=(run.best[1], arrays["best"]))
                limits, warm_worker = self._settings.limits, self._models.warm_worker
                Session(run, arrays, self.runs, self._library).follow(plan, limits, warm_worker, task)
        finally:
            if not run.checks:  # there is nothing to resume from
                self.runs.forget(run)
        return run

    def _plan(self, run: Run, start: FloatArray | None, task: Task) -> Plan:
        options = TrainingOptions(**run.options)
        task.report("Planning")
        self._models.free_unused(task)
        context = self._models.context_beside(run.model, {"device": options.device, "threads": options.threads}, task)
        load_plan = plan_training(context, options.precision, context.loader)
        trained, held_out = self.runs.examples(run, "trained"), self.runs.examples(run, "held-out")
        return Plan(load_plan, options, trained, held_out, run.system_prompt, start)
