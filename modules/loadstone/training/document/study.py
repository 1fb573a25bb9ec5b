"""What a document's run does on the chat's own loader: the questions before training, and the examination after."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import Prompter
from loadstone.models.manager import ModelManager
from loadstone.softprompts.mixing import Part
from loadstone.tasks import Task
from loadstone.training.document.asking import Asker
from loadstone.training.document.examination import with_baselines, with_trained
from loadstone.training.document.questions import HELD_OUT, Quiz, make_quiz
from loadstone.training.document.recall import Recall
from loadstone.training.document.text import Document
from loadstone.training.runs import Run


@dataclass(frozen=True)
class Study:
    models: ModelManager
    prompter: Prompter

    def quiz(self, run: Run, document: Document, task: Task) -> Quiz:
        with self.models.borrow(run.model, task) as model:
            runtime, slots = model.runtime, run.options.get("vectors", 0)
            if run.kind == "deep" and not runtime.kv_shape:
                raise LoadstoneError(
                    f"{model.name} cannot take a deep prefix. {runtime.why_no_prefix} A LoRA may work."
                )
            if slots >= runtime.context_length:
                raise LoadstoneError(
                    f"{slots:,} vectors fill the context of {model.name} ({runtime.context_length:,} tokens). Use "
                    "fewer, or load the model with a larger context_length."
                )
            asker, count = Asker(model, self.prompter, task), run.options.get("held_out", HELD_OUT)
            quiz = make_quiz(asker, document, count, run.split_seed)
        run.recall = Recall(quiz.judged, [])
        if not quiz.judged:
            run.notes.append(f"{run.model} could answer none of its own questions, so its recall is not measured.")
        return quiz

    def examine(self, run: Run, task: Task) -> None:
        if not (run.recall and (questions := run.recall.questions)):
            return
        baselines = partial(with_baselines, questions=questions, text=run.system_prompt)
        if run.kind == "lora":
            with self._with_lora(run.model, run.saved_as, task) as asker:
                own = with_trained(asker, questions, "The LoRA", None)
            with self._with_lora(run.model, "", task) as asker:
                others = baselines(asker, slots=0)
        else:
            with self.models.borrow(run.model, task) as model:
                asker, label = (
                    Asker(model, self.prompter, task),
                    "The prefix" if run.kind == "deep" else "The soft prompt",
                )
                own = with_trained(asker, questions, label, self.prompter.prompt_embeds(model, (Part(run.saved_as),)))
                others = baselines(asker, slots=run.options["vectors"])
        run.recall = Recall(questions, [own, *others])

    @contextmanager
    def _with_lora(self, name: str, lora: str, task: Task) -> Iterator[Asker]:
        """A copy of the model, so that the chat's keeps its own LoRA."""
        context = self.models.context_beside(name, {"lora": lora}, task)
        with self.models.trial(self.models.planner.prepare(context), task) as model:
            yield Asker(model, self.prompter, task)
