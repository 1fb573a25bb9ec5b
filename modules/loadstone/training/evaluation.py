"""Measures soft prompts and LoRAs on one model and the same unseen examples, beside the baselines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import Prompter, count_tokens
from loadstone.jobs import Job, Jobs
from loadstone.models.loaders.adapters import prepare_adapter
from loadstone.models.manager import ModelManager
from loadstone.models.model import Model
from loadstone.softprompts.mixing import Part
from loadstone.tasks import Task
from loadstone.training.entrants import Entrant, Entrants
from loadstone.training.examples import Dataset, Example
from loadstone.training.overlap import Seen, identity
from loadstone.training.runs import Run, RunStore
from loadstone.training.samples import Sample
from loadstone.training.scoreboard import Score, Scoreboard, paired_change
from loadstone.training.trials import Trials
from loadstone.training.workbench import own_model
from loadstone.units import format_names, format_number

MOST_EXAMPLES = 2000

Samples = list[list[Sample]]  # those of each example


class EvaluationJob(Job[Scoreboard]):
    """Someone is watching it, so it does not queue behind a training run."""

    def __init__(self, key: object = None) -> None:
        super().__init__("Evaluating", key)


class Evaluator:
    def __init__(self, models: ModelManager, prompter: Prompter, entrants: Entrants, runs: RunStore) -> None:
        self.entrants, self._models, self._prompter, self._runs = entrants, models, prompter, runs

    def evaluate(
        self, wanted: Sequence[str], model_name: str, data: Dataset | None, system_prompt: str, task: Task
    ) -> Scoreboard:
        """With no `data`, on what their runs held out. With no `model_name`, on the model that the first is for."""
        entrants = self.entrants.find(wanted)
        examples, notes = self._unseen(entrants, data)
        model_name = self._models.catalog.get(model_name or self._own_model(entrants)).name
        with self._bare_model(model_name, entrants, task) as (model, apply_lora):
            trials = Trials(model, self._prompter, task)
            slots = [trials.slots(self._mix(one)) for one in entrants]
            examples, samples = _fitting(trials, examples, model.runtime.context_length - max(slots), notes)
            table = _Table(trials, samples)
            baselines = [table.measure(Score("Nothing", "baseline", 0), samples)]
            for name, text in _system_prompts(system_prompt, entrants).items():
                row = Score(name, "baseline", count_tokens(model, text))
                baselines.append(table.measure(row, [trials.samples(example, text) for example in examples]))
            rows = []
            for entrant, count in sorted(zip(entrants, slots, strict=True), key=lambda pair: bool(pair[0].lora)):
                if entrant.lora:
                    apply_lora(entrant.lora)
                rows.append(table.measure(_row(entrant, count), samples, self._mix(entrant)))
                notes += self._prompter.warnings(model, self._mix(entrant))
        if unknown := [row.name for row in rows if row.may_have_seen_data]:
            notes.append(f"It is not known here what {format_names(unknown)} learnt from. It may include this data.")
        if not data and any(entrant.runs and entrant.runs[0].method != "document" for entrant in entrants):
            notes.append("Each run kept the step that did best on what it held out, so new examples test it harder.")
        counted = format_number(len(examples), "passage" if examples[0].text else "example")
        about = f"{counted} of {data.name}" if data else f"{counted} held out in training"
        rows.sort(key=lambda row: row.loss or 0)
        board = Scoreboard(model_name, about, table.tokens, (*baselines, *rows), tuple(notes))
        return board if data else _with_right_answers(board, entrants)

    def follow_sweep(self, jobs: Jobs, started: Sequence[tuple[Run, Task]]) -> None:
        """Evaluate a sweep's runs in the background, once the last has ended."""

        def work(task: Task) -> Scoreboard:
            for done, (_, training) in enumerate(started):
                task.report(f"Waiting for the sweep: {done} of {len(started)} runs have ended", done / len(started))
                while not training.ended.wait(0.2):
                    task.raise_if_cancelled()
            return self.evaluate_sweep([run for run, _ in started], task)

        jobs.submit(EvaluationJob(), work)

    def evaluate_sweep(self, runs: Sequence[Run], task: Task) -> Scoreboard:
        names = [self.entrants.name_of(run) for run in runs]
        if not any(names):
            raise LoadstoneError("No run of the sweep saved anything, so there is nothing to compare.")
        board = self.evaluate([*filter(None, names)], runs[0].model, None, "", task)
        return board.lacking([run.name for run, name in zip(runs, names, strict=True) if not name])

    def _unseen(self, entrants: list[Entrant], data: Dataset | None) -> tuple[list[Example], list[str]]:
        """An example that one of them trained on is left out for all, so that every row is of the same tokens."""
        examples, notes = (list(data.examples), list(data.notes)) if data else (self._held_out(entrants), [])
        if (total := len(examples)) > MOST_EXAMPLES:
            raise LoadstoneError(
                f"There are {total:,} examples, and an evaluation takes {MOST_EXAMPLES:,}. Give fewer."
            )
        seen_by, left_out = [], set[Example]()
        for entrant in entrants:
            seen = Seen(example for run in entrant.runs for example in self._learnt(run))
            if found := [example for example in examples if example in seen]:
                seen_by.append(entrant.name)
                left_out.update(found)
        if not (unseen := [example for example in examples if example not in left_out]):
            raise LoadstoneError(
                f"Every example is one that {format_names(seen_by)} trained on, so the loss would flatter. "
                "Give a file of new examples."
            )
        if seen_by:
            count = f"{total - len(unseen):,} of the {total:,} examples"
            notes.append(f"Left out of every row: {count}, which {format_names(seen_by)} trained on.")
        elif any(entrant.runs for entrant in entrants) and data:
            notes.append("None of these examples is one that the runs trained on.")
        return unseen, notes

    def _learnt(self, run: Run) -> tuple[Example, ...]:
        return (*self._runs.examples(run, "trained"), Example(run.source, text=run.system_prompt))

    def _held_out(self, entrants: list[Entrant]) -> list[Example]:
        examples: dict[object, Example] = {}
        for run in (entrant.runs[0] for entrant in entrants if entrant.runs):
            for example in self._runs.examples(run, "answered"):
                examples.setdefault(identity(example), example)
        if not examples:
            names = format_names([entrant.name for entrant in entrants])
            raise LoadstoneError(f"No run of {names} is kept here, so nothing is held out. Give a file of examples.")
        return [*examples.values()]

    def _own_model(self, entrants: list[Entrant]) -> str:
        for entrant in entrants:
            if entrant.prompt and (name := own_model(self._models, entrant.prompt)):
                return name
            if entrant.lora and entrant.runs and self._models.catalog.find(entrant.runs[0].model):
                return entrant.runs[0].model
        if current := self._models.current:
            return current.name
        raise LoadstoneError("Choose a model to evaluate on: none here is one that these were made for.")

    @contextmanager
    def _bare_model(
        self, name: str, entrants: list[Entrant], task: Task
    ) -> Iterator[tuple[Model, Callable[[str], None]]]:
        """The model with no LoRA, and what applies one. That is never done to the chat's copy."""
        models, loras = self._models, [entrant.lora for entrant in entrants if entrant.lora]
        if not loras and (resident := models.find(name)) and not resident.load_plan.options.get("lora"):
            with models.borrow(name, task) as model:
                yield model, lambda _: None
            return
        models.free_unused(task)
        task.report(f"Starting {name}")
        # Planned with a LoRA, as that may need another runtime, and all rows must be of the same one.
        context = models.context_beside(name, {"lora": loras[0] if loras else "", "lora_scale": 1}, task)
        plan = models.planner.prepare(context)
        adapters = {
            lora: prepare_adapter(replace(context, options={**context.options, "lora": lora}), plan.runtime_config)
            for lora in ("", *loras)
        }
        with models.trial(replace(plan, adapter=adapters[""]), task) as model:
            yield model, lambda lora: model.adapt(replace(plan, adapter=adapters[lora]))

    @staticmethod
    def _mix(entrant: Entrant) -> tuple[Part, ...]:
        return (Part(entrant.name),) if entrant.prompt else ()


