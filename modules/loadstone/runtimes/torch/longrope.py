"""For LongRoPE, which turns every position differently once a text outgrows the model's original length."""

from collections.abc import Sequence

from loadstone.engine.runtime import FloatArray, Span


class LongRope:
    """Remembers each sequence's input up to that length, so that all of it can be read again on passing it."""

    def __init__(self, original_length: int) -> None:
        self._length = original_length
        self._inputs: dict[int, list[Span]] = {}

    def record(self, span: Span) -> list[Sequence[int] | FloatArray] | None:
        """The sequence's whole input, if this is the span that passes the length."""
        if span.position > self._length:
            return None
        earlier = [own for own in self._inputs.get(span.sequence, []) if own.position < span.position]
        self._inputs[span.sequence] = spans = [*earlier, span]
        if span.position + len(span.content) <= self._length or not earlier:
            return None
        ends = [own.position for own in spans[1:]]  # a cut may have shortened any of them
        return [*(own.content[: end - own.position] for own, end in zip(earlier, ends, strict=True)), span.content]

    def can_cut(self, held: int, length: int) -> bool:
        return (held > self._length) == (length > self._length)

    def copy(self, source: int, target: int) -> None:
        self._inputs[target] = self._inputs.get(source, [])
