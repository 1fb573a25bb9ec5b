"""Lays several token sequences out as one, so that their shared start is computed once and nothing is padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

Tokens = Sequence[int]
SHARED = -1


@dataclass(frozen=True)
class Pack:
    """The soft prompt's vectors, the shared tokens, then the rest of each sequence. A place sees the earlier places
    that are shared or have its own owner."""

    tokens: list[int]  # for the places after the soft prompt
    positions: list[int]
    owners: list[int]
    places: list[list[int]]  # for each sequence, where its tokens went


def pack(sequences: Sequence[Tokens], num_virtual_tokens: int) -> Pack:
    tokens = shared_start(sequences)
    shared = num_virtual_tokens + len(tokens)
    positions, owners, places = list(range(shared)), [SHARED] * shared, []
    for owner, sequence in enumerate(sequences):
        rest = sequence[shared - num_virtual_tokens :]
        places.append([*range(num_virtual_tokens, shared), *range(len(owners), len(owners) + len(rest))])
        tokens += rest
        positions += range(shared, shared + len(rest))
        owners += [owner] * len(rest)
    return Pack(tokens, positions, owners, places)


def groups(sequences: Sequence[Tokens], num_virtual_tokens: int, most: int, growth: int = 0) -> list[range]:
    """Runs of sequences that pack into `most` places, when each has grown by `growth`. One alone may be longer."""
    shared = len(shared_start(sequences))
    found, first, size = [], 0, num_virtual_tokens + shared
    for index, sequence in enumerate(sequences):
        own = len(sequence) - shared + growth
        if index > first and size + own > most:
            found.append(range(first, index))
            first, size = index, num_virtual_tokens + shared
        size += own
    return [*found, range(first, len(sequences))] if sequences else []


def shared_start(sequences: Sequence[Tokens]) -> list[int]:
    return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False))]
