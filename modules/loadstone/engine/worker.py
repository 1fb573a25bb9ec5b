"""The inside of a model's process: opens the model, then serves its parent's commands."""

import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from loadstone.engine.disk.store import DiskCache, PrefixStore
from loadstone.engine.events import End, Event, Failure
from loadstone.engine.kept_prefixes import BehindKnownPrefix, SentPrefixes
from loadstone.engine.outbox import Outbox
from loadstone.engine.prefix_cache import PrefixCache
from loadstone.engine.request import Request
from loadstone.engine.runtime import Adapter, Attending, OpenRuntime, Runtime, RuntimeFacts, Seeing, Swapping, Threaded
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculative.draft_model import DraftModel, open_draft_model
from loadstone.engine.speculative.earlier_texts import EarlierTexts
from loadstone.engine.speculative.proposer import Proposer
from loadstone.engine.tokenizers.base import Tokenizer, TokenizerInfo
from loadstone.engine.tuning.attention import AttentionChoice
from loadstone.engine.tuning.measured import Measured
from loadstone.engine.tuning.tuner import Tuner
from loadstone.errors import LoadstoneError
from loadstone.message import Image
from loadstone.process.child import Parent
from loadstone.process.heap import freeing_at_once
from loadstone.process.oom import explaining_oom

# A text is saved once the worker has been idle for this long, but only if it has grown much: disks wear out.
_IDLE_SECONDS, _NEW_WHEN_IDLE = 30, 1 / 4
_SAVING_SECONDS, _NEW_WHEN_LEAVING = 3, 1 / 32  # a switch waits about that long, at the most


@dataclass(frozen=True)
class Ready:
    pid: int
    runtime: RuntimeFacts
    tokenizer: TokenizerInfo


@dataclass(frozen=True)
class Tuning:
    """What makes replies faster, and leaves them as they are."""

    speculation: bool = True
    swap_bytes: int = 0
    disk_cache: DiskCache | None = None
    may_use_fewer_threads: bool = False
    measurements: Path | None = None  # the folder in which they are remembered
    attention: AttentionChoice | None = None  # if the runtime is an `Attending`, with room for a trial
    subject: str = ""  # changes with anything that changes the model's speed


@dataclass(frozen=True)
class Save:
    """The worker is about to be ended. It stops what runs, and saves what it has read."""


@dataclass(frozen=True)
class Adapt:
    adapter: Adapter | None


@dataclass(frozen=True)
class LayOut:
    image: Image
    mark: str


@dataclass(frozen=True)
class RuntimeCall:
    """Work on the runtime itself, for a model that answers no one else. It must leave every sequence empty."""

    work: Callable[[Runtime], object]


# Commands arrive as (request number, payload), and answers leave as lists of those. A text is answered with its
# tokens, tokens with their pieces, a LayOut with the picture's layout, a Request with its events, an Adapt or a Save
# with an empty list, and a RuntimeCall with a list of its result. None cancels.
Command = tuple[int, Request | Adapt | Save | RuntimeCall | None]


