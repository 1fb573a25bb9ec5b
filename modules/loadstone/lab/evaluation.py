"""Measures models one after another, each in a worker of its own."""

import hashlib
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from loadstone.bench import Bench, Sizes
from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import Prompter
from loadstone.hardware import detect_gpus, peak_memory
from loadstone.lab.measurements import CHAT_CONTEXT, Measurement, Measurements, title_of
from loadstone.lab.scoring import KEPT_TYPE, ReferenceLogprobs, Scores, score_window
from loadstone.lab.staging import free_disk
from loadstone.lab.windows import Text, Windowing, Windows, cut_text, spells_alike
from loadstone.models.loaders.auto import AUTO
from loadstone.models.loaders.base import LoadContext, Loader
from loadstone.models.loaders.gguf_source import tokenizer_source
from loadstone.models.local import LocalModel
from loadstone.models.manager import ModelManager
from loadstone.models.memory.cache import cache_growth
from loadstone.models.usage import measure_usage
from loadstone.process.parent import run_job
from loadstone.process.scratch import Scratch, new_scratch
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.mixing import Part
from loadstone.tasks import Task, with_time_left
from loadstone.units import format_bytes, local_time

_SHORTEST_CONTEXT = 128  # so that the speeds can be measured
_SPEED_ROUNDS, _PROMPT_TOKENS, _REPLY_TOKENS = 3, 256, 32


@dataclass(frozen=True)
class Subject:
    """A model to measure, and how to run it."""

    model: str
    loader: str | None = None  # None: the one that it was last loaded with
    soft_prompt: str = ""
    options: Mapping[str, object] = field(default_factory=dict)  # over the remembered ones


@dataclass(frozen=True)
class _Checked:
    loader: Loader
    context: LoadContext
    soft_prompt: str
    options: str
    windows: Windows

    @property
    def title(self) -> str:
        return title_of(self.context.entry.name, self.loader.name, self.soft_prompt, self.options)


