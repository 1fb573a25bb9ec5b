"""Splits a step that wants more logits than llama.cpp has set room aside for."""

from collections.abc import Sequence

from loadstone.engine.runtime import Span


def batches_within(spans: Sequence[Span], most_logits: int) -> list[list[Span]]:
    """To be run in order."""
    batches: list[list[Span]] = [[]]
    room = most_logits
    for span in spans:
        while span.logits > room:
            if room:
                later = span.logits - room
                cut = len(span.content) - later
                batches[-1].append(span.part(0, cut, room))
                span = span.part(cut, len(span.content), later)
            batches.append([])
            room = most_logits
        batches[-1].append(span)
        room -= span.logits
    return batches
