"""The lab as a whole: its parts, how its jobs start, and the survey that makes and measures a model's copies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import Prompter
from loadstone.jobs import Job, Jobs, Result
from loadstone.lab.calibrations import Calibrations
from loadstone.lab.corpus import Corpus
from loadstone.lab.evaluation import Evaluation, Subject
from loadstone.lab.gguf_copies import is_float
from loadstone.lab.measurements import Measurement
from loadstone.lab.quantizing import Order, Quantizer
from loadstone.lab.sources import already_quantized, context_for
from loadstone.lab.staging import clear_staging
from loadstone.lab.texts import Texts
from loadstone.lab.windows import Windowing
from loadstone.models.manager import ModelManager
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.tasks import Task

_GGUF_TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M")


class LabJob(Job[Result]):
    queue = "machine"  # other work would spoil its timings

    def __init__(self, title: str) -> None:
        super().__init__(title)
        self.notes: list[str] = []  # for the user, even if it fails. Once it is done, the first sums it up


class Lab:
    def __init__(
        self, settings: Settings, models: ModelManager, soft_prompts: SoftPromptLibrary, prompter: Prompter, jobs: Jobs
    ) -> None:
        self.texts = Texts(models, prompter)
        self.quantizer = Quantizer(models, self.texts)
        self.calibrations = Calibrations(settings, models, self.texts)
        self.evaluation = Evaluation(settings, models, soft_prompts, prompter)
        self._models, self._jobs = models, jobs
        for home in (*settings.model_dirs, self.calibrations.home):
            clear_staging(home)

    def start(self, title: str, work: Callable[[Task, list[str]], Result]) -> LabJob[Result]:
        """`work` is given the job, and its notes to add to."""
        job = LabJob[Result](title)

        def run(task: Task) -> Result:
            self._models.free_unused(task)
            return work(task, job.notes)

        self._jobs.submit(job, run)
        return job

    def survey(
        self, name: str, corpus: Corpus, windowing: Windowing, thorough: bool, task: Task, notes: list[str]
    ) -> Iterator[Measurement]:
        """Makes the usual copies of a model, and measures them against it. `thorough` adds the slow ones."""
        context = context_for(self._models, name, {}, task)
        if not is_float(context):
            raise already_quantized(context)
        orders = self._orders(name, [("gguf", {"type": kind}) for kind in _GGUF_TYPES], task, notes)
        others = ["8bit", "4bit"] if thorough or not orders else []
        if thorough:
            others += ["gptq", "awq"]
        orders += self._orders(name, [(method, {}) for method in others], task, notes)
        if not orders:
            raise LoadstoneError(f"No copy of {context.entry.name} can be made. {' '.join(notes)}")
        self.quantizer.check_disk(*orders)
        original = Subject(name, "auto")
        text = self.texts.to_measure(name, corpus, windowing, task)
        self.evaluation.check(original, text, task)
        title, copies = task.title, []
        for number, order in enumerate(orders, 1):
            task.title = f"Making {order.plan.label}, {number} of {len(orders)}"
            with self._noting(order.plan.label, task, notes):
                copies.append(Subject(self.quantizer.make(order).entry.name, "auto"))
        task.title = f"Measuring 1 of {len(copies) + 1}"
        for number, measurement in enumerate(self.evaluation.run(copies, original, text, task), 2):
            task.title = f"Measuring {number} of {len(copies) + 1}" if number <= len(copies) + 1 else title
            yield measurement

    def _orders(self, name: str, wanted: list[tuple[str, dict[str, str]]], task: Task, notes: list[str]) -> list[Order]:
        orders = []
        for method, options in wanted:
            with self._noting(method, task, notes):
                orders.append(self.quantizer.order(name, method, options, task))
        return orders

    @staticmethod
    @contextmanager
    def _noting(what: str, task: Task, notes: list[str]) -> Iterator[None]:
        """Turn an error into a note, so that one copy that cannot be made does not end the survey."""
        try:
            yield
        except LoadstoneError as error:
            task.raise_if_cancelled()
            if (note := f"{what} is left out. {error}") not in notes:
                notes.append(note)
