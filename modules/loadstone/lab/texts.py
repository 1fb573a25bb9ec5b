"""From a corpus to calibration samples, or to a text to measure on."""

import json
import random
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.files import written_aside
from loadstone.generation.learning.chat_format import learn
from loadstone.generation.prompts import Prompter
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.generation.templates import Template, render_chat
from loadstone.lab.corpus import Corpus, Document
from loadstone.lab.options import LabOptions
from loadstone.lab.own_text import AT_ONCE, LONGEST_PASSAGE, write_passages
from loadstone.lab.sources import context_for
from loadstone.lab.windows import Text, Windowing, windows_of
from loadstone.models.loaders.base import LoadContext
from loadstone.models.loaders.gguf_source import tokenizer_source
from loadstone.models.loaders.repack_cache import source_identity
from loadstone.models.manager import ModelManager
from loadstone.process.parent import run_job
from loadstone.runtimes.configs import TokenizerSource
from loadstone.runtimes.opening import open_tokenizer
from loadstone.settings import Limits
from loadstone.tasks import Report, Task

_CHARACTERS_TO_DRAW_FROM = 64  # for each token that is wanted
_SEED_FOR_MEASURING = 2**32  # no calibration has it, so nothing is measured on the text that it was fitted to


@dataclass(frozen=True)
class Draw:
    """Which calibration samples to draw from a corpus."""

    corpus: Corpus
    samples: int
    length: int
    seed: int

    @property
    def record(self) -> dict[str, Any]:
        named = {"text": self.corpus.name, "digest": self.corpus.digest}
        return named | {"samples": self.samples, "length": self.length, "seed": self.seed}


def plan_draw(context: LoadContext, corpus: Corpus, options: Mapping[str, Any]) -> Draw:
    samples, length = (128, 512) if context.hardware.torch_gpus and context.device != "cpu" else (32, 256)
    longest = context.entry.context_length or 2**31
    if (length := options.get("length", min(length, longest))) > longest:
        raise LoadstoneError(
            f"{context.entry.name} was made for {longest:,} tokens. Lower length, which is {length:,}."
        )
    return Draw(corpus, options.get("samples", samples), length, options.get("seed", LabOptions.seed))


class Texts:
    def __init__(self, models: ModelManager, prompter: Prompter) -> None:
        self._models, self._prompter = models, prompter

    def samples(self, context: LoadContext, draw: Draw) -> list[list[int]]:
        documents = self._documents(context, draw.corpus, draw.samples * draw.length, draw.seed)
        work = partial(_cut, tokenizer_source(context), documents, draw, context.settings.limits)
        return run_job(work, "tokenizer", context.task)

    def to_measure(self, model: str, corpus: Corpus, windowing: Windowing, task: Task) -> Text:
        """The text to score models on. If the corpus is empty, `model` writes it."""
        documents, name = corpus.documents, corpus.name
        if not documents:
            context = context_for(self._models, model, {}, task)
            documents = self._documents(context, corpus, windowing.window * windowing.windows, _SEED_FOR_MEASURING)
            name = name if corpus.data_set else f"text that {context.entry.name} wrote"
        parts = (one if isinstance(one, str) else "\n".join(turn.content for turn in one) for one in documents)
        return Text(name, "\n\n".join(parts), windowing)

    def _documents(self, context: LoadContext, corpus: Corpus, tokens: int, seed: int) -> tuple[Document, ...]:
        if corpus.data_set:
            if find_spec("datasets") is None:
                context.require("gptqmodel")  # which brings it
            reading = partial(corpus.data_set.read, tokens * _CHARACTERS_TO_DRAW_FROM)
            return tuple(run_job(reading, "data set", context.task, online=not corpus.data_set.copy))
        return corpus.documents or tuple(self._written(context, tokens, seed))

    def _written(self, context: LoadContext, tokens: int, seed: int) -> list[str]:
        """The model's own text. It is cached, so that all its copies are made from, and measured on, the same."""
        entry, models = context.entry, self._models
        path = context.settings.cache_dir / "own-text" / f"{source_identity(list(entry.files), tokens, seed)}.json"
        with suppress(OSError, ValueError):
            return list(json.loads(path.read_bytes()))
        length = min(AT_ONCE * 2 * LONGEST_PASSAGE, entry.context_length or 2**31)
        options = {"device": context.device, "threads": context.threads, "context_length": length}
        beside = context_for(models, entry.name, options, context.task)
        with models.trial(models.planner.prepare(beside), context.task) as model:
            passages = write_passages(model, self._prompter, tokens + LONGEST_PASSAGE // 4, seed, context.task)
        with suppress(OSError), written_aside(path) as aside:
            aside.write_text(json.dumps(passages), encoding="ascii")
        return passages


def _cut(
    source: TokenizerSource, documents: Sequence[Document], draw: Draw, limits: Limits, report: Report
) -> list[list[int]]:
    """Token samples from all over the text. None overlaps another."""
    report("Choosing the samples", None)
    tokenizer, chance = open_tokenizer(source), random.Random(draw.seed)
    with closing(TemplateSandbox(limits)) as sandbox:
        template = Template(sandbox, tokenizer.facts)
        if not all(isinstance(one, str) for one in documents):
            template = learn(template).template
        text = "\n\n".join(one if isinstance(one, str) else render_chat(template, one) for one in documents)
    block = draw.length * _CHARACTERS_TO_DRAW_FROM
    if len(starts := range(0, len(text) - block + 1, block)) > draw.samples:  # not all of it need be tokenized
        text = "\n\n".join(text[at : at + block] for at in chance.sample(starts, draw.samples))
    tokens = tokenizer.encode(text)
    windows = windows_of(tokens, draw.length, tokenizer.facts.automatic_bos)
    if len(windows) < draw.samples:
        other = f"set samples to {len(windows)}" if windows else "lower length"
        raise LoadstoneError(
            f"There are {len(tokens):,} tokens in {draw.corpus.name}, and {draw.samples:,} samples of {draw.length:,} "
            f"take {draw.samples * draw.length:,}. Give more text, or {other}."
        )
    return chance.sample(windows, draw.samples)