class _Table:
    """Fills in rows. The first is the one that the others' changes are from."""

    def __init__(self, trials: Trials, samples: Samples) -> None:
        self._trials, self._plain = trials, list[float]()
        self._lengths = [sum(len(sample.scored) for sample in own) for own in samples]
        self.tokens = sum(self._lengths)

    def measure(self, row: Score, samples: Samples, mix: tuple[Part, ...] = ()) -> Score:
        longest, room = max(len(sample.tokens) for own in samples for sample in own), self._trials.context_length
        if longest >= room:
            return replace(row, problem=f"With an example it takes {longest:,} tokens, and the context holds {room:,}.")
        losses = self._trials.summed_losses(samples, mix, f"Measuring {row.name}")
        row = replace(row, loss=sum(losses) / self.tokens)
        if not self._plain:
            self._plain = losses
            return row
        change, standard_error = paired_change(losses, self._plain, self._lengths)
        return replace(row, change=change, standard_error=standard_error)


def _fitting(trials: Trials, examples: list[Example], room: int, notes: list[str]) -> tuple[list[Example], Samples]:
    """Those that have something to score, and fit beside the longest soft prompt."""
    kept, samples, unfit = [], [], []
    for example in examples:
        if (own := trials.samples(example)) and all(len(sample.tokens) < room for sample in own):
            kept.append(example)
            samples.append(own)
        else:
            unfit.append(example.where)
    why = f"a single token, or more than the {room:,} that the context has room for"
    if not kept:
        raise LoadstoneError(f"Each example has {why}. Give others, or load the model with a larger context_length.")
    if unfit:
        notes.append(f"Left out of every row, for having {why}: {format_names(unfit)}.")
    return kept, samples