class Evaluation:
    def __init__(
        self, settings: Settings, models: ModelManager, soft_prompts: SoftPromptLibrary, prompter: Prompter
    ) -> None:
        self.measurements = Measurements(settings.data_dir / "lab" / "measurements")
        self._home = settings.offload_home("")
        self._models, self._soft_prompts, self._prompter = models, soft_prompts, prompter

    def run(
        self, subjects: Sequence[Subject], reference: Subject | None, text: Text, task: Task
    ) -> Iterator[Measurement]:
        """Measure the reference, then each subject, storing results as they come. All are checked before any runs."""
        task.report("Checking the models and the text")
        first = self._checked(reference, text, None, task) if reference else None
        others = [self._checked(one, text, first, task) for one in subjects]
        others = list({one.title: one for one in others if not (first and one.title == first.title)}.values())
        with closing(Scratch(folder := new_scratch(self._home))):
            vocab_size = 0
            if first:
                self._check_disk(first, text.windowing)
                measurement, vocab_size = self._measure(first, text, task, folder, None, 0)
                yield measurement
            for one in others:
                yield self._measure(one, text, task, folder if first else None, first, vocab_size)[0]

    def check(self, reference: Subject, text: Text, task: Task) -> None:
        """Refuse now a reference or a text that `run` would refuse, for a job that has other long work to do first."""
        self._check_disk(self._checked(reference, text, None, task), text.windowing)

    def _checked(self, subject: Subject, text: Text, reference: _Checked | None, task: Task) -> _Checked:
        models, entry = self._models, self._models.catalog.get(subject.model)
        if entry.kind == "remote":
            raise LoadstoneError(f"{entry.name} is on another server, which gives no logits. Choose a local model.")
        prompt = self._soft_prompts.get(subject.soft_prompt) if subject.soft_prompt else None
        if prompt and prompt.is_shallow and entry.shape.hidden_size:  # others are checked once the model has loaded
            prompt.check_fits(entry.name, entry.shape.hidden_size)
        length = text.windowing.window + (prompt.positions if prompt else 0)
        if entry.context_length and length > entry.context_length:
            raise LoadstoneError(
                f"A window takes {length:,} tokens, and {entry.name} was made for {entry.context_length:,}. "
                "Choose a smaller window."
            )
        # The same context for all, or their memory could not be compared.
        context_length = min(max(length, _SHORTEST_CONTEXT), entry.context_length or 2**31)
        given = {"context_length": context_length, **subject.options}
        loader, options, _ = models.planner.choose(entry, subject.loader, given)
        if loader is AUTO and entry.kind == "float" and "precision" not in options:
            given["precision"] = options["precision"] = "keep"  # a copy that was rounded to fit is another model
        models.preview(entry.name, loader.name, given)
        context = models.planner.context(entry, loader, options, models.residents, task, replacing=False)
        source = tokenizer_source(context)
        if reference is None:
            windows = run_job(partial(cut_text, source, text), "tokenizer", task)
        elif run_job(
            partial(spells_alike, source, reference.windows, entry.shape.vocab_size or 2**31), "tokenizer", task
        ):
            windows = reference.windows
        else:
            raise LoadstoneError(
                f"{entry.name} and {reference.context.entry.name} have different vocabularies, so their "
                "predictions cannot be compared. Choose the model that it was made from as the reference, or none."
            )
        chosen = " ".join(f"{name}={options[name]}" for name in sorted(subject.options) if name in options)
        return _Checked(loader, context, prompt.name if prompt else "", chosen, windows)

    def _check_disk(self, reference: _Checked, windowing: Windowing) -> None:
        positions = len(reference.windows.tokens) * (windowing.window - 1 - windowing.skip)
        needed = positions * reference.context.entry.shape.vocab_size * KEPT_TYPE.itemsize
        if needed > (free := free_disk(self._home)):
            raise LoadstoneError(
                f"The reference's predictions need {format_bytes(needed)} of disk space, and {self._home} has "
                f"{format_bytes(free)} to spare. Score fewer windows, or choose another --disk-cache-dir."
            )

    def _measure(
        self, one: _Checked, text: Text, task: Task, folder: Path | None, reference: _Checked | None, vocab_size: int
    ) -> tuple[Measurement, int]:
        """Load, time and score one model. Returns its measurement and its vocabulary's size."""
        load_plan, windowing, scores = self._models.planner.prepare(one.context), text.windowing, list[Scores]()
        started = time.perf_counter()
        with self._models.trial(load_plan, task) as model:
            assert isinstance(model, LocalModel)
            load_seconds, facts = time.perf_counter() - started, model.runtime
            prompt_embeds = self._prompter.prompt_embeds(model, (Part(one.soft_prompt),) if one.soft_prompt else ())
            task.report(f"Timing {one.title}")
            sizes = Sizes(
                min(_PROMPT_TOKENS, facts.context_length // 2), min(_REPLY_TOKENS, facts.context_length // 2), 1
            )
            speeds = [Bench(model, self._prompter, sizes, task).speeds() for _ in range(_SPEED_ROUNDS)]
            # Before the scoring, whose logits no reply needs.
            ram, used = sum(map(peak_memory, model.pids)), measure_usage(model, detect_gpus(), ())
            report = with_time_left(task.report, f"Scoring {one.title}")
            for number, tokens in enumerate(one.windows.tokens):
                task.raise_if_cancelled()
                report("", number / len(one.windows.tokens))
                kept = None
                if folder:
                    kept = ReferenceLogprobs(folder / str(number), vocab_size or facts.vocab_size, not reference)
                scores.append(model.call_runtime(partial(score_window, tokens, windowing.skip, prompt_embeds, kept)))
        losses = [loss for window in scores for loss in window.losses]
        perplexity = math.exp(min(statistics.fmean(losses), 700))
        replies = [reply for _, reply in speeds if reply]
        gpu_bytes = sum(size for place, size in used.items() if isinstance(place, int))
        cache, entry = sum(share.cache for share in load_plan.memory.shares), one.context.entry
        growth = cache_growth(
            entry.cache, facts.context_length, min(CHAT_CONTEXT, entry.context_length or CHAT_CONTEXT)
        )
        measurement = Measurement(
            model=load_plan.model_name,
            loader=load_plan.loader,
            soft_prompt=one.soft_prompt,
            route=" ".join([f"{load_plan.summary}.", *model.notes]),
            device=facts.device,
            text=text.name,
            text_digest=hashlib.sha256(text.content.encode()).hexdigest()[:16],
            text_tokens=one.windows.text_tokens,
            window=windowing.window,
            windows=len(scores),
            skip=windowing.skip,
            perplexity=perplexity,
            perplexity_error=perplexity * statistics.stdev(losses) / math.sqrt(len(losses)),
            reference=reference.title if reference else None,
            mean_kl=max(0, statistics.fmean(kl for part in scores for kl in part.divergences)) if reference else None,
            top_agreement=statistics.fmean(same for part in scores for same in part.agreements) if reference else None,
            prompt_tokens_per_second=statistics.median(prompt for prompt, _ in speeds),
            reply_tokens_per_second=statistics.median(replies) if replies else None,
            load_seconds=load_seconds,
            peak_ram_bytes=ram,
            gpu_bytes=gpu_bytes,
            chat_bytes=(gpu_bytes or ram) + int(cache * growth),
            options=one.options,
            file_bytes=_file_bytes(one.context, load_plan.runtime_config),
            measured=local_time(),
        )
        self.measurements.add(measurement)
        return measurement, facts.vocab_size


def _file_bytes(context: LoadContext, runtime_config: object) -> int:
    """Of the weights that are run: a repacked copy may be rounded, and smaller than its source."""
    if isinstance(runtime_config, LlamaCppConfig) and runtime_config.path != context.entry.path:
        return runtime_config.path.stat().st_size
    return context.entry.size
