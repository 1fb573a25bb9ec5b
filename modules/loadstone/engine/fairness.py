"""Shares a model among people, and one person's part among their requests. Nothing here knows of time or tensors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable

from loadstone.engine.sequence import Sequence


def fair_order(sequences: Iterable[Sequence]) -> list[Sequence]:
    """People take turns, and within one person's turns their requests do. Otherwise the order stays."""
    return _in_turns(_in_turns(sequences, lambda one: (one.owner, one.group)), lambda one: one.owner)


def surplus(sequences: Collection[Sequence]) -> set[Sequence]:
    """Those by which a person has more than another person, or a request more than another of the same person's."""
    extra = set[Sequence]()
    people = _split(fair_order(sequences), lambda one: one.owner)
    for parties in (people, *(_split(own, lambda one: one.group) for own in people)):
        fewest = min(map(len, parties), default=0)
        extra.update(one for party in parties for one in party[fewest:])
    return extra


def who_gives_way(waiting: Sequence, running: Collection[Sequence]) -> Sequence | None:
    """The newest of a party that would still have as many as that of `waiting`, so that no two swap for ever."""
    people = Counter(one.owner for one in running)
    groups = Counter(one.group for one in running if one.owner == waiting.owner)
    for one in reversed(fair_order(running)):
        if one.owner == waiting.owner:
            lead = groups[one.group] - groups[waiting.group]
        else:
            lead = people[one.owner] - people[waiting.owner]
        if lead >= 2:
            return one
    return None


def _in_turns(sequences: Iterable[Sequence], party_of: Callable[[Sequence], object]) -> list[Sequence]:
    seen, turns = Counter[object](), dict[Sequence, int]()
    for one in sequences:
        seen[party_of(one)] += 1
        turns[one] = seen[party_of(one)]
    return sorted(turns, key=turns.__getitem__)


def _split(sequences: Iterable[Sequence], party_of: Callable[[Sequence], object]) -> list[list[Sequence]]:
    parties = defaultdict[object, list[Sequence]](list)
    for one in sequences:
        parties[party_of(one)].append(one)
    return [*parties.values()]