@explaining_oom()
def serve(
    open_model: OpenRuntime,
    open_draft: OpenRuntime | None,
    tuning: Tuning,
    adapter: Adapter | None,
    scratch: Path | None,
    parent: Parent,
) -> None:
    parent.remove_when_orphaned(scratch)
    with freeing_at_once(for_good=scratch is not None):
        runtime, tokenizer = open_model(parent.report)
        draft_model = open_draft_model(open_draft, runtime, tokenizer, parent.report) if open_draft else None
    runtime.set_adapter(adapter)
    sequences, outbox = dict[int, Sequence](), Outbox(parent.send)
    commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
    store = None
    if tuning.disk_cache and runtime.facts.swaps:
        store = PrefixStore(tuning.disk_cache, cast(Swapping, runtime), runtime.facts.build)
        store.use_adapter(adapter)
    scheduler = _scheduler(runtime, draft_model, tuning, store, lambda: not commands.empty())
    threading.Thread(target=_sort_commands, args=(parent, runtime, tokenizer, commands.put), daemon=True).start()
    parent.send(Ready(os.getpid(), runtime.facts, tokenizer.facts))

    def emit(number: int, event: Event) -> None:
        if isinstance(event, End | Failure):
            del sequences[number]
        outbox.add(number, event)

    def stop_and_save() -> None:
        for sequence in list(sequences.values()):
            scheduler.cancel(sequence)
        deadline = time.monotonic() + _SAVING_SECONDS
        for _ in scheduler.saving(_NEW_WHEN_LEAVING):
            if time.monotonic() > deadline:
                break

    def next_command() -> Command:
        try:
            return commands.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            for _ in scheduler.saving(_NEW_WHEN_IDLE):
                if not commands.empty():
                    break
            if tuning.attention and commands.empty():
                tuning.attention.measure_if_due(cast(Attending, runtime), lambda: not commands.empty())
            return commands.get()

    while True:
        outbox.after_step()
        if scheduler.busy and commands.empty():
            scheduler.step()
            continue
        number, request = next_command()
        if isinstance(request, Adapt):
            stop_and_save()  # only those run whose cancel is still on its way, and those that read ahead
            try:
                runtime.set_adapter(request.adapter)
            except LoadstoneError as error:
                parent.send([(number, error)])
                continue
            scheduler.forget()
            if store:
                store.use_adapter(request.adapter)
            parent.send([(number, [])])
        elif isinstance(request, Save):
            stop_and_save()
            parent.send([(number, [])])
        elif isinstance(request, RuntimeCall):
            scheduler.forget()
            parent.send([(number, [request.work(runtime)])])
        elif request is not None:
            sequences[number] = Sequence(request, tokenizer, runtime.facts.context_length, partial(emit, number))
            scheduler.add(sequences[number])
        elif number in sequences:
            scheduler.cancel(sequences[number])


def _scheduler(
    runtime: Runtime, draft_model: DraftModel | None, tuning: Tuning, store: PrefixStore | None,
    is_wanted_back: Callable[[], bool],
) -> Scheduler:  # fmt: skip
    def use_threads(count: int) -> None:
        for one in (runtime, draft_model.runtime) if draft_model else (runtime,):
            cast(Threaded, one).use_threads(count)

    measured = Measured(tuning.measurements, tuning.subject, runtime.facts.build)
    tuner = Tuner(runtime, measured, use_threads if tuning.may_use_fewer_threads else None, is_wanted_back)
    earlier = EarlierTexts(store.texts_beside) if store else None
    proposer = Proposer(runtime, draft_model, earlier) if tuning.speculation else None
    return Scheduler(runtime, proposer, PrefixCache(runtime, tuning.swap_bytes, store), tuner)


def _sort_commands(
    parent: Parent, runtime: Runtime, tokenizer: Tokenizer, for_the_loop: Callable[[Command], None]
) -> None:
    """Tokenizing is done aside, so that it neither waits for a step nor delays a cancel."""

    def encode(number: int, text: str) -> None:
        try:
            parent.send([(number, tokenizer.encode(text))])
        except Exception as error:
            traceback.print_exc()
            parent.send([(number, LoadstoneError(f"The model's tokenizer cannot read this text: {error}"))])

    def spell(number: int, tokens: tuple[int, ...]) -> None:
        parent.send([(number, [*map(tokenizer.piece, tokens)])])

    def lay_out(number: int, asked: LayOut) -> None:
        try:
            parent.send([(number, [*cast(Seeing, runtime).pictures.layout(asked.image, asked.mark)])])
        except LoadstoneError as error:
            parent.send([(number, error)])
        except Exception as error:
            traceback.print_exc()
            parent.send([(number, LoadstoneError(f"The model's processor cannot read this picture: {error}"))])

    for_pictures = ThreadPoolExecutor(max_workers=1)  # one at a time, as a decoded picture can be large
    pool, prefixes = ThreadPoolExecutor(max_workers=2), SentPrefixes()
    while True:
        number, payload = parent.receive()
        if isinstance(payload, str):
            pool.submit(encode, number, payload)
        elif isinstance(payload, tuple):
            pool.submit(spell, number, payload)
        elif isinstance(payload, LayOut):
            for_pictures.submit(lay_out, number, payload)
        elif isinstance(payload, Request | BehindKnownPrefix):
            for_the_loop((number, prefixes.unpack(payload)))
        else:
            for_the_loop((number, payload))
