"""What can be found out about a soft prompt: inspect it, compare with and without it, and move it to another model."""

import time
from dataclasses import dataclass, field, replace
from functools import partial

from loadstone import __version__
from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.generation.prompts import Prompter
from loadstone.jobs import Job, Result
from loadstone.message import Message
from loadstone.models.manager import ModelManager
from loadstone.process.parent import run_job
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.mixing import Part
from loadstone.softprompts.soft_prompt import SoftPrompt
from loadstone.tasks import Task
from loadstone.training.data_files import bundled_questions
from loadstone.training.embeddings import TableSource, table_source
from loadstone.training.examples import Dataset, Example
from loadstone.training.geometry import Inspection, inspect, move_prompt_embeds
from loadstone.training.runs import RunStore
from loadstone.training.trials import Losses, Trials
from loadstone.units import format_number

_HELD_OUT_UNITS = {"examples": "example", "text": "passage", "system prompt": "sampled answer", "document": "question"}
_COMPARED_TOKENS = 96
_SAMPLED_REPLIES, _SAMPLED_TOKENS = 12, 32
_LEAST_EFFECT = 0.02  # nats a token. A share of less would be noise


@dataclass
class Comparison:
    """Replies and losses without a soft prompt and with it. It is filled in as it is made, so it can be watched."""

    question: str
    seed: int
    replies: list[str] = field(default_factory=lambda: ["", ""])  # without, with
    losses: Losses | None = None
    measured_on: str = ""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Move:
    """A soft prompt that was moved to another model, and how much of its effect survived."""

    name: str
    shared_tokens: int
    before: Losses  # of the same replies, on each model
    after: Losses

    @property
    def survived(self) -> float | None:
        return self.after.gain / self.before.gain if self.before.gain > _LEAST_EFFECT * self.before.tokens else None

    @property
    def outcome(self) -> str:
        if self.survived is None:
            return "It had too little effect on its own model to tell how much survived."
        gains = (
            f"It makes them likelier by {self.before.gain:.0f} nats on its own model, and by {self.after.gain:.0f} on "
            "this one."
        )
        share = f"{self.survived:.0%}" if self.survived > 0 else "none"
        return f"On {_SAMPLED_REPLIES} replies that were written with it, {share} of its effect survived. {gains}"


class WorkbenchJob(Job[Result]):
    """It is short and someone is watching it, so it does not queue behind a training run."""


