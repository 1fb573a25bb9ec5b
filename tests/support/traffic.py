"""Seeded traffic for a real runtime in this process: chats that go on, are edited, branch, and run side by side."""

import random

from loadstone.engine.events import Delta
from loadstone.engine.prefix_cache import PrefixCache
from loadstone.engine.request import Request
from loadstone.engine.sampling import Sampling
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.tokenizers.base import Tokenizer, TokenizerInfo
from tests.support.data import mean_difference


class _Numbers(Tokenizer):
    facts = TokenizerInfo({}, {}, frozenset(), None, False, None)

    def split(self, text):
        return [int(word) for word in text.split()]

    def piece(self, token):
        return b"%d " % token


def run_traffic(runtime, rounds, *, seed=0, longest_turn=60, swap_bytes=2**30, proposer=None):
    """Each request's prompt, its reply, the log-probabilities of the reply, and how much of the prompt was cached."""
    chance, scheduler = random.Random(seed), Scheduler(runtime, proposer, PrefixCache(runtime, swap_bytes))
    context, results = runtime.facts.context_length, []

    def words():
        return [chance.randrange(3, 512) for _ in range(chance.randint(10, longest_turn))]

    chats = [[words()]]  # each is a list of turns, after one system prompt
    for _ in range(rounds):
        running = []
        for _ in range(chance.choice([1, 1, 2, 4])):
            turns = chance.choice(chats[-4:])
            kept = chance.choice([1, len(turns) - 1, len(turns) - 1, len(turns), len(turns), len(turns)]) or 1
            turns = turns[:kept] if sum(map(len, turns)) < context * 0.9 - longest_turn else turns[:1]
            turns = turns if len(turns) > 1 and chance.random() < 0.2 else [*turns, words()]
            prompt, events = [token for turn in turns for token in turn], []
            boundaries = len(turns[0]), len(prompt) - len(turns[-1])
            request = Request((tuple(prompt),), Sampling(seed=seed), 4, logprobs=0, boundaries=boundaries)
            scheduler.add(Sequence(request, _Numbers(), context, events.append))
            running.append((turns, prompt, events))
        while scheduler.busy:
            scheduler.step()
        for turns, prompt, events in running:
            scores = [score for event in events if isinstance(event, Delta) for score in event.scores]
            reply = [int(score.piece) for score in scores]
            results.append((prompt, reply, [score.logprob for score in scores], events[-1].cached_tokens))
            chats.append([*turns[:-1], turns[-1] + (reply if chance.random() < 0.5 else [])])
    return results


class _Foreseeing:
    """Drafts what plain decoding wrote, but for every fifth token."""

    def __init__(self, texts, longest):
        self._texts, self._longest = texts, longest

    def propose(self, slots, most):
        drafts = {}
        for one in slots:
            text = next(text for text in self._texts if text[: one.prompt_length] == one.keys[: one.prompt_length])
            places = range(len(one.keys), len(one.keys) + min(one.draft_budget, self._longest))
            drafts[one] = [text[at] if at % 5 else (text[at] + 1) % 512 for at in places]
        return {one: draft for one, draft in drafts.items() if draft}

    def record(self, *_):
        pass

    leave = record


def replies_to(scheduler, prompts, count):
    """All at once. Each one's tokens, their log-probabilities, and its end."""
    events = [[] for _ in prompts]
    for prompt, own in zip(prompts, events, strict=True):
        request = Request((tuple(prompt),), Sampling(temperature=0), count, logprobs=0)
        scheduler.add(Sequence(request, _Numbers(), 256, own.append))
    while scheduler.busy:
        scheduler.step()
    scores = [[score for event in own if isinstance(event, Delta) for score in event.scores] for own in events]
    ends = [own[-1] for own in events]
    return [
        ([int(one.piece) for one in own], [one.logprob for one in own], end)
        for own, end in zip(scores, ends, strict=True)
    ]


def assert_drafts_change_nothing(runtime, together=1, longest=7):
    chance = random.Random(0)
    prompts = [[chance.randrange(3, 512) for _ in range(20 + 3 * number)] for number in range(together)]
    plain = replies_to(scheduler := Scheduler(runtime), prompts, 24)
    scheduler.forget()
    proposer = _Foreseeing([prompt + reply for prompt, (reply, *_) in zip(prompts, plain, strict=True)], longest)
    fast = replies_to(scheduler := Scheduler(runtime, proposer), prompts, 24)
    scheduler.forget()
    for (tokens, scores, end), (wanted, wanted_scores, _) in zip(fast, plain, strict=True):
        assert tokens == wanted
        assert mean_difference(scores, wanted_scores) < 0.002
        assert 0 < end.guessed_right < end.guessed_tokens
