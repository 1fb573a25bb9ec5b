"""The values that a soft prompt starts from."""

import random
from collections.abc import Sequence

import torch

from loadstone.engine.kv_prefix import KvShape
from loadstone.errors import LoadstoneError
from loadstone.training.messages import Plan
from loadstone.training.trainer.dataset import Teacher
from loadstone.training.trainer.keys import shows_queries
from loadstone.training.trainer.network import Network


def first_values(plan: Plan, network: Network, teacher: Teacher) -> tuple[torch.Tensor, tuple[str, ...]]:
    """With any note on them."""
    options, notes = plan.options, tuple[str, ...]()
    of_tokens = network.cache_after if options.kind == "deep" else network.embed
    if plan.start is not None:
        _check_fits(options.start_from, plan.start.shape[1:], of_tokens([0]).shape[1:])
        return torch.tensor(plan.start), notes
    if options.start_text:
        tokens: Sequence[int] = teacher.tokenizer.encode(options.start_text)
        if len(tokens) > options.vectors:
            notes = (f"start_text has {len(tokens)} tokens. The {options.vectors} vectors start from its first ones.",)
    elif options.start == "data":
        tokens = teacher.own_words(options.vectors)
    else:
        tokens = random.Random(options.seed).choices(network.common_tokens, k=options.vectors)
    return of_tokens([tokens[at % len(tokens)] for at in range(options.vectors)]), notes


def is_aimed(plan: Plan, network: Network) -> bool:
    """Whether its keys are solved for, in place of those first values, or were in the prefix that it goes on from."""
    options = plan.options
    is_usual = options.kind == "deep" and options.start == "data" and not options.start_text
    return bool(plan.document) and is_usual and shows_queries(network)


def _check_fits(name: str, own: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(own) == tuple(wanted):
        return
    if len(own) == 1:
        raise LoadstoneError(
            f"{name} is {own[0]} wide, and this model's embeddings are {wanted[0]} wide. Move it to this model first."
        )
    found, needed = (KvShape(layers, heads, size) for layers, _, heads, size in (own, wanted))
    raise LoadstoneError(f"{name} is for a model with {found}, and this one has {needed}. Choose its own model.")
