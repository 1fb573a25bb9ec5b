"""The loop and the prefix cache, over a runtime whose next token is a hash of all that a sequence holds."""

import pickle
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from weakref import WeakSet

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.engine.control_vector import ControlVector
from loadstone.engine.events import Delta, End, Failure, Waiting
from loadstone.engine.kept_prefixes import SentPrefixes
from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.outbox import Outbox
from loadstone.engine.prefix_cache import PrefixCache, shared_length
from loadstone.engine.request import Request
from loadstone.engine.runtime import RuntimeFacts
from loadstone.engine.sampling import Sampling
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.tokenizers.base import Tokenizer, TokenizerInfo
from loadstone.engine.tuning.tuner import Tuner

CONTEXT = 160


def following(history):
    return zlib.crc32(repr(history).encode()) % 4


def steered(inputs, directions):
    """What a sequence holds of them."""
    return inputs if directions is None else [(one, directions.item()) for one in inputs]


def vector(value):
    return value and ControlVector(np.array([[value]], np.float32))


class Letters(Tokenizer):
    facts = TokenizerInfo({}, {}, frozenset(), None, False, None)

    def split(self, text):
        return ["abcd".index(letter) for letter in text]

    def piece(self, token):
        return b"abcd"[token : token + 1]


class HashingRuntime:
    def __init__(self, sequences, **abilities):
        self.facts = RuntimeFacts("CPU", CONTEXT, sequences, 16, 4, hidden_size=1, residual_shape=(2, 1), **abilities)
        self.held, self.steering = {number: [] for number in range(sequences)}, None

    def meanwhile(self):
        pass

    def steer(self, directions):
        self.steering = directions

    def get_prefix(self, sequence, length):
        return KvPrefix(np.array(self.held[sequence]))

    def set_prefix(self, sequence, prefix):
        assert not self.held[sequence]
        self.held[sequence] = prefix.values.tolist()

    def run_unless(self, spans, is_wanted_back):
        return None if is_wanted_back() else self.run(spans, self.facts.long_step_tokens)

    def write_bytes(self, snapshot, file):
        pickle.dump(snapshot, file)

    def from_bytes(self, data):
        return pickle.loads(data)

    def run(self, spans, most=16):
        assert sum(len(span.content) for span in spans) <= most
        self.meanwhile()
        results = []
        for span in spans:
            held = self.held[span.sequence]
            assert span.position == len(held)
            held += steered(np.asarray(span.content).tolist(), self.steering)
            ends = range(len(held) - span.logits + 1, len(held) + 1)
            logits = np.eye(4, dtype=np.float32)[[following(held[:end]) for end in ends]]
            results.append(logits * (1 + (self.steering is not None)))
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
    def propose(self, slots, most):
        drafts = {}
        for sequence in slots:
            keys, draft = sequence.keys, []
            while len(draft) < min(most // len(slots), sequence.draft_budget, len(keys) % 9):
                drafts[sequence] = draft
                draft.append(following(keys + draft) if (len(keys) + len(draft)) % 5 else 0)
        return drafts

    def record(self, *_):
        pass

    leave = record


def scheduler_of(runtime, proposer=None, swap_bytes=0, store=None, **tuner):
    return Scheduler(runtime, proposer, PrefixCache(runtime, swap_bytes, store), Tuner(runtime, **tuner))


def alone(request):
    directions, text = request.control_vector and request.control_vector.directions, ""
    history = request.prefix.values.tolist() if request.prefix else []
    for part in request.prompt[bool(request.prefix) :]:
        history += steered(np.asarray(part).tolist(), directions)
    while len(text) < request.max_tokens and len(history) < CONTEXT:
        text += "abcd"[token := following(history)]
        history += steered([token], directions)
    return text


def request_of(opening, rest, most, embedding, owner, group, place, scored, steering, prefix, is_ahead):
    prompt = [(0,) * opening, tuple(rest)]
    if embedding is not None:
        prompt.insert(place, np.full((20, 1), embedding, np.float32))
    if prefix:
        prompt.insert(0, KvPrefix(np.full(12, prefix)))
    scoring = {"echo": True, "logprobs": 0} if scored else {}
    return Request(
        tuple(prompt),
        Sampling(temperature=0),
        most,
        owner=owner,
        group=group,
        control_vector=vector(steering),
        is_ahead=is_ahead,
        **scoring,
    )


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
    st.sampled_from([None, None, 1, -1]),
    st.sampled_from([None, None, 7, 8]),
    st.sampled_from([False, False, True]),
)


RUNTIMES = st.sampled_from([
    partial(HashingRuntime, 3, verifies_drafts=True, swaps=True, long_step_tokens=64),
    partial(HashingRuntime, 3, verifies_drafts=True, swaps=True, overlaps=True, attends_to_idle=True),
    partial(ForgetfulRuntime, 3, window=2, verifies_drafts=True, takes_back=2, swaps=True),
    partial(ForgetfulRuntime, 3, window=16, verifies_drafts=True, swaps=True),
    partial(ForgetfulRuntime, 3, verifies_drafts=True, takes_back=0, swaps=True),
])  # fmt: skip


