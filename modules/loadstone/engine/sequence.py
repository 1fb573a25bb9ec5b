"""One request on its way through the engine: what it still has to read, and what it makes of the logits."""

import hashlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Literal, cast

import numpy as np

from loadstone.engine.constraint import Constraint
from loadstone.engine.events import Delta, End, Event, Failure, TokenScore, Waiting
from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.logits_hooks import LogitsHooks
from loadstone.engine.pictures import PictureCache, PictureSegment, Positions
from loadstone.engine.request import Request, Segment
from loadstone.engine.runtime import FloatArray, Span
from loadstone.engine.sampler import Sampler, highest, log_total
from loadstone.engine.text_stream import TextStream
from loadstone.engine.thinking import ThinkingWatch
from loadstone.engine.tokenizers.base import REASONING_TAGS, Tokenizer
from loadstone.errors import LoadstoneError

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity; this is what OpenAI reports


class Sequence:
    def __init__(
        self, request: Request, tokenizer: Tokenizer, context_length: int, emit: Callable[[Event], None]
    ) -> None:
        self._request, self._tokenizer, self._emit = request, tokenizer, emit
        self.owner, self.group = request.owner, request.group or id(self)
        self.prompt_length, self.cache_folder, self.is_ahead = request.length, request.cache_folder, request.is_ahead
        # What identifies each position to the prefix cache: a token's id, or a negative hash of an embedding.
        self.keys = [key for segment in request.prompt for key in _keys(segment)]
        starts = zip(accumulate(map(len, request.prompt), initial=0), request.prompt, strict=False)
        self._embeds = [(start, one) for start, one in starts if isinstance(one, np.ndarray | PictureSegment)]
        self.prefix, self.control_vector = request.prefix, request.control_vector
        self.steering = self.control_vector.digest if self.control_vector else ""
        # A control vector changes all that is read under it, so to the cache, each one makes another owner.
        self.cache_owner = f"{self.steering}:{self.owner}"
        self._tiles = [(start, one.tile) for start, one in self._embeds if isinstance(one, PictureSegment)]
        self.done = self.failed = False
        self._cached_tokens: int | None = None
        self._place = self._drafted = self._accepted = 0
        room = context_length - request.length
        self._budget = room if request.max_tokens is None else min(room, request.max_tokens)
        self._sampler = Sampler(request.sampling, request.tokens, tokenizer.piece, request.end_tokens)
        self._hooks = LogitsHooks(request, tokenizer)
        self._text = TextStream(request.stop, drop_first_space=request.starts_text)
        self._control = {token for text, token in tokenizer.facts.control_tokens.items() if text not in REASONING_TAGS}
        self._control -= request.shown_tokens
        self._thinking = ThinkingWatch(request.thinking, tokenizer)
        self._constraint = request.grammar and Constraint(
            request.grammar, tokenizer, request.end_tokens, self._thinking
        )
        self._prompt_scores: list[TokenScore] = []
        self._scoring = last = (
            len(self.keys) - 1
        )  # the first position whose logits are still needed to score the prompt
        self._last_of_prompt = last
        if request.echo and request.logprobs is not None and request.tokens:
            self._scoring = self.keys.index(request.tokens[0]) + request.scored_from - 1
            unscored = request.tokens[: request.scored_from]
            self._prompt_scores += [TokenScore(tokenizer.piece(token), None) for token in unscored]
        self._written = 0
        self._unsent: list[tuple[int, FloatArray]] = []  # tokens with their logits
        self.may_send_late = False
        self._arrived = time.perf_counter()
        self._first_token = self._last_token = self._arrived

    @property
    def reusable(self) -> int:
        """How many positions may come from the cache: those whose logits are not needed."""
        return self._scoring if self._scoring < self._last_of_prompt else len(self.keys) - 1

    @property
    def boundaries(self) -> tuple[int, ...]:
        """The request's, or else the end of its soft prompt."""
        return self._request.boundaries or tuple(len(part) for part in self._request.embeds[:1])

    @property
    def is_writing(self) -> bool:
        return self._written > 0

    @property
    def draft_budget(self) -> int:
        """How many tokens it could use beyond the next one."""
        return self._budget - self._written - 1 if self._written and self._request.speculation else 0

    def start(self, cached: int) -> None:
        """It may have run before, and been sent back to wait."""
        if self._cached_tokens is None:
            self._cached_tokens = cached
        if self._place:
            self._place = 0
            self.report_reading(cached)

    def report_place(self, place: int) -> None:
        if place != self._place:
            self._place = place
            self._emit(Waiting(place))

    def report_reading(self, position: int) -> None:
        self._emit(Waiting(0, position / len(self.keys)))

    def has_only_tokens_from(self, position: int) -> bool:
        """And it wants the logits of none but the last."""
        return self.reusable == len(self.keys) - 1 and all(start + len(one) <= position for start, one in self._embeds)

    def can_pause_at(self, length: int) -> bool:
        """Not inside a deep prefix or a picture's tile."""
        is_in_tile = any(start < length < start + tile.length for start, tile in self._tiles)
        return not is_in_tile and length >= len(self.prefix or ())

    def next_span(self, slot: int, position: int, most: int, pictures: PictureCache | None = None) -> Span | None:
        """It is all tokens or all embeddings. None while a picture is being encoded."""
        end = min(position + most, len(self.keys))
        start, segment = next(((at, one) for at, one in self._embeds if position < at + len(one)), (end, None))
        if segment is None or position < start:
            end = min(end, start)
            return self.span(slot, position, self.keys[position:end], max(0, end - self.reusable))
        if not isinstance(segment, PictureSegment):
            rows = segment[position - start : end - start]
            return self.span(slot, position, rows, max(0, position + len(rows) - self.reusable))
        assert pictures is not None
        if (embeds := pictures.embeds(segment, self.owner)) is None:
            return None
        is_whole = segment.tile.bidirectional
        rows = embeds if is_whole else embeds[position - start : end - start]
        span = self.span(slot, position, rows, max(0, position + len(rows) - self.reusable))
        return replace(span, is_picture=True, bidirectional=is_whole)

    def span(self, slot: int, position: int, content: list[int] | FloatArray, logits: int) -> Span:
        return Span(slot, position, content, logits, positions=self._positions(position, len(content)))

    def send_written(self) -> None:
        """Scores and spells what has been chosen. The next step needs neither, so a GPU can have begun it."""
        unsent, self._unsent = self._unsent, []
        for token, logits in unsent:
            score = None if self._request.logprobs is None else self._score(logits, token)
            self._send(self._text.push(b"" if token in self._control else self._tokenizer.piece(token), score))

    def fail(self, error: LoadstoneError) -> None:
        self.send_written()
        self.done = self.failed = True
        self._emit(Failure(error))

    def take(self, logits: FloatArray, draft: list[int]) -> None:
        """Logits for the positions from `reusable` on, and then for each token of `draft`."""
        self._drafted += len(draft)
        try:
            for row in logits[: len(logits) - len(draft)]:
                if self._scoring == self._last_of_prompt:
                    self._write(row)
                    continue
                self._scoring += 1
                if (key := self.keys[self._scoring]) >= 0:  # an embedding has no score
                    self._prompt_scores.append(self._score(row, key))
            for token, row in zip(draft, logits[len(logits) - len(draft) :], strict=True):
                if self.done or self.keys[-1] != token:
                    break
                self._accepted += 1
                self._write(row)
        except LoadstoneError as error:
            self.fail(error)

    def end(self, reason: Literal["stop", "length", "cancelled"]) -> None:
        self.done = True
        self.send_written()
        self._send(self._text.finish())
        self._emit(
            End(
                reason,
                prompt_tokens=self._request.length,
                cached_tokens=self._cached_tokens or 0,
                reply_tokens=self._written,
                first_token_seconds=self._first_token - self._arrived,
                reply_seconds=self._last_token - self._first_token,
                seed=self._sampler.seed,
                guessed_tokens=self._drafted,
                guessed_right=self._accepted,
                failed_scripts=tuple(self._hooks.failures.items()),
                reasoning_tokens=self._thinking.spent,
                stop_string=self._text.stop_string or None,
            )
        )

    def _positions(self, position: int, count: int) -> Positions | None:
        """None while they are the same as the order."""
        lost = None  # by how many the positions have fallen behind it
        for start, tile in self._tiles:
            if not tile.grid or position < start:
                break
            if position < start + tile.length:
                placed: Positions = tile.grid.at_zero + tile.grid.moves * (start - (lost or 0))
                return placed[:, position - start : position - start + count]
            lost = (lost or 0) + tile.length - tile.grid.advance
        if lost is None:
            return None
        return np.outer([1, 1, 1, 0], np.arange(count) + position - lost).astype(np.int32)

    def _write(self, logits: FloatArray) -> None:
        if self._written == 0 and self._request.echo:
            self._echo()
        if self._budget == 0:
            self.end("length")
            return
        token, constraint = self._choose(logits), self._constraint
        self._last_token = time.perf_counter()
        if self._written == 0:
            self._first_token = self._last_token
        self._written += 1
        if token in self._request.end_tokens:
            self.end("stop")
            return
        self._thinking.accept(token)
        if constraint:
            constraint.accept(token)
        self.keys.append(token)
        self._unsent.append((token, logits))
        # A stop string decides whether there is a next step, and a grammar or a hook may have hidden a NaN.
        if not self.may_send_late or self._written == 1 or self._request.stop or constraint or self._request.scripts:
            self.send_written()
        if self._text.stopped or (constraint and constraint.is_complete):
            self.end("stop")
        elif self._written == self._budget:
            self.end("length")

    def _choose(self, logits: FloatArray) -> int:
        constraint = self._constraint
        if not (constraint and constraint.is_on) and (forced := self._thinking.forced_token()) is not None:
            self._sampler.accept(forced, 1)
            return forced
        scores = self._hooks.apply(logits, self.keys)
        token = self._sampler.sample(constraint.apply(scores) if constraint else scores)
        if token in self._request.end_tokens and constraint and constraint.is_owed:  # only the reasoning may end
            forced = self._thinking.forced_token(must_end=True)
            return token if forced is None else forced
        return token

    def _echo(self) -> None:
        facts, tokens = self._tokenizer.facts, self._request.tokens
        stream, deltas = TextStream(drop_first_space=facts.adds_first_space), []
        for index, token in enumerate(tokens):
            piece = b"" if index == 0 and token == facts.automatic_bos else self._tokenizer.piece(token)
            deltas.append(stream.push(piece, self._prompt_scores[index] if self._prompt_scores else None))
        deltas.append(stream.finish())
        self._emit(Delta("".join(d.text for d in deltas), tuple(s for d in deltas for s in d.scores), echo=True))

    def _score(self, logits: FloatArray, token: int) -> TokenScore:
        total, tokens = log_total(logits), [token, *highest(logits, self._request.logprobs or 0).tolist()]
        own, *best = ((self._tokenizer.piece(one), max(float(logits[one]) - total, _IMPOSSIBLE)) for one in tokens)
        return TokenScore(*own, tuple(best), ids=tuple(tokens))

    def _send(self, delta: Delta) -> None:
        if delta.text or delta.scores:
            self._emit(delta)


def _keys(segment: Segment) -> Iterable[int]:
    if isinstance(segment, PictureSegment | KvPrefix):
        return segment.keys()
    return map(_key, segment) if isinstance(segment, np.ndarray) else cast(tuple[int, ...], segment)


def _key(embedding: FloatArray) -> int:
    return -1 - int.from_bytes(hashlib.blake2b(embedding.tobytes(), digest_size=12).digest())
