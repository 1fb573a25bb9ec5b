"""Seeded traffic for a real runtime in this process: chats that go on, are edited, branch, and run side by side."""

import random

from loadstone.engine.events import Delta
from loadstone.engine.request import Request
from loadstone.engine.sampling import Sampling
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.tokenizers.base import Tokenizer, TokenizerInfo


class _Numbers(Tokenizer):
    facts = TokenizerInfo({}, {}, frozenset(), None, False, None)

    def split(self, text):
        return [int(word) for word in text.split()]

    def piece(self, token):
        return b"%d " % token


def run_traffic(runtime, rounds, *, seed=0, longest_turn=60, swap_bytes=2**30, proposer=None):
    """Each request's prompt, its reply, the log-probabilities of the reply, and how much of the prompt was cached."""
    chance, scheduler = random.Random(seed), Scheduler(runtime, proposer, swap_bytes)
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
