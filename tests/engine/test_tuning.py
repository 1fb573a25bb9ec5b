"""What is chosen by timing, over runtimes with clocks of their own."""

import json

import numpy as np
import pytest

from loadstone.engine.disk.folders import PrefixFolders
from loadstone.engine.request import Request
from loadstone.engine.runtime import RuntimeFacts
from loadstone.engine.sampling import Sampling
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculative.proposer import Proposer
from loadstone.engine.tuning.measured import Measured
from loadstone.engine.tuning.threads import Threads
from tests.engine.test_scheduler import Letters, finish, scheduler_of

GREEDY = Sampling(temperature=0)


class TimedRuntime:
    """Writes `text` from the start of the context, in every sequence."""

    def __init__(self, text, seconds, vocab_size=4, **abilities):
        self.facts = RuntimeFacts("CPU", 4 * len(text), 4, 128, vocab_size, 1, verifies_drafts=True, **abilities)
        self.text, self.seconds, self.now, self.steps = text, seconds, 0.0, []
        self.per_position = 0

    def run(self, spans):
        tokens = sum(len(span.content) for span in spans)
        self.steps.append(
            (len(spans), tokens, self.seconds(tokens) + self.per_position * (spans[0].position + tokens / 2) * tokens)
        )
        self.now += self.steps[-1][2]
        ends = [span.position + len(span.content) + 1 for span in spans]
        rows = np.eye(self.facts.vocab_size)
        return [rows[self.text[end - span.logits : end]] for span, end in zip(spans, ends, strict=True)]

    def run_unless(self, spans, is_wanted_back):
        return None if is_wanted_back() else self.run(spans)

    def truncate(self, sequence, length):
        return length

    def copy(self, source, target):
        pass

    def scheduler(self, *, guesses=False, **tuner):
        return scheduler_of(self, Proposer(self) if guesses else None, clock=lambda: self.now, **tuner)


@pytest.mark.parametrize(
    ("repeats", "extra_token", "lowest", "highest"),
    [(True, 0.1, 6, 10), (True, 0.35, 2.3, 3), (True, 2, 0.8, 1), (False, 0.1, 0.97, 1.2), (False, 0.35, 0.97, 1)],
)
def test_speculation_gains_on_a_quotation_and_backs_off_where_it_does_not_pay(repeats, extra_token, lowest, highest):
    random = np.random.default_rng(0)
    prompt = random.integers(0, 4, 800).tolist()
    text = prompt + (prompt if repeats else random.integers(0, 4, 800).tolist())
    runtime = TimedRuntime(text, lambda tokens: 1 + extra_token * (tokens - 1))
    end = finish(runtime.scheduler(guesses=True), Request((tuple(prompt),), GREEDY, 800), len(text))
    assert lowest <= (end.reply_tokens - 1) / end_seconds(runtime, len(prompt)) <= highest


def test_a_slow_moment_does_not_end_the_drafting():
    prompt = np.random.default_rng(0).integers(0, 50, 800).tolist()
    runtime = TimedRuntime(
        prompt * 2, lambda n: (1 + 0.3 * (n - 1)) * (5 if 1 < n < 99 and len(runtime.steps) < 20 else 1), 50
    )
    assert finish(runtime.scheduler(guesses=True), Request((tuple(prompt),), GREEDY, 800), 1600).guessed_right > 600


def end_seconds(runtime, prompt_tokens):
    """Of the steps that come after the prompts."""
    read = np.cumsum([tokens for _, tokens, _ in runtime.steps])
    return sum(seconds for (*_, seconds), so_far in zip(runtime.steps, read, strict=True) if so_far > prompt_tokens)


@pytest.mark.parametrize(("owners", "lowest", "longest_step"), [("aaa", 3, 100), ("abc", 1.5, 1.3 * 1.2)])
def test_several_replies_are_drafted_for_at_once_but_hardly_at_another_persons_cost(owners, lowest, longest_step):
    prompt = np.random.default_rng(0).integers(0, 50, 30).tolist()
    runtime = TimedRuntime(prompt * 12, lambda tokens: 1 + 0.04 * max(0, tokens - 3), vocab_size=50)
    runtime.facts = RuntimeFacts(**vars(runtime.facts) | {"device": "GPU"})
    scheduler, ends = runtime.scheduler(guesses=True), []
    for owner in owners:
        scheduler.add(Sequence(Request((tuple(prompt),), GREEDY, 300, owner=owner), Letters(), 1000, ends.append))
    while scheduler.busy:
        scheduler.step()
    assert [end.guessed_right > 100 for end in ends if hasattr(end, "reason")] == [True] * 3
    assert 300 / end_seconds(runtime, 90) > lowest
    assert max(seconds for spans, _, seconds in runtime.steps[1:] if spans > 1) <= longest_step


def test_a_persons_earlier_chat_is_drafted_from_until_it_is_erased(tmp_path):
    folders, random = PrefixFolders(tmp_path, 1), np.random.default_rng(0)
    passage = random.permutation(200).tolist()
    runtime = TimedRuntime([0] * 300, lambda tokens: 1 + 0.1 * (tokens - 1), vocab_size=300)
    scheduler = runtime.scheduler(guesses=True)

    def guessed(owner, chat, opening):
        runtime.text = [opening, *passage]
        request = Request(((opening,),), GREEDY, 200, owner=owner, cache_folder=folders.folder(owner, chat))
        return finish(scheduler, request, 300).guessed_right

    assert guessed("ann", "first", 201) == 0
    assert guessed("ann", "first", 201) == 0  # asking again takes the same steps
    assert guessed("bob", "his", 202) == 0
    assert guessed("ann", "second", 203) > 170
    folders.erase_chat("first")
    folders.erase_chat("second")
    assert guessed("ann", "third", 204) == 0


