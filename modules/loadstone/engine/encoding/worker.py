"""Opens an encoder and serves its parent's requests, which take turns a batch at a time."""

import os
import queue
import threading
from collections.abc import Generator
from dataclasses import replace

import numpy as np

from loadstone.engine.encoding.encoder import MOST_VALUES, Encoded, EncodeRequest, OpenEncoder, Tokens
from loadstone.engine.encoding.inputs import InputReader, batches
from loadstone.engine.encoding.pooling import Head
from loadstone.engine.events import Waiting
from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.engine.worker import Ready
from loadstone.errors import LoadstoneError, TooLargeError, WorkerError
from loadstone.formats.sentence_transformers import Recipe
from loadstone.process.child import Parent
from loadstone.process.heap import freeing_at_once
from loadstone.process.oom import explaining_oom
from loadstone.tasks import Report

Work = Generator[float, None, Encoded]  # yields the share that is done

_READ_AT_ONCE = 256  # inputs
_NO_TOKENIZER = TokenizerInfo({}, {}, frozenset(), None, adds_first_space=False, chat_template=None)


class Pipeline:
    def __init__(self, open_encoder: OpenEncoder, recipe: Recipe, report: Report) -> None:
        self._encoder, tokenizer = open_encoder(report)
        self._reader, self._head = InputReader(tokenizer, recipe, self._encoder.facts), Head(recipe)
        # Shows a model that cannot run before it is called loaded, and how long its vectors are.
        trial, _ = self._reader.read(
            EncodeRequest(["a"], "b" if recipe.task == "rerank" else None, truncate=True), 0, 1
        )
        self.facts = replace(self._encoder.facts, hidden_size=self._head(trial, self._encoder.run(trial)).shape[1])

    def work(self, request: EncodeRequest) -> Work:
        """All the inputs are read first, so that a bad one is refused before any is run."""
        facts, count = self.facts, len(request.inputs)
        width = 0 if request.only_count else facts.hidden_size
        if count * width > MOST_VALUES:
            raise TooLargeError(f"This has {count:,} inputs, and the most is {MOST_VALUES // width:,}. Split it up.")
        tokens, truncated = list[Tokens](), 0
        for start in range(0, count, _READ_AT_ONCE):
            if start:
                yield 0
            more, cut = self._reader.read(request, start, start + _READ_AT_ONCE)
            tokens += more
            truncated += cut
        lengths, values = [len(one.ids) for one in tokens], np.empty((count, width), np.float32)
        done, total = 0, sum(lengths)
        for numbers in batches(lengths, facts.step_tokens, facts.sequences, pads=self._encoder.pads) if width else ():
            if done:
                yield done / total
            batch = [tokens[number] for number in numbers]
            values[numbers] = self._head(batch, self._encoder.run(batch))
            done += sum(len(one.ids) for one in batch)
        if not np.isfinite(values).all():
            raise WorkerError("The model's numbers overflowed. Load it with the fp32 or the bf16 loader.")
        return Encoded(values, lengths, truncated)

    def run(self, request: EncodeRequest) -> Encoded:
        work = self.work(request)
        while isinstance(outcome := _advance(work), float):
            pass
        return outcome


@explaining_oom()
def serve_encoder(open_encoder: OpenEncoder, recipe: Recipe, parent: Parent) -> None:
    """Commands and answers are numbered, as in engine/worker.py. A text only asks for a sign of life."""
    with freeing_at_once(for_good=False):
        pipeline = Pipeline(open_encoder, recipe, parent.report)
    commands: queue.SimpleQueue[tuple[int, EncodeRequest | None]] = queue.SimpleQueue()

    def listen() -> None:
        while True:
            number, payload = parent.receive()
            if isinstance(payload, str):
                parent.send([(number, [])])
            else:
                commands.put((number, payload))

    threading.Thread(target=listen, daemon=True).start()
    parent.send(Ready(os.getpid(), pipeline.facts, _NO_TOKENIZER))
    running: dict[int, Work] = {}  # in the order of their turns
    while True:
        while not (running and commands.empty()):
            number, request = commands.get()
            if request is not None:
                running[number] = pipeline.work(request)
            elif running.pop(number, None):
                parent.send([(number, [])])
        work = running.pop(number := next(iter(running)))
        try:
            outcome = _advance(work)
        except LoadstoneError as error:
            parent.send([(number, error)])
            continue
        if isinstance(outcome, float):
            running[number] = work
        parent.send([(number, Waiting(0, outcome) if isinstance(outcome, float) else [outcome])])


def _advance(work: Work) -> float | Encoded:
    try:
        return float(next(work))
    except StopIteration as end:
        encoded: Encoded = end.value
        return encoded
