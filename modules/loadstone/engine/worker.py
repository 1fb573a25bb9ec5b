"""The inside of a model's process: opens the model, then serves its parent's commands."""

import os
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from loadstone.engine.events import End, Event, Failure
from loadstone.engine.outbox import Outbox
from loadstone.engine.request import Request
from loadstone.engine.runtime import Adapter, OpenRuntime, Runtime, RuntimeFacts
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculative.draft_model import open_draft_model
from loadstone.engine.speculative.proposer import Proposer
from loadstone.engine.tokenizers.base import Tokenizer, TokenizerInfo
from loadstone.errors import LoadstoneError
from loadstone.process.child import Parent
from loadstone.process.heap import freeing_at_once
from loadstone.process.oom import explaining_oom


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


@dataclass(frozen=True)
class Adapt:
    adapter: Adapter | None


@dataclass(frozen=True)
class RuntimeCall:
    """Work on the runtime itself, for a model that answers no one else. It must leave every sequence empty."""

    work: Callable[[Runtime], object]


# Commands arrive as (request number, payload), and answers leave as lists of those. A text is answered with its
# tokens, tokens with their pieces, a Request with its events, an Adapt with an empty list, and a RuntimeCall with a
# list of its result. None cancels.
Command = tuple[int, Request | Adapt | RuntimeCall | None]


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
    scheduler = Scheduler(runtime, Proposer(draft_model) if tuning.speculation else None, tuning.swap_bytes)
    sequences, outbox = dict[int, Sequence](), Outbox(parent.send)
    commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
    threading.Thread(target=_sort_commands, args=(parent, tokenizer, commands.put), daemon=True).start()
    parent.send(Ready(os.getpid(), runtime.facts, tokenizer.facts))

    def emit(number: int, event: Event) -> None:
        if isinstance(event, End | Failure):
            del sequences[number]
        outbox.add(number, event)

    while True:
        outbox.after_step()
        if scheduler.busy and commands.empty():
            scheduler.step()
            continue
        number, request = commands.get()
        if isinstance(request, Adapt):
            try:
                runtime.set_adapter(request.adapter)
            except LoadstoneError as error:
                parent.send([(number, error)])
                continue
            for sequence in list(sequences.values()):  # only those whose cancel is still on its way
                scheduler.cancel(sequence)
            scheduler.forget()
            parent.send([(number, [])])
        elif isinstance(request, RuntimeCall):
            scheduler.forget()
            parent.send([(number, [request.work(runtime)])])
        elif request is not None:
            sequences[number] = Sequence(request, tokenizer, runtime.facts.context_length, partial(emit, number))
            scheduler.add(sequences[number])
        elif number in sequences:
            scheduler.cancel(sequences[number])


def _sort_commands(parent: Parent, tokenizer: Tokenizer, for_the_loop: Callable[[Command], None]) -> None:
    """Tokenizing is done aside, so that it neither waits for a step nor delays a cancel."""

    def encode(number: int, text: str) -> None:
        try:
            parent.send([(number, tokenizer.encode(text))])
        except Exception as error:
            traceback.print_exc()
            parent.send([(number, LoadstoneError(f"The model's tokenizer cannot read this text: {error}"))])

    def spell(number: int, tokens: tuple[int, ...]) -> None:
        parent.send([(number, [*map(tokenizer.piece, tokens)])])

    pool = ThreadPoolExecutor(max_workers=2)
    while True:
        number, payload = parent.receive()
        if isinstance(payload, str):
            pool.submit(encode, number, payload)
        elif isinstance(payload, tuple):
            pool.submit(spell, number, payload)
        else:
            for_the_loop((number, payload))
