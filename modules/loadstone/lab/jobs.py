"""The lab as a whole: its parts, and its four jobs, which the page and the API queue and the commands run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import Prompter
from loadstone.jobs import Job, Jobs, Result
from loadstone.lab.calibrations import Calibration, Calibrations
from loadstone.lab.corpus import Corpus
from loadstone.lab.evaluation import Evaluation, Subject
from loadstone.lab.gguf_copies import is_float
from loadstone.lab.measurements import Measurement
from loadstone.lab.options import CALIBRATING, method_options, parse_options
from loadstone.lab.quantizing import PendingCopy, QuantizedCopy, Quantizer
from loadstone.lab.sources import already_quantized, context_for
from loadstone.lab.staging import clear_staging
from loadstone.lab.texts import Texts
from loadstone.lab.torch_copies import SearchResults
from loadstone.lab.windows import Windowing
from loadstone.models.manager import ModelManager
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.tasks import Task
from loadstone.units import format_names, format_number

_GGUF_TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M")
Options = Mapping[str, object]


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
        """`work` is given the job, and its notes to add to. Check its options first: a mistake should not queue."""
        job = LabJob[Result](title)

        def run(task: Task) -> Result:
            self._models.free_unused(task)
            return work(task, job.notes)

        self._jobs.submit(job, run)
        return job

    def start_quantizing(
        self, name: str, method: str, given: Options, corpus: Corpus, results: SearchResults | None = None
    ) -> LabJob[QuantizedCopy]:
        def work(task: Task, notes: list[str]) -> QuantizedCopy:
            notes += (copy := self.quantize(name, method, given, corpus, results, task)).summary
            return copy

        method_options(method, given)
        return self.start(f"Quantizing {name}", work)

    def start_calibrating(self, name: str, given: Options, corpus: Corpus) -> LabJob[Calibration]:
        def work(task: Task, notes: list[str]) -> Calibration:
            notes.append((calibration := self.calibrations.run(name, corpus, given, task)).summary)
            return calibration

        parse_options("Calibration", CALIBRATING, given)
        return self.start(f"Calibrating {name}", work)

    def start_measuring(
        self, subjects: Sequence[Subject], reference: str | None, corpus: Corpus, windowing: Windowing
    ) -> LabJob[list[Measurement]]:
        def work(task: Task, notes: list[str]) -> list[Measurement]:
            results = self.measure(subjects, Subject(reference) if reference else None, corpus, windowing, task)
            notes += [f"{format_number(len(results), 'measurement')} added.", *corpus.notes]
            return results

        return self.start(f"Measuring {format_names([*dict.fromkeys(one.model for one in subjects)], 3)}", work)

    def start_survey(
        self, name: str, corpus: Corpus, windowing: Windowing, thorough: bool
    ) -> LabJob[list[Measurement]]:
        def work(task: Task, notes: list[str]) -> list[Measurement]:
            notes += corpus.notes
            results = self.survey(name, corpus, windowing, thorough, task, notes)
            notes.insert(0, f"{name} and {len(results) - 1} copies were measured. The copies are in the Models tab.")
            return results

        return self.start(f"Comparing copies of {name}", work)

    def quantize(
        self, name: str, method: str, given: Options, corpus: Corpus | None, results: SearchResults | None, task: Task
    ) -> QuantizedCopy:
        return self.quantizer.make(self.quantizer.plan(name, method, given, task, corpus, results))

    def measure(
        self, subjects: Sequence[Subject], reference: Subject | None, corpus: Corpus, windowing: Windowing, task: Task
    ) -> list[Measurement]:
        text = self.texts.to_measure((reference or subjects[0]).model, corpus, windowing, task)
        return [*self.evaluation.run(subjects, reference, text, task)]

    def survey(
        self, name: str, corpus: Corpus, windowing: Windowing, thorough: bool, task: Task, notes: list[str]
    ) -> list[Measurement]:
        """Makes the usual copies of a model, and measures them against it. `thorough` adds the slow ones."""
        context = context_for(self._models, name, {}, task)
        if not is_float(context):
            raise already_quantized(context)
        pending: list[PendingCopy] = []

        def plan(method: str, **options: str) -> None:
            with _noting(method, task, notes):
                pending.append(self.quantizer.plan(name, method, options, task))

        for kind in _GGUF_TYPES:
            plan("gguf", type=kind)
        for method in ("8bit", "4bit", "gptq", "awq") if thorough else () if pending else ("8bit", "4bit"):
            plan(method)
        if not pending:
            raise LoadstoneError(f"No copy of {context.entry.name} can be made. {' '.join(notes)}")
        self.quantizer.check_disk(*pending)
        original = Subject(name, "auto")
        text = self.texts.to_measure(name, corpus, windowing, task)
        self.evaluation.check(original, text, task)
        title, copies, results = task.title, [], []
        for number, copy in enumerate(pending, 1):
            task.title = f"Making {copy.plan.label}, {number} of {len(pending)}"
            with _noting(copy.plan.label, task, notes):
                copies.append(Subject(self.quantizer.make(copy).entry.name, "auto"))
        task.title = f"Measuring 1 of {len(copies) + 1}"
        for number, measurement in enumerate(self.evaluation.run(copies, original, text, task), 2):
            task.title = f"Measuring {number} of {len(copies) + 1}" if number <= len(copies) + 1 else title
            results.append(measurement)
        return results


@contextmanager
def _noting(what: str, task: Task, notes: list[str]) -> Iterator[None]:
    """Turn an error into a note, so that one copy that cannot be made does not end the survey."""
    try:
        yield
    except LoadstoneError as error:
        task.raise_if_cancelled()
        if (note := f"{what} is left out. {error}") not in notes:
            notes.append(note)