class Workbench:
    def __init__(self, models: ModelManager, library: SoftPromptLibrary, prompter: Prompter, runs: RunStore) -> None:
        self._models, self._library, self._prompter, self._runs = models, library, prompter, runs

    def inspect(self, name: str, model: str, task: Task) -> Inspection:
        return run_job(partial(inspect, self._library.get(name), self._table(model, task)), "inspection", task)

    def compare(self, part: Part, model_name: str, data: Dataset | None, result: Comparison, task: Task) -> None:
        """With no `data`, the loss is measured on what its training held out, while that is kept."""
        prompt = self._library.get(part.name)
        if data:
            measured_on = f"{format_number(len(data.examples), 'example')} of {data.name}"
        elif data := self._held_out(prompt):
            measured_on = data.name
        elif not result.question:
            raise LoadstoneError(f"{_why_nothing_is_held_out(prompt)} Give a message to try it on, or a data file.")
        with self._models.borrow(model_name, task) as model:
            trials = Trials(model, self._prompter, task)
            trials.slots((part,))  # one that does not fit is refused before the first reply
            result.notes += self._prompter.warnings(model, (part,))
            for index, own in enumerate(((), (part,)) if result.question else ()):
                task.report(f"Writing {'with' if index else 'without'} it")
                show = partial(result.replies.__setitem__, index)
                chat = model.tokenizer.chat_template is not None or prompt.provenance.get("method", "text") != "text"
                text, ended = trials.reply(result.question, own, result.seed, _COMPARED_TOKENS, chat=chat, on_text=show)
                show(text + ("" if ended else "…"))
            if data:
                result.measured_on, result.losses = measured_on, trials.losses(data.examples, (part,))
                result.notes += [*data.notes, *result.losses.notes]
            else:
                result.notes.append(f"{_why_nothing_is_held_out(prompt)} Give a file to measure the loss on.")

    def move(self, name: str, origin: str, destination: str, new_name: str, task: Task) -> Move:
        prompt, sources = self._library.get(name), [self._table(model, task) for model in (origin, destination)]
        origin, destination = (source.model for source in sources)
        if origin == destination:
            raise LoadstoneError(f"It is to move from {origin} to the same model. Choose another.")
        new_name = self._library.check_free(
            new_name or f"{name}-{destination.rpartition('/')[2].removesuffix('.gguf')}"
        )
        prompt_embeds, shared = run_job(partial(move_prompt_embeds, prompt, sources[0], sources[1]), "move", task)
        with self._models.borrow(origin, task) as model:
            trials, examples = Trials(model, self._prompter, task), []
            own = (Part(name),)
            questions = bundled_questions().examples
            for seed, question in enumerate(questions[:: len(questions) // _SAMPLED_REPLIES][:_SAMPLED_REPLIES]):
                task.report(f"Sampling what it does on {origin}", seed / _SAMPLED_REPLIES)
                text, ended = trials.reply(question.turns[0].content, own, seed, _SAMPLED_TOKENS)
                examples.append(Example(question.where, (*question.turns, Message("assistant", text)), "", not ended))
            before = trials.losses(examples, own)
        with self._models.borrow(destination, task) as model:
            move = Move(new_name, shared, before, Trials(model, self._prompter, task).losses(examples, prompt_embeds))
        provenance = {
            "made_by": f"Loadstone {__version__}",
            "date": time.strftime("%Y-%m-%d"),
            "method": "moved",
            "from": name,
            "from_model": origin,
            "from_run": prompt.provenance.get("run"),
            "shared_tokens": shared,
            "effect_survived": move.survived,
        }
        about = f"{name}, moved from {origin}, as a starting point for training."
        moved = SoftPrompt(new_name, prompt_embeds, new_name, prompt.author, about, (destination,), provenance)
        return replace(move, name=self._library.add(moved))

    def own_model(self, prompt: SoftPrompt) -> str | None:
        return own_model(self._models, prompt)

    def _table(self, model: str, task: Task) -> TableSource:
        return table_source(self._models.context_beside(model, {}, task))

    def _held_out(self, prompt: SoftPrompt) -> Dataset | None:
        try:
            run = self._runs.get(run_id) if (run_id := run_id_of(prompt)) else None
        except NotFoundError:
            run = None
        if run is None:
            return None
        examples = self._runs.examples(run, "answered")
        name = f"{format_number(len(examples), _HELD_OUT_UNITS[run.method])} that its training held out"
        return Dataset(name, run.method, examples)


def own_model(models: ModelManager, prompt: SoftPrompt) -> str | None:
    """A model in the catalog that it was made for: the current one if it is, else the very one that it names."""
    names = [entry.name for entry in models.catalog.scan() if entry.is_local_and_usable]
    alike = [name for name in names if prompt.base_models and not prompt.warning(name)]
    current = model.name if (model := models.current) else None
    return min(alike, key=lambda name: (name != current, name not in prompt.base_models), default=None)


def run_id_of(prompt: SoftPrompt) -> str:
    """The id of the run that trained it, or that trained what it was moved from."""
    return str(prompt.provenance.get("run") or prompt.provenance.get("from_run") or "")


def _why_nothing_is_held_out(prompt: SoftPrompt) -> str:
    if run_id_of(prompt):
        return f"The run that trained {prompt.name} is no longer kept here, and its held-out examples went with it."
    return f"{prompt.name} was not trained here, so it has no held-out examples."
