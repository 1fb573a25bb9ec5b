"""Puts deep prefixes into a runtime, once it has been shown to hold one rightly."""

from typing import cast

import numpy as np

from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.runtime import Prefixing, Runtime, Span
from loadstone.errors import LoadstoneError

_TOKENS = [11, 23, 37, 41, 53, 67]
_TOLERANCE = 0.2  # of the difference that the text before a token makes. A quantized cache is rounded twice here


class PrefixWriter:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._prefixing = runtime, cast(Prefixing, runtime)
        self._works: bool | None = None

    @property
    def is_checked(self) -> bool:
        return self._works is not None

    def write(self, sequence: int, prefix: KvPrefix) -> None:
        """Into an empty sequence. The context has room for the prefix and one token more."""
        if self._works is None:
            self._works = self._gives_the_same_again(sequence, _TOKENS[: len(prefix) + 1])
        if not self._works:
            raise LoadstoneError(
                "This model cannot take a deep prefix on this loader: with its own keys and values put back, it gives "
                "other scores. Use another loader, or leave the prefix out."
            )
        self._prefixing.set_prefix(sequence, prefix)

    def _gives_the_same_again(self, sequence: int, tokens: list[int]) -> bool:
        """Whether a text's own cache, taken out and put back, stands for that text."""
        runtime, (*opening, last) = self._runtime, tokens

        def logits_after(length: int) -> np.ndarray:
            (logits,) = runtime.run([Span(sequence, length, [last], 1)])
            runtime.truncate(sequence, 0)
            return np.asarray(logits - logits.mean())

        try:
            alone = logits_after(0)
            runtime.run([Span(sequence, 0, opening, 0)])
            own = self._prefixing.get_prefix(sequence, len(opening))
            wanted = logits_after(len(opening))
            self._prefixing.set_prefix(sequence, own)
            found = logits_after(len(opening))
        except LoadstoneError:
            runtime.truncate(sequence, 0)
            return False
        return bool(np.linalg.norm(found - wanted) <= _TOLERANCE * np.linalg.norm(alone - wanted) + 1e-4)
