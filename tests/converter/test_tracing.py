"""The stand-in for a tensor follows what PyTorch does to real ones."""

import math
import random

import pytest
import torch

from loadstone.converter.tracing import _Addresses, _ComputedError


def moved(chance, shape):
    """A random operation that only moves values, for a tensor of that shape."""
    at, other = chance.randrange(len(shape)), chance.randrange(len(shape))
    size, before = shape[at], (slice(None),) * at
    factor = chance.choice([n for n in range(1, size + 1) if size % n == 0])
    start, order = chance.randrange(size), chance.sample(range(len(shape)), len(shape))
    return chance.choice(
        [
            lambda t: t.permute(*order).contiguous(),
            lambda t: t.swapaxes(at, other),
            lambda t: t.reshape(*shape[:at], factor, -1, *shape[at + 1 :]),
            lambda t: t.flatten(min(at, other), max(at, other)),
            lambda t: t[(*before, slice(start, None, 2))],
            lambda t: t[(*before, start)] if t.ndim > 1 else t[None],
            lambda t: t.unsqueeze(at).clone(),
            lambda t: torch.cat(t.split(factor, at)[::-1], at),
            lambda t: torch.stack(t.unbind(at), other) if t.ndim > 1 else t,
        ]
    )


def addresses(tensor):
    return tensor.first + sum(torch.meshgrid(*tensor.axes, indexing="ij"))


def test_any_chain_of_moves_gives_the_addresses_that_pytorch_does():
    followed = 0
    for seed in range(200):
        chance, shape = random.Random(seed), (4, 6, 8)
        real = 7 + torch.arange(math.prod(shape)).view(shape)
        traced = _Addresses(7, [torch.arange(size) * step for size, step in zip(shape, real.stride(), strict=True)])
        try:
            for _ in range(5):
                move = moved(chance, tuple(real.shape))
                real, traced = move(real), move(traced)
                assert torch.equal(addresses(traced), real), seed
            followed += 1
        except _ComputedError:  # a reshape across permuted axes has no such form, and is then computed
            pass
    assert followed > 170


@pytest.mark.parametrize("change", [lambda t: t * 2, lambda t: t.half(), lambda t: torch.cat([t, torch.ones(1, 3)])])
def test_what_changes_a_value_is_not_followed(change):
    with pytest.raises(_ComputedError):
        change(_Addresses(0, [torch.arange(2) * 3, torch.arange(3)]))
