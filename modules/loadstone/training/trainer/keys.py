"""A document's prefix before training: in every head, each slot's key is aimed at one token of the replies.

A gradient takes very long to share a long text out among the slots. So the model reads each statement a few times, and
each key is solved for, by linear discriminant analysis, to answer the queries that come just before its token and few
others. Training then has mostly the values left to learn, and one statement hardly disturbs another.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

import torch
from torch.nn.functional import cross_entropy

from loadstone.training.packing import pack
from loadstone.training.samples import Sample
from loadstone.training.trainer.deep import frozen_layers, gap_at
from loadstone.training.trainer.network import Network
from loadstone.training.trainer.queries import watching_attention

READINGS = 6  # of each statement
_AT_ONCE = 8  # statements
_OPENING_TOKENS, _OPENING_WEIGHT = 4, 2  # these choose the statement, which is the hard part
_SURPRISE = 0.3, 8  # the least and the most nats that a token's share of the slots goes by
# A key's score rises by _SHARPNESS for each standard deviation that a query lies towards its token, and takes half of
# the attention at _THRESHOLD of them, if 64 slots compete.
_SHARPNESS, _THRESHOLD = 1.8, 4.2
_NEIGHBOUR_WEIGHT, _NEIGHBOUR_MARGIN = 0.1, 5  # for the other query heads that see the key, and should pass it by
_UNSEEN_MARGIN, _NOISE_FLOOR, _RIDGE = 30, 0.1, 1e-5
_LARGEST_KEY = 2048  # a head whose queries are all but zero would want more than a 16-bit cache can hold


@torch.no_grad()
def shows_queries(network: Network) -> bool:
    sink = network.cache_after([0])
    with watching_attention() as seen:
        next(network.passes(sink, [Sample((0, 0, 0), (1, 2))]))
    return len(seen) == int(sink.shape[1])


@torch.no_grad()
def aimed_prefix(
    network: Network,
    statements: Sequence[Sequence[Sample]],
    general: Sequence[Sample],
    slots: int,
    seed: int,
    on_progress: Callable[[float], None] = lambda _: None,
) -> torch.Tensor:
    """Each statement is given as a few samples that reply with it. `general` ones show what no key should answer."""
    rng, sink = random.Random(seed), network.cache_after(statements[0][0].tokens[:1])
    prefix = sink.repeat(slots, 1, 1, 1, 1)  # a sink's values are next to nothing, so the new slots add little yet
    if slots == 1:
        return prefix
    survey = _Survey(network, sink, slots - 1, seed)
    for first in range(0, len(statements), _AT_ONCE):
        rounds = [[one for one in some if one] for some in zip_longest(*statements[first : first + _AT_ONCE])]
        # A key must answer at any distance, so each reading is at another.
        gaps = [slots - 1 + gap_at((index + rng.random()) / len(rounds)) for index in range(len(rounds))]
        survey.read(rounds, [rng.sample(general, min(1, len(general))) for _ in rounds], gaps)
        on_progress(min(1, (first + _AT_ONCE) / len(statements)))
    for layer in range(sink.shape[1]):
        prefix[1:, layer, 0] = survey.keys(layer, is_used=layer >= frozen_layers(sink.shape[1])).movedim(1, 0)
    return prefix


class _Survey:
    """Running sums over the queries, so that memory does not grow with the document. A *target* is one token of one
    reply. Tensors start with [layers, kv_heads], and then the query heads of each, or the slots."""

    def __init__(self, network: Network, sink: torch.Tensor, slots: int, seed: int) -> None:
        self._network, self._sink, self._random = network, sink, torch.Generator().manual_seed(seed)
        _, layers, _, heads, size = sink.shape
        self._count, self._freedom, self._weight = 0, 0, 0.0
        zero = sink.new_zeros(())
        self._sums, self._squares, self._with_logsumexp, self._scatter = zero, zero, zero, zero
        self._means = sink.new_zeros(layers, heads, slots, size)  # of the queries of each slot's target
        self._readings = sink.new_ones(layers, heads, slots)

    def read(
        self, rounds: Sequence[Sequence[Sample]], general: Sequence[Sequence[Sample]], gaps: Sequence[int]
    ) -> None:
        """Every reading of a few statements."""
        numbers: dict[tuple[Sequence[int], int], int] = {}
        targets = {
            sample: [
                numbers.setdefault((sample.tokens[sample.scored[0] :], at), len(numbers))
                for at in range(len(sample.scored))
            ]
            for some in rounds
            for sample in some
        }
        counts, losses = self._sink.new_zeros(2, len(numbers))
        sums: torch.Tensor | None = None
        for own, others, gap in zip(rounds, general, gaps, strict=True):
            for which, queries, loss in self._passes([*own, *others], targets, gap):
                if sums is None:
                    sums = queries.new_zeros(*queries.shape[:3], len(numbers), queries.shape[-1])
                sums.index_add_(3, which, queries)
                losses.index_add_(0, which, loss)
                counts.index_add_(0, which, torch.ones_like(loss))
                self._scatter = self._scatter + queries.mT @ queries
        assert sums is not None
        means = sums / counts[:, None]
        self._scatter = self._scatter - sums.mT @ means
        self._freedom += int(counts.sum()) - len(numbers)
        opening = torch.tensor([_OPENING_WEIGHT if at < _OPENING_TOKENS else 1 for _, at in numbers])
        self._draw(means, counts, ((losses / counts).clamp(*_SURPRISE) * counts.sqrt()).cpu() * opening)

    def _passes(
        self, samples: Sequence[Sample], targets: dict[Sample, list[int]], gap: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """For each token that is a target: its number, the queries before it, and its loss."""
        device = self._sink.device
        with watching_attention() as seen:
            for some, logits in self._network.passes(self._sink, samples, gap):
                queries, logsumexp = (torch.stack(part) for part in zip(*seen, strict=True))
                seen.clear()
                laid = pack([sample.tokens[:-1] for sample in some], 0)
                places = [own[at - 1] for own, sample in zip(laid.places, some, strict=True) for at in sample.scored]
                # Replies matter more than prompts, of which every second token is counted.
                counted = sorted({*places, *range(1, len(laid.tokens), 2)})
                usual = queries[..., counted, :]
                self._count += len(counted)
                self._sums, self._squares = self._sums + usual.sum(-2), self._squares + usual.mT @ usual
                self._with_logsumexp = self._with_logsumexp + (usual * logsumexp[..., counted, None]).sum(-2)
                tokens = torch.tensor([sample.tokens[at] for sample in some for at in sample.scored], device=device)
                numbers = [number for sample in some for number in targets.get(sample, [-1] * len(sample.scored))]
                which, loss = torch.tensor(numbers, device=device), cross_entropy(logits, tokens, reduction="none")
                yield which[which >= 0], queries[..., places, :][..., which >= 0, :], loss[which >= 0]

    def _draw(self, means: torch.Tensor, counts: torch.Tensor, weights: torch.Tensor) -> None:
        """Reservoir sampling: in the end, each slot of each head has a target that was drawn from the whole text."""
        self._weight += float(weights.sum())
        changes = torch.rand(self._readings.shape, generator=self._random) * self._weight <= weights.sum()
        drawn = torch.multinomial(weights, changes.numel(), replacement=True, generator=self._random)
        layer, head, slot = changes.nonzero().T
        target = drawn[: len(slot)]
        self._means[layer, head, slot] = means[layer, head, slot % means.shape[2], target]
        self._readings[layer, head, slot] = counts[target]

    def keys(self, layer: int, *, is_used: bool) -> torch.Tensor:
        """[kv_heads, slots, head_dim]. The query heads that share a key head take turns at its slots."""
        mean, square, with_logsumexp = (
            part[layer].cpu().double() / self._count for part in (self._sums, self._squares, self._with_logsumexp)
        )
        means, readings = self._means[layer].cpu().double(), self._readings[layer].cpu().double()
        covariance = square - mean[..., None] * mean[..., None, :]
        within = self._scatter[layer].cpu().double() / max(self._freedom, 1)
        keys, group = torch.zeros_like(means), mean.shape[1]
        # More slots take more attention by chance. Making up for all of that would leave too little for their targets.
        threshold = _THRESHOLD + math.log(max(keys.shape[1] / group, 1) / 64) / _SHARPNESS / 2
        for head in range(group):
            is_own = torch.arange(group) == head
            shares = torch.where(is_own, 1.0, _NEIGHBOUR_WEIGHT).double()
            mixed = (square * shares[:, None, None]).sum(1)
            ridge = (
                _RIDGE
                * mixed.diagonal(dim1=1, dim2=2).mean(1).clamp_min(1e-12)[:, None, None]
                * torch.eye(keys.shape[2])
            )
            total = (covariance * shares[:, None, None]).sum(1) + ridge
            towards = _discriminants(
                means[:, head::group] - mean[:, head, None],
                readings[:, head::group],
                total,
                total - covariance[:, head] + within[:, head],
            )
            spread = (towards @ (covariance[:, head] + ridge) * towards).sum(-1, keepdim=True).clamp_min(1e-30).sqrt()
            towards *= is_used * _SHARPNESS / spread
            margins = _SHARPNESS * threshold + _NEIGHBOUR_MARGIN * ~is_own if is_used else _UNSEEN_MARGIN
            # Attention has no bias term, but a head's queries have a large part in common, which can stand for one.
            offsets = (towards @ mean.mT + margins) * shares
            wanted = (with_logsumexp * shares[:, None]).sum(1, keepdim=True) - offsets @ mean
            keys[:, head::group] = towards + torch.linalg.solve(mixed + ridge, wanted.mT).mT
        return (keys * (_LARGEST_KEY / keys.abs().amax(-1, keepdim=True)).clamp_max(1)).float()


def _discriminants(
    offsets: torch.Tensor, readings: torch.Tensor, total: torch.Tensor, within: torch.Tensor
) -> torch.Tensor:
    """Directions that tell each target's queries from the rest. `offsets` are their means, less that of all queries,
    and `total` and `within` are the covariances of all queries and of one target's."""
    sizes, axes = torch.linalg.eigh(total)
    whiten = axes * sizes.clamp_min(_RIDGE / 100 * sizes[:, -1:]).rsqrt()[:, None]
    noise, turn = torch.linalg.eigh(whiten.mT @ within @ whiten)
    basis, noise = whiten @ turn, noise.clamp(0.01, 0.99)[:, None]
    trust = (1 - noise) / (1 - noise + noise / readings[..., None])  # the mean of a few readings is partly chance
    return (offsets @ basis * trust / (noise + _NOISE_FLOOR)) @ basis.mT
