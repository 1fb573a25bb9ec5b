"""Proposes the replies' next tokens: by n-gram lookup, which costs nothing, or else by a head or a draft model."""

import math
import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from loadstone.engine.runtime import Drafting, Runtime
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculative.check_costs import LONGEST_DRAFT, CheckCosts
from loadstone.engine.speculative.draft_model import DraftModel
from loadstone.engine.speculative.earlier_texts import EarlierTexts
from loadstone.engine.speculative.ngram import NgramProposer
from loadstone.engine.speculative.pacing import Pacing

Drafts = dict[Sequence, list[int]]

_WORTHWHILE = 1.05
_FOR_ANOTHERS_SAKE = 1.3  # how much longer a step may take for drafts, when it holds several people's replies


@dataclass(frozen=True)
class _Followed:
    ngrams: NgramProposer
    pacing: Pacing


class Proposer:
    def __init__(
        self, runtime: Runtime, draft_model: DraftModel | None = None, earlier: EarlierTexts | None = None
    ) -> None:
        self._runtime, self._draft_model, self._earlier = runtime, draft_model, earlier or EarlierTexts()
        self._followed: dict[Sequence, _Followed] = {}
        self._costs: dict[int, CheckCosts] = {}  # by the number of replies
        self._head_seconds = defaultdict[int, deque[float]](lambda: deque(maxlen=9))  # likewise

    def propose(self, slots: Mapping[Sequence, int], most: int) -> Drafts:
        """Up to `most` tokens in all, for a step that holds nothing but the last token of each of these replies."""
        takes_back, costs = self._runtime.facts.takes_back, self._costs_of(len(slots))
        # A model that needs a checkpoint to go back gets one only for a reply that is alone.
        longest = LONGEST_DRAFT if takes_back is None or len(slots) == 1 else takes_back
        limits = {one: limit for one in slots if (limit := min(one.draft_budget, longest, most)) > 0}
        if not (limits and costs.plain_seconds):
            return {}
        for sequence in limits.keys() - self._followed.keys():
            self._follow(sequence)
        dearest = _FOR_ANOTHERS_SAKE if len({one.owner for one in slots}) > 1 else math.inf
        drafts, gain = self._by_ngrams(limits, most, costs, dearest)
        if self._runtime.facts.head_tokens:  # it is right so often that only a longer draft is better
            is_longer = sum(map(len, drafts.values())) > self._runtime.facts.head_tokens * len(slots)
            return drafts if gain >= _WORTHWHILE and is_longer else self._by_head(slots, limits, most, costs)
        if gain >= _WORTHWHILE:
            return drafts
        return self._by_draft_model(*limits.popitem(), costs) if len(slots) == 1 else {}

    def record(self, replies: int, drafted: int, seconds: float) -> None:
        self._costs_of(replies).record(drafted, seconds)

    def leave(self, sequence: Sequence) -> None:
        self._followed.pop(sequence, None)
        if sequence.done and sequence.is_writing and sequence.cache_folder:
            self._earlier.add(sequence.owner, sequence.cache_folder, sequence.keys)

    def _costs_of(self, replies: int) -> CheckCosts:
        if replies not in self._costs:
            self._costs[replies] = CheckCosts(replies, on_cpu="CPU" in self._runtime.facts.device)
        return self._costs[replies]

    def _follow(self, sequence: Sequence) -> None:
        folder, prompt = sequence.cache_folder, sequence.keys[: sequence.prompt_length]
        earlier = self._earlier.for_prompt(sequence.owner, folder, prompt) if folder else []
        self._followed[sequence] = _Followed(NgramProposer(sequence.keys, earlier), Pacing(sequence.keys))

    def _by_ngrams(
        self, limits: Mapping[Sequence, int], most: int, costs: CheckCosts, dearest: float
    ) -> tuple[Drafts, float]:
        """The likeliest tokens, whichever replies they are for."""
        passages, ranked = Drafts(), list[tuple[float, Sequence]]()
        for sequence, limit in limits.items():
            passages[sequence], chances = self._followed[sequence].ngrams.propose(limit)
            ranked += [(chance, sequence) for chance in chances]
        ranked = sorted(ranked, key=lambda one: -one[0])[:most]
        takes_back = self._runtime.facts.takes_back
        rereads = takes_back is not None and any(limit > takes_back for limit in limits.values())
        count, gain = costs.best([chance for chance, _ in ranked], rereads=rereads, dearest=dearest)
        return {one: passages[one][:own] for one, own in Counter(one for _, one in ranked[:count]).items()}, gain

    def _by_head(
        self, slots: Mapping[Sequence, int], limits: Mapping[Sequence, int], most: int, costs: CheckCosts
    ) -> Drafts:
        samples, longest = self._head_seconds[len(slots)], min(self._runtime.facts.head_tokens, most // len(slots))
        seconds = statistics.median(samples) if samples else 0.0
        counts = {
            one: count
            for one, limit in limits.items()
            if (count := self._followed[one].pacing.count(min(limit, longest), costs, seconds, len(slots)))
        }
        if not counts:
            return {}
        started = time.perf_counter()
        made = cast(Drafting, self._runtime).draft({slots[one]: (one.keys[-1], own) for one, own in counts.items()})
        samples.append((time.perf_counter() - started) / max(counts.values()))
        drafts = {one: draft for one in counts if (draft := made.get(slots[one]))}
        for sequence, draft in drafts.items():
            self._followed[sequence].pacing.drafted(draft)
        return drafts

    def _by_draft_model(self, sequence: Sequence, most: int, costs: CheckCosts) -> Drafts:
        model, pacing = self._draft_model, self._followed[sequence].pacing
        if not (model and (count := pacing.count(most, costs, model.seconds))):
            return {}
        if not (draft := model.draft(sequence.keys, sequence.owner, count)):
            return {}
        pacing.drafted(draft)
        return {sequence: draft}
