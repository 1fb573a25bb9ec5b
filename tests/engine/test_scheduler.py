"""The loop and the prefix cache, over a runtime whose next token is a hash of all that a sequence holds."""

import zlib
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.engine.events import Delta, End, Waiting
from loadstone.engine.outbox import Outbox
from loadstone.engine.prefix_cache import shared_length
from loadstone.engine.request import Request
from loadstone.engine.runtime import RuntimeFacts
from loadstone.engine.sampling import Sampling
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculative.proposer import Proposer
from loadstone.engine.tokenizers.base import Tokenizer, TokenizerInfo
from loadstone.runtimes.llama_cpp.threads import choose_threads

CONTEXT = 160


def following(history):
    return zlib.crc32(repr(history).encode()) % 4


class Letters(Tokenizer):
    facts = TokenizerInfo({}, {}, frozenset(), None, False, None)

    def split(self, text):
        return ["abcd".index(letter) for letter in text]

    def piece(self, token):
        return b"abcd"[token : token + 1]


class HashingRuntime:
    def __init__(self, sequences, **abilities):
        self.facts = RuntimeFacts("CPU", CONTEXT, sequences, step_tokens=16, vocab_size=4, hidden_size=1, **abilities)
        self.held = {number: [] for number in range(sequences)}

    def run(self, spans):
        assert sum(len(span.content) for span in spans) <= self.facts.step_tokens
        results = []
        for span in spans:
            held = self.held[span.sequence]
            assert span.position == len(held)
            held += span.content.tolist() if isinstance(span.content, np.ndarray) else span.content
            ends = range(len(held) - span.logits + 1, len(held) + 1)
            results.append(np.eye(4, dtype=np.float32)[[following(held[:end]) for end in ends]])
        assert sum(len(self.held[number]) for number in range(3)) <= CONTEXT
        return results

    def truncate(self, sequence, length):
        del self.held[sequence][length:]
        return len(self.held[sequence])

    def copy(self, source, target):
        assert not self.held[target]
        self.held[target] = list(self.held[source])

    def snapshot_bytes(self, sequence):
        return len(self.held[sequence])

    def snapshot(self, sequence):
        return Saved(list(self.held[sequence]), len(self.held[sequence]))

    def restore(self, sequence, snapshot):
        assert not self.held[sequence]
        self.held[sequence] = list(snapshot.held)
        assert sum(map(len, self.held.values())) <= CONTEXT
        return True


class ForgetfulRuntime(HashingRuntime):
    """It can take back only its last `window` positions. A checkpoint takes 1,000 bytes."""

    def __init__(self, sequences, window=0, **abilities):
        super().__init__(sequences, checkpoint_bytes=1000, **abilities)
        self.window, self.checkpoints = window, WeakSet()

    def can_truncate(self, sequence, length):
        return len(self.held[sequence]) - length <= self.window

    def truncate(self, sequence, length):
        return super().truncate(sequence, length if self.can_truncate(sequence, length) else 0)

    def checkpoint(self, sequence):
        self.checkpoints.add(checkpoint := Saved(list(self.held[sequence]), 1000))
        return checkpoint

    def roll_back(self, sequence, length, checkpoint):
        assert self.held[sequence][:length] == checkpoint.held
        del self.held[sequence][length:]
        return True


@dataclass(eq=False)
class Saved:
    held: list
    nbytes: int


class HalfRightProposer:
    def propose(self, keys, owner, most, costs):
        draft = []
        while len(draft) < min(most, len(keys) % 9):
            draft.append(following(keys + draft) if (len(keys) + len(draft)) % 5 else 0)
        return draft


def alone(request):
    history, text = [one for part in request.prompt for one in np.asarray(part).tolist()], ""
    while len(text) < request.max_tokens and len(history) < CONTEXT:
        history.append(following(history))
        text += "abcd"[history[-1]]
    return text


def request_of(opening, rest, most, embedding, owner, group, place, scored):
    prompt = [(0,) * opening, tuple(rest)]
    if embedding is not None:
        prompt.insert(place, np.full((20, 1), embedding, np.float32))
    scoring = {"echo": True, "logprobs": 0} if scored else {}
    return Request(tuple(prompt), Sampling(temperature=0), most, owner=owner, group=group, **scoring)