def _system_prompts(given: str, entrants: list[Entrant]) -> dict[str, str]:
    """The baselines' texts, by their rows' names: the one that is given, and those that the runs stand in for."""
    labels = {given.strip(): "System prompt"} if given.strip() else {}
    for entrant in entrants:
        for run in entrant.runs[:1]:
            if run.system_prompt and run.system_prompt not in labels:
                label = _label(run)
                labels[run.system_prompt] = f"{label} ({entrant.name})" if label in labels.values() else label
    return {label: text for text, label in labels.items()}


def _with_right_answers(board: Scoreboard, entrants: list[Entrant]) -> Scoreboard:
    """For documents, what their runs counted when they ended, if they were all asked the same on this model."""
    runs = {one.name: one.runs[0] for one in entrants if one.runs and one.runs[0].method == "document"}
    if not runs:
        return board
    note = "A document's run is taught to reply in the text's own sentences, which the loss favours over other words."
    board, first = replace(board, notes=(*board.notes, note)), next(iter(runs.values()))
    recalls = {name: run.recall for name, run in runs.items() if run.recall and run.recall.contexts}
    asked = [recall.questions for recall in recalls.values()]
    if not asked or any(own != asked[0] for own in asked) or any(run.model != board.model for run in runs.values()):
        return board
    _, whole, *_, nothing = next(iter(recalls.values())).contexts
    results = {name: recall.contexts[0] for name, recall in recalls.items()}
    baselines = {"Nothing": nothing, _label(first): whole}
    rows = []
    for row in board.rows:
        result = (baselines if row.kind == "baseline" else results).get(row.name)
        rows.append(replace(row, right_answers=sum(result.right)) if result and not result.problem else row)
    return replace(board, rows=tuple(rows), questions=len(asked[0]))


def _label(run: Run) -> str:
    return f"The whole of {run.source}" if run.method == "document" else "System prompt"


def _row(entrant: Entrant, slots: int) -> Score:
    row = Score(entrant.name, entrant.kind, slots, bytes=entrant.size, may_have_seen_data=not entrant.is_history_known)
    if not entrant.runs:
        return row
    run = entrant.runs[0]
    return replace(row, training_seconds=run.seconds, options=run.options | {"learning_rate": run.learning_rate})
