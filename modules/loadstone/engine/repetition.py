"""DRY: finds the tokens that would carry on a passage which the text already has."""

from array import array
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.sampling import Sampling

# A longer match is penalized as this one is, which at any usual base already rules the token out.
_LONGEST_MATCH = 64
_LARGEST_PENALTY = 1e9


class Repetition:
    def __init__(self, settings: Sampling, prompt: Iterable[int], piece: Callable[[int], bytes]) -> None:
        self._settings, self._piece = settings, piece
        self._breakers = [text.encode() for text in settings.dry_sequence_breakers if text]
        self._tokens = array("i", prompt)

    def add(self, token: int) -> None:
        self._tokens.append(token)

    def penalize(self, scores: NDArray[np.float32]) -> None:
        settings, tokens = self._settings, np.array(self._tokens, np.int32)
        matches: dict[int, int] = {}
        ends = np.arange(len(tokens) - 1)  # of the earlier passages that match the text's last `length` tokens
        for length in range(1, self._unbroken_length() + 1):
            ends = ends[ends >= length - 1]
            ends = ends[tokens[ends - (length - 1)] == tokens[-length]]
            if not len(ends):
                break
            if length >= settings.dry_allowed_length:
                matches |= dict.fromkeys(tokens[ends + 1].tolist(), length)
        for token, length in matches.items():
            if not self._breaks(self._piece(token)):
                penalty = settings.dry_multiplier * settings.dry_base ** (length - settings.dry_allowed_length)
                scores[token] -= min(penalty, _LARGEST_PENALTY)

    def _unbroken_length(self) -> int:
        """How many of the last tokens come after every breaker, which may itself be several tokens."""
        pieces = [self._piece(token) for token in self._tokens[-_LONGEST_MATCH:]]
        text = b"".join(pieces)
        left = len(text) - max((at + len(one) for one in self._breakers if (at := text.rfind(one)) >= 0), default=0)
        for count, piece in enumerate(reversed(pieces)):
            if (left := left - len(piece)) < 0:
                return count
        return len(pieces)

    def _breaks(self, piece: bytes) -> bool:
        return any(breaker in piece for breaker in self._breakers)
