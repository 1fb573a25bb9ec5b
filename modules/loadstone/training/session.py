"""Starts a run's training process, records each step that it sends, and saves the best as a soft prompt."""

import math
import time
from contextlib import suppress
from functools import partial

from loadstone import __version__
from loadstone.errors import DivergedError, LoadstoneError
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.imports import quick_imports
from loadstone.process.child import Parent, give_way
from loadstone.process.warm_worker import WarmWorker
from loadstone.settings import Limits
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.soft_prompt import FloatArray, SoftPrompt
from loadstone.tasks import Task
from loadstone.training.messages import Begun, Plan, Stepped
from loadstone.training.runs import Run, RunStore
from loadstone.units import format_seconds

_SAVE_SECONDS = 20


class Session:
    def __init__(self, run: Run, arrays: dict[str, FloatArray], runs: RunStore, library: SoftPromptLibrary) -> None:
        self._run, self._arrays, self._runs, self._library = run, arrays, runs, library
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
                self._close(improved=run.best != earlier_best or not has_soft_prompt_of(self._library, run))

    def _begin(self, begun: Begun, plan: Plan) -> None:
        run, self._began = self._run, time.monotonic()
        run.route = f"{plan.load_plan.summary}, on {begun.device}"
        run.notes = [*dict.fromkeys((*run.notes, *plan.load_plan.notes, *begun.notes))]
        run.learning_rate, run.prompt_tokens = begun.learning_rate, begun.prompt_tokens
        run.replies_without, run.questions = list(begun.replies_without), list(begun.questions)
        run.loss_without = begun.loss_without
        self._runs.save_examples(run, "answered", begun.held_out)

    def _record(self, update: Stepped, task: Task) -> None:
        run, state, now = self._run, update.state, time.monotonic()
        self._arrays |= {"rows": state.prompt_embeds, "memory": state.memory}  # by their stored names
        if update.loss is not None:
            run.losses.append(update.loss)
        if update.held_out_loss is not None:
            if update.held_out_loss < (run.best or (0, math.inf))[1]:
                self._arrays["best"] = state.prompt_embeds
            run.checks.append((state.step, update.held_out_loss))
        run.replies = list(update.replies or run.replies)
        if state.step == 0 or now - self._saved > _SAVE_SECONDS:
            self._runs.save(run, self._arrays)
            self._saved = now
        detail = f"Step {state.step} of {run.steps}, held-out loss {run.checks[-1][1]:.3g}"
        if (made := state.step - self._first_step) > 1:
            detail += f", {format_seconds((now - self._began) / made * (run.steps - state.step))} left"
        task.report(detail, state.step / run.steps)

    def _close(self, improved: bool) -> None:
        run = self._run
        step, loss = run.best or (0, math.inf)
        try:
            if improved and step and (run.state != "failed" or loss < (run.loss_without or 0)):
                self._publish(step, loss)
        except LoadstoneError:
            run.state = "unfinished"  # so that resuming it tries again
            raise
        finally:
            self._runs.save(run, self._arrays)

    def _publish(self, step: int, loss: float) -> None:
        run = self._run
        settings = {name: value for name, value in run.options.items() if name not in ("author", "description")}
        provenance = {
            "made_by": f"Loadstone {__version__}",
            "date": time.strftime("%Y-%m-%d"),
            "run": run.id,
            "method": run.method,
            "data": run.source,
            "route": run.route,
            "options": settings | {"learning_rate": run.learning_rate},
            "step": step,
            "held_out_loss": loss,
            "held_out_loss_without": run.loss_without,
        }
        about = f"Trained on {run.source}."
        if run.system_prompt:
            about = f"Distilled from a system prompt of {run.prompt_tokens} tokens."
        about = run.options.get("description") or about
        with suppress(LoadstoneError):
            if has_soft_prompt_of(self._library, run):
                self._library.remove(run.saved_as)  # this run's own earlier step
        run.saved_as = ""
        author = run.options.get("author", "")
        prompt = SoftPrompt(run.name, self._arrays["best"], run.name, author, about, (run.model,), provenance)
        run.saved_as = self._library.add(prompt)


def has_soft_prompt_of(library: SoftPromptLibrary, run: Run) -> bool:
    """Whether the library still has what the run saved. It may have been removed, and its name reused."""
    try:
        return bool(run.saved_as) and library.get(run.saved_as).provenance.get("run") == run.id
    except LoadstoneError:
        return False


def _serve(plan: Plan, limits: Limits, parent: Parent) -> None:
    if plan.in_background:
        give_way()  # a reply's threads wait for each other at every layer, so even a small share would stall them
    parent.report("Starting PyTorch")
    with quick_imports():
        from loadstone.training.trainer.loop import train
    train(plan, TemplateSandbox(limits), parent.send, parent.report)