def test_a_long_prompt_holds_a_reply_up_for_a_quarter_of_a_second_at_a_time():
    runtime = TimedRuntime([0] * 4000, lambda tokens: 0.02 + 0.004 * tokens, long_step_tokens=512)
    scheduler = runtime.scheduler()
    scheduler.add(Sequence(Request(((0,),), max_tokens=500), Letters(), 4000, lambda event: None))
    scheduler.step()
    finish(scheduler, Request(((1,) * 2000,), max_tokens=1), 4000)
    together = [seconds for spans, _, seconds in runtime.steps if spans == 2]
    assert (max(together) <= 0.26, len(together) < 50) == (True, True)


@pytest.mark.parametrize("fastest", [128, 256, 512])
def test_the_fastest_step_is_found_and_remembered_though_tokens_cost_more_further_in(tmp_path, fastest):
    def sizes_taken(prompts):
        runtime = TimedRuntime([0] * 4000, lambda n: n * (0.001 if n == fastest else 0.0011), long_step_tokens=512)
        runtime.per_position = 1e-6
        scheduler = runtime.scheduler(measured=Measured(tmp_path, "a model"))
        for letter in range(prompts):
            finish(scheduler, Request(((letter,) * 3000,), max_tokens=1), 4000)
        return [tokens for _, tokens, _ in runtime.steps]

    assert {128, 256, 512} <= {*sizes_taken(2)}
    assert {*sizes_taken(1)[1:-1]} == {fastest}


def test_a_prompt_loses_one_long_step_at_the_most():
    runtime, asked = TimedRuntime([0] * 4000, lambda tokens: tokens / 1000, long_step_tokens=512), []
    scheduler = runtime.scheduler(is_wanted_back=lambda: asked.append(1) or True)
    assert finish(scheduler, Request(((1,) * 3000,), max_tokens=1), 4000).reply_tokens == 1
    assert (len(asked), sum(tokens for _, tokens, _ in runtime.steps)) == (1, 3000)


@pytest.mark.parametrize(
    ("quiet", "busy"),
    [({2: 8, 1: 12}, {2: 29, 1: 12}), ({16: 30, 12: 20, 8: 24, 4: 40}, {16: 200, 12: 150, 8: 25, 4: 40})],
)
@pytest.mark.parametrize("tokens", [1, 8])
def test_the_thread_count_follows_the_machines_load(quiet, busy, tokens):
    counts = [max(quiet)]
    threads = Threads(max(quiet), counts.append, Measured())
    for times in (quiet, busy, quiet):
        spent = []
        for _ in range(3000):
            threads.before_step(tokens, replies=tokens, is_prompt=False)
            spent.append(times[counts[-1]])
            threads.after_step(tokens, spent[-1])
        assert sum(spent[1000:]) / 2000 < 1.1 * min(times.values())


def steps_on_one_of_two_threads(steps, tokens, seconds):
    counts, taken = [2], []
    threads = Threads(2, counts.append, Measured())
    for step in range(steps):
        threads.before_step(tokens, replies=tokens, is_prompt=False)
        taken.append(counts[-1])
        threads.after_step(tokens, seconds(step)[counts[-1]])
    return taken.count(1)


def test_a_slow_moment_costs_no_threads():
    assert steps_on_one_of_two_threads(60, 8, lambda step: {2: 90, 1: 165} if step < 8 else {2: 30, 1: 55}) <= 4


def test_fewer_threads_that_are_slower_are_tried_for_two_steps():
    assert steps_on_one_of_two_threads(200, 1, lambda _: {2: 80, 1: 120}) == 2


def test_prompts_and_replies_each_get_their_own_threads_and_those_of_replies_are_remembered(tmp_path):
    def last_count(threads, tokens, times, steps):
        for _ in range(steps):
            threads.before_step(tokens, replies=1, is_prompt=tokens > 1)
            threads.after_step(tokens, times[counts[-1]])
        return counts[-1]

    counts, replies = [8], {8: 20, 6: 15, 4: 10, 2: 30}
    threads = Threads(8, counts.append, Measured(tmp_path))
    assert last_count(threads, 1, replies, 30) == 4
    assert last_count(threads, 128, {8: 10, 6: 13, 4: 20, 2: 40}, 30) == 8
    threads.remember()
    assert last_count(Threads(8, counts.append, Measured(tmp_path)), 1, replies, 1) == 4


@pytest.mark.parametrize("change", ["[", "[]", {"version": 2}, {"since": 0}, {"since": "x"}, {"step": "x"}])
def test_a_measurement_that_is_damaged_newer_or_old_is_not_used(tmp_path, change):
    Measured(tmp_path, "a").set("step", 256)
    assert [Measured(tmp_path, subject).get("step", int) for subject in "ab"] == [256, None]
    (path,) = tmp_path.iterdir()
    path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change))
    assert Measured(tmp_path, "a").get("step", int) is None
