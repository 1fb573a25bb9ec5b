"""Starts a run's training process, records each step that it sends, and saves the best."""

import math
import time
from functools import partial

from loadstone.errors import DivergedError, LoadstoneError
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.imports import quick_imports
from loadstone.process.child import Parent, give_way
from loadstone.process.warm_worker import WarmWorker
from loadstone.settings import Limits
from loadstone.softprompts.soft_prompt import FloatArray
from loadstone.tasks import Task
from loadstone.training.messages import Begun, Plan, Stepped
from loadstone.training.results import Results
from loadstone.training.runs import Run, RunStore
from loadstone.units import format_seconds

_SAVE_SECONDS = 20


class Session:
    def __init__(self, run: Run, arrays: dict[str, FloatArray], runs: RunStore, results: Results) -> None:
        self._run, self._arrays, self._runs, self._results = run, arrays, runs, results
        self._losses_ahead: list[float] = []  # of the steps whose state has not come yet
        self._first_step = len(run.losses)
        self._began = self._saved = time.monotonic()

    def follow(self, plan: Plan, limits: Limits, warm_worker: WarmWorker, task: Task) -> None:
        """Train until the run ends. Cancelling `task` ends the trainer at once, and loses only the current step."""
        run, started, earlier_best = self._run, time.monotonic(), self._run.best
        child = warm_worker.child(partial(_serve, plan, limits), "training", {}, task)
        try:
            while isinstance(update := child.wait(task), Begun | Stepped):
                if isinstance(update, Begun):
                    self._begin(update, plan)
                else:
                    self._record(update, task)
            if not (run.best and run.best[0]):
                raise DivergedError(
                    "No step did better on the held-out examples than the start, so nothing is saved. Start again with "
                    f"a learning_rate below {run.learning_rate:g}, or with more examples."
                )
            run.state = "done"
        except DivergedError as error:
            run.state, run.error = "failed", str(error)
            raise
        finally:
            child.close()
            run.seconds += time.monotonic() - started
            if self._arrays:
                self._close(improved=run.best != earlier_best or not self._results.has(run))

    def _begin(self, begun: Begun, plan: Plan) -> None:
        run, self._began = self._run, time.monotonic()
        run.route = f"{plan.load_plan.summary}, on {begun.device}"
        run.notes = [*dict.fromkeys((*run.notes, *plan.load_plan.notes, *begun.notes))]
        run.learning_rate, run.prompt_tokens = begun.learning_rate, begun.prompt_tokens
        run.replies_without, run.questions = list(begun.replies_without), list(begun.questions)
        run.loss_without, run.lora = begun.loss_without, begun.lora
        self._runs.save_examples(run, "answered", begun.held_out)

    def _record(self, update: Stepped, task: Task) -> None:
        run, step, now = self._run, update.step, time.monotonic()
        if update.loss is not None:
            self._losses_ahead.append(update.loss)
        if state := update.state:
            self._arrays |= {"rows": state.values, "memory": state.memory}  # by their stored names
            run.losses += self._losses_ahead
            self._losses_ahead = []
            if update.held_out_loss is not None:
                run.checks.append((step, update.held_out_loss))
                if run.best == run.checks[-1]:
                    self._arrays["best"] = state.values
            run.replies = list(update.replies or run.replies)
            if step == 0 or now - self._saved > _SAVE_SECONDS:
                self._runs.save(run, self._arrays)
                self._saved = time.monotonic()
        detail = f"Step {step} of {run.steps}, held-out loss {run.checks[-1][1]:.3g}"
        if (made := step - self._first_step) > 1:
            detail += f", {format_seconds((now - self._began) / made * (run.steps - step))} left"
        task.report(detail, step / run.steps)

    def _close(self, improved: bool) -> None:
        run = self._run
        step, loss = run.best or (0, math.inf)
        try:
            if improved and step and (run.state != "failed" or loss < (run.loss_without or 0)):
                self._results.publish(run, self._arrays["best"], step, loss)
        except LoadstoneError:
            run.state = "unfinished"  # so that resuming it tries again
            raise
        finally:
            self._runs.save(run, self._arrays)


def _serve(plan: Plan, limits: Limits, parent: Parent) -> None:
    if plan.in_background:
        give_way()  # a reply's threads wait for each other at every layer, so even a small share would stall them
    parent.report("Starting PyTorch")
    with quick_imports():
        from loadstone.training.trainer.loop import train
    train(plan, TemplateSandbox(limits), parent.send, parent.report)