REQUESTS = st.builds(
    request_of,
    st.sampled_from([0, 10, 70, 110]),
    st.lists(st.integers(0, 3), min_size=1, max_size=8),
    st.sampled_from([0, 1, 9, 90, 500]),
    st.sampled_from([None, None, 0.5, 1.5]),
    st.sampled_from(["", "", "bob"]),
    st.sampled_from(["", "many"]),
    st.integers(0, 2),
    st.booleans(),
)


RUNTIMES = st.sampled_from([
    partial(HashingRuntime, 3, verifies_drafts=True, swaps=True),
    partial(ForgetfulRuntime, 3, window=16, verifies_drafts=True, swaps=True),
    partial(ForgetfulRuntime, 3, swaps=True),
])  # fmt: skip


@settings(max_examples=150)
@given(st.lists(st.tuples(REQUESTS, st.integers(0, 30), st.none() | st.integers(1, 60)), max_size=8), RUNTIMES)
def test_whatever_else_comes_and_goes_each_request_gets_its_own_reply(plan, runtime):
    scheduler, events = Scheduler(runtime(), HalfRightProposer(), swap_bytes=400), [[] for _ in plan]
    sequences = [
        Sequence(request, Letters(), CONTEXT, own.append) for (request, *_), own in zip(plan, events, strict=True)
    ]
    for step in range(3000):
        for sequence, (_, arrival, patience) in zip(sequences, plan, strict=True):
            if step == arrival:
                scheduler.add(sequence)
            elif patience and step == arrival + patience and not sequence.done:
                scheduler.cancel(sequence)
        if scheduler.busy:
            scheduler.step()
    for (request, *_), own in zip(plan, events, strict=True):
        *deltas, end = (event for event in own if not isinstance(event, Waiting))
        assert isinstance(end, End)
        assert all(isinstance(delta, Delta) for delta in deltas)
        assert [len(delta.scores) for delta in deltas if delta.echo] in ([], [len(request.tokens)])
        text, wanted = "".join(delta.text for delta in deltas if not delta.echo), alone(request)
        assert text == (wanted[: len(text)] if end.reason == "cancelled" else wanted)


@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)), st.integers(0, 700))
def test_shared_length(first, second, opening):
    first, second = [5] * opening + first, [5] * opening + second
    same = [a == b for a, b in zip(first, second, strict=False)]
    assert shared_length(first, second) == [*same, False].index(False)


def finish(scheduler, request, context=CONTEXT):
    events = []
    scheduler.add(Sequence(request, Letters(), context, events.append))
    while scheduler.busy:
        scheduler.step()
    return events[-1]


def test_parking_keeps_to_its_limit_and_drops_the_oldest():
    scheduler = Scheduler(HashingRuntime(3, swaps=True), swap_bytes=250)
    chats = [Request(((letter,) * 100,), max_tokens=1) for letter in range(4)]
    assert [finish(scheduler, chat).cached_tokens for chat in chats] == [0] * 4
    assert [finish(scheduler, chats[at]).cached_tokens for at in (3, 2, 1, 0)] == [99, 99, 99, 0]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([40, 100]), st.booleans()), max_size=8), RUNTIMES)
def test_nothing_that_was_read_for_one_person_is_reused_for_another(plan, runtime):
    """Whether it is being read, is still in the context, or is parked."""
    scheduler, events = Scheduler(runtime(), swap_bytes=400), []
    for number, (owner, length, waits) in enumerate([*plan, ("new", 100, True)]):
        request = Request(((0,) * length + (number % 4,),), max_tokens=1, owner=owner)
        scheduler.add(Sequence(request, Letters(), CONTEXT, events.append if owner == "new" else lambda _: None))
        while waits and scheduler.busy:
            scheduler.step()
    assert events[-1].cached_tokens == 0
    assert finish(scheduler, request).cached_tokens >= 95


@pytest.mark.parametrize(("greedy", "other"), [({"group": "many"}, {}), ({"owner": "a"}, {"owner": "b"})])
@pytest.mark.parametrize("length", [1, 40])
def test_a_newcomer_is_served_at_once_beside_one_who_has_taken_every_place(greedy, other, length):
    scheduler, events, theirs = Scheduler(HashingRuntime(3)), [], [[] for _ in range(20)]
    for number, own in enumerate(theirs):
        request = Request(((number % 4,) * length,), Sampling(temperature=0), 30, **greedy)
        scheduler.add(Sequence(request, Letters(), CONTEXT, own.append))
    for _ in range(10):
        scheduler.step()
    scheduler.add(Sequence(Request(((1, 2, 3),), max_tokens=5, **other), Letters(), CONTEXT, events.append))
    for _ in range(5):
        scheduler.step()
    assert [type(event) for event in events] == [Delta] * 5 + [End]
    while scheduler.busy:
        scheduler.step()
    assert {own[-1].reply_tokens for own in theirs} == {30}