@settings(max_examples=150)
@given(st.lists(st.tuples(REQUESTS, st.integers(0, 30), st.none() | st.integers(1, 60)), max_size=8), RUNTIMES)
def test_whatever_else_comes_and_goes_each_request_gets_its_own_reply(plan, runtime):
    timing = {"clock": count(0, 0.02).__next__, "is_wanted_back": cycle([True, False, False]).__next__}
    scheduler = scheduler_of(runtime(), HalfRightProposer(), swap_bytes=400, **timing)
    events = [[] for _ in plan]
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
    scheduler = scheduler_of(HashingRuntime(3, swaps=True), swap_bytes=250)
    chats = [Request(((letter,) * 100,), max_tokens=1) for letter in range(4)]
    assert [finish(scheduler, chat).cached_tokens for chat in chats] == [0] * 4
    assert [finish(scheduler, chats[at]).cached_tokens for at in (3, 2, 1, 0)] == [99, 99, 99, 0]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([40, 100]), st.booleans()), max_size=8), RUNTIMES)
def test_nothing_that_was_read_for_one_person_is_reused_for_another(plan, runtime):
    """Whether it is being read, is still in the context, or is parked."""
    scheduler, events = scheduler_of(runtime(), swap_bytes=400), []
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


def test_people_share_the_time_equally_however_many_control_vectors_each_uses():
    runtime, written = HashingRuntime(6), Counter()
    scheduler = scheduler_of(runtime, clock=lambda: step / 10)
    for party in [("a", 1), ("a", 2), ("a", None), ("b", 3)]:
        request = Request(((1,),), Sampling(temperature=0), owner=party[0], control_vector=vector(party[1]))
        scheduler.add(Sequence(request, Letters(), CONTEXT, lambda _, party=party: written.update([party])))
    for step in range(90):  # noqa: B007 (the clock reads it)
        scheduler.step()
    assert written["b", 3] == pytest.approx(45, abs=3)
    assert [written["a", one] for one in (1, 2, None)] == pytest.approx([15] * 3, abs=3)


def test_a_runtime_that_passes_over_a_control_vector_is_found_out():
    runtime = HashingRuntime(3)
    runtime.steer = lambda _: None
    failure = finish(scheduler := Scheduler(runtime), Request(((1,),), control_vector=vector(1)))
    assert isinstance(failure, Failure)
    assert "changes nothing" in str(failure.error)
    assert finish(scheduler, Request(((1,),), max_tokens=3)).reply_tokens == 3


@given(st.lists(st.integers(1, 6), max_size=30))
def test_a_prefix_is_not_sent_to_a_worker_that_still_has_it(sizes):
    parent, worker = SentPrefixes(most_bytes=80_000), SentPrefixes(most_bytes=80_000)
    for number, size in enumerate(sizes):
        sent = pickle.dumps(parent.pack(Request((KvPrefix(np.full(size * 1000, size)), (number,)))))
        request = worker.unpack(pickle.loads(sent))
        assert (request.prefix.values.tolist(), request.prompt[1:]) == ([size] * size * 1000, ((number,),))
        assert len(sent) < 4000 or size not in sizes[max(0, number - 2) : number]


def test_on_a_gpu_a_token_is_spelt_and_sent_while_the_next_step_runs():
    runtime, log = HashingRuntime(3, overlaps=True), []
    scheduler, run = scheduler_of(runtime), runtime.run
    runtime.run = lambda spans: (log.append("("), run(spans), log.append(")"))[1]
    request = Request(((1,),), Sampling(temperature=0), 4)
    scheduler.add(Sequence(request, Letters(), CONTEXT, lambda event: log.append(getattr(event, "text", "."))))
    while scheduler.busy:
        scheduler.step()
    assert "".join(log) == "(){}()({})({}){}.".format(*alone(request))


def test_where_idle_chats_would_slow_a_step_they_make_way_and_come_back():
    runtime = HashingRuntime(3, swaps=True, attends_to_idle=True)
    scheduler, long = scheduler_of(runtime, swap_bytes=400), Request(((1,) * 140,), max_tokens=1)
    finish(scheduler, long)
    finish(scheduler, Request(((2,),), max_tokens=3))
    assert sum(map(len, runtime.held.values())) == 3
    assert finish(scheduler, long).cached_tokens == 139


def test_reading_ahead_gives_way_at_once_and_what_it_has_read_is_used():
    scheduler, ahead = scheduler_of(HashingRuntime(3)), []
    scheduler.add(Sequence(Request(((1,) * 100,), max_tokens=0, is_ahead=True), Letters(), CONTEXT, ahead.append))
    for _ in range(3):
        scheduler.step()
    scheduler.add(Sequence(Request(((2, 3),), max_tokens=5), Letters(), CONTEXT, (other := []).append))
    for _ in range(5):
        scheduler.step()
    assert [type(event) for event in other] == [Delta] * 5 + [End]
    assert ahead == [Waiting(0, 0.16), Waiting(0, 0.32), Waiting(0, 0.48)]
    for _ in range(4):
        scheduler.step()
    assert not scheduler.busy
    assert finish(scheduler, Request(((1,) * 100 + (2,),), max_tokens=1)).cached_tokens == 100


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
