"""The loop and the prefix cache, over a runtime whose next token is a hash of all that a sequence holds."""

import zlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.engine.messages import Delta, End, Request, Sampling
from loadstone.engine.outbox import Outbox
from loadstone.engine.rewinding import Rewinding
from loadstone.engine.runtime import RuntimeFacts
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.vocabulary import Vocabulary, VocabularyFacts

CONTEXT = 160


def following(history):
    return zlib.crc32(repr(history).encode()) % 4


class Letters(Vocabulary):
    facts = VocabularyFacts({}, {}, frozenset(), None, False, None)

    def split(self, text):
        return ["abcd".index(letter) for letter in text]

    def piece(self, token):
        return b"abcd"[token : token + 1]


class HashingRuntime:
    def __init__(self, sequences):
        self.facts = RuntimeFacts("CPU", CONTEXT, sequences, step_tokens=16, vocabulary_size=4, width=1)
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

    def cut(self, sequence, length):
        del self.held[sequence][length:]
        return len(self.held[sequence])

    def copy(self, source, target):
        assert not self.held[target]
        self.held[target] = list(self.held[source])


def alone(request):
    history, text = ([] if request.rows is None else request.rows.tolist()) + list(request.tokens), ""
    while len(text) < request.max_tokens and len(history) < CONTEXT:
        history.append(following(history))
        text += "abcd"[history[-1]]
    return text


REQUESTS = st.builds(
    lambda opening, rest, most, rows: Request(
        (0,) * opening + tuple(rest),
        Sampling(temperature=0),
        most,
        None if rows is None else np.full((20, 1), rows, np.float32),
    ),
    st.sampled_from([0, 10, 70]),
    st.lists(st.integers(0, 3), min_size=1, max_size=8),
    st.sampled_from([0, 1, 9, 90, 500]),
    st.sampled_from([None, None, 0.5, 1.5]),
)


@settings(max_examples=150)
@given(st.lists(st.tuples(REQUESTS, st.integers(0, 30), st.none() | st.integers(1, 60)), max_size=8), st.booleans())
def test_whatever_else_comes_and_goes_each_request_gets_its_own_reply(plan, goes_back):
    runtime = HashingRuntime(3) if goes_back else Rewinding(HashingRuntime(6))
    scheduler, events = Scheduler(runtime), [[] for _ in plan]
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
    for (request, *_), (*deltas, end) in zip(plan, events, strict=True):
        assert isinstance(end, End)
        assert all(isinstance(delta, Delta) for delta in deltas)
        text, wanted = "".join(delta.text for delta in deltas), alone(request)
        assert text == (wanted[: len(text)] if end.reason == "cancelled" else wanted)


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