class TimedRuntime:
    """Writes `text` from the start of the context, on a clock of its own."""

    def __init__(self, text, seconds):
        self.facts = RuntimeFacts("CPU", len(text), 4, 128, 4, 1, verifies_drafts=True)
        self.text, self.seconds, self.now, self.steps = text, seconds, 0.0, []

    def run(self, spans):
        self.steps.append((len(spans), self.seconds(sum(len(span.content) for span in spans))))
        self.now += self.steps[-1][1]
        ends = [span.position + len(span.content) + 1 for span in spans]
        return [np.eye(4)[self.text[end - span.logits : end]] for span, end in zip(spans, ends, strict=True)]

    def truncate(self, sequence, length):
        return length


@pytest.mark.parametrize(
    ("repeats", "extra_token", "lowest", "highest"),
    [(True, 0.1, 4, 7), (True, 0.35, 2, 3), (True, 2, 0.85, 1), (False, 0.1, 0.97, 1.05), (False, 0.35, 0.97, 1)],
)
def test_speculation_gains_on_a_quotation_and_backs_off_where_it_does_not_pay(repeats, extra_token, lowest, highest):
    random = np.random.default_rng(0)
    prompt = random.integers(0, 4, 800).tolist()
    text = prompt + (prompt if repeats else random.integers(0, 4, 800).tolist())
    runtime = TimedRuntime(text, lambda tokens: 1 + extra_token * (tokens - 1) if tokens <= 16 else 0)
    scheduler = Scheduler(runtime, Proposer(), clock=lambda: runtime.now)
    end = finish(scheduler, Request((tuple(prompt),), Sampling(temperature=0), 800), len(text))
    assert lowest <= (end.reply_tokens - 1) / runtime.now <= highest


def test_a_long_prompt_holds_a_reply_up_for_a_quarter_of_a_second_at_a_time():
    runtime = TimedRuntime([0] * 4000, lambda tokens: 0.02 + 0.004 * tokens)
    scheduler = Scheduler(runtime, clock=lambda: runtime.now)
    scheduler.add(Sequence(Request(((0,),), max_tokens=500), Letters(), 4000, lambda event: None))
    scheduler.step()
    finish(scheduler, Request(((1,) * 2000,), max_tokens=1), 4000)
    together = [seconds for spans, seconds in runtime.steps if spans == 2]
    assert (max(together) <= 0.26, len(together) < 50) == (True, True)


@pytest.mark.parametrize(
    ("quiet", "busy"),
    [({2: 8, 1: 12}, {2: 29, 1: 12}), ({16: 30, 12: 20, 8: 24, 4: 40}, {16: 200, 12: 150, 8: 25, 4: 40})],
)
def test_the_thread_count_follows_the_machines_load(quiet, busy):
    chooser = choose_threads(max(quiet))
    count = next(chooser)
    for times in (quiet, busy, quiet):
        spent = []
        for _ in range(3000):
            spent.append(times[count])
            count = chooser.send(spent[-1])
        assert sum(spent[1000:]) / 2000 < 1.1 * min(times.values())


@given(st.sampled_from([0.001, 0.02, 0.05, 2.0]), st.integers(1, 80))
def test_bundled_events_keep_their_order_and_none_is_late(step, count):
    now, arrivals = [0.0], []
    outbox = Outbox(lambda events: arrivals.extend((now[0], event) for _, event in events), lambda: now[0])
    events = [*(Delta(str(number)) for number in range(count)), End("stop", 0, 0, 0, 0, 0, 0)]
    for number, event in enumerate(events, 1):
        now[0] = number * step
        outbox.add(7, event)
        outbox.after_step()
    delays = [arrived - number * step for number, (arrived, _) in enumerate(arrivals, 1)]
    assert [event for _, event in arrivals] == events
    assert (delays[0], delays[-1]) == (0, 0)
    assert max(delays) <= 0.06
    assert len({arrived for arrived, _ in arrivals}) <= 2 + count * step / 0.03
