"""Tokenizes examples with the chat's own template, with the loss on the replies alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.errors import LoadstoneError
from loadstone.generation.beginnings import answered
from loadstone.generation.learning.chat_format import ChatFormat, learn
from loadstone.generation.sandbox import TemplateError, TemplateSandbox
from loadstone.generation.templates import Template, as_plain_text, closing_token, plain_stops, render_chat
from loadstone.message import Message
from loadstone.training.examples import Example
from loadstone.training.packing import shared_start
from loadstone.units import format_names


@dataclass(frozen=True, eq=False)
class Sample:
    tokens: tuple[int, ...]
    scored: tuple[int, ...]  # the indexes of the tokens that the loss is on. Never 0
    teacher: tuple[Any, Any] | None = None  # for each of them, the likeliest tokens and their log-probabilities
    weight: float = 1.0


class SampleEncoder:
    def __init__(
        self, sandbox: TemplateSandbox, tokenizer: TokenizerInfo, encode: Callable[[str], Sequence[int]]
    ) -> None:
        self._sandbox, self._tokenizer, self._encode = sandbox, tokenizer, encode
        closing = closing_token(sandbox, tokenizer)
        if tokenizer.chat_template is not None and closing is None:
            closing = min(tokenizer.end_tokens, default=None)
        self._closing = () if closing is None else (closing,)

    @cached_property
    def _format(self) -> ChatFormat:
        return learn(Template(self._sandbox, self._tokenizer))

    def prompt(self, turns: Sequence[Message]) -> tuple[int, ...]:
        return tuple(self._encode(render_chat(self._format.template, turns)))

    def samples(self, examples: Sequence[Example], longest: int) -> tuple[list[Sample], list[str]]:
        """The samples, and a note if any example was truncated to `longest` tokens."""
        samples, truncated = [], []
        for example in examples:
            try:
                whole = self._tokenize(example, longest)
            except TemplateError as error:
                raise TemplateError(f"{error} It was given {example.where}.") from None
            if any(len(sample.tokens) > longest for sample in whole):
                truncated.append(example.where)
            samples += [Sample(s.tokens[:longest], tuple(at for at in s.scored if at < longest)) for s in whole]
        if not (samples := [sample for sample in samples if sample.scored]):
            raise LoadstoneError(
                f"No reply starts within the first {longest:,} tokens of {format_names(truncated, 3)}. "
                "Raise max_length, or shorten the examples."
                if truncated
                else "The examples are too short to learn from: each is a single token."
            )
        if truncated:
            return samples, [f"Only the first {longest:,} tokens are used of {format_names(truncated)} (max_length)."]
        return samples, []

    def _tokenize(self, example: Example, longest: int) -> list[Sample]:
        if example.text:
            tokens = tuple(self._encode(as_plain_text(self._tokenizer, example.text)))
            return [Sample(tokens, tuple(range(1, len(tokens))))]
        samples: list[Sample] = []
        for index, turn in enumerate(example.turns):
            is_learnt = turn.role == "assistant" and index not in example.unlearnt
            if is_learnt and not (samples and len(samples[-1].tokens) > longest):
                ends = not (example.unfinished and index == len(example.turns) - 1)
                sample = self._reply(example.turns[:index], turn.content, ends)
                # Most templates only add to what came before, and then one pass serves every reply.
                if samples and sample.tokens[: len(samples[-1].tokens)] == samples[-1].tokens:
                    sample = Sample(sample.tokens, samples.pop().scored + sample.scored)
                samples.append(sample)
        return samples

    def _reply(self, before: Sequence[Message], reply: str, ends: bool) -> Sample:
        prompt, plain = render_chat(self._format.template, before), partial(as_plain_text, self._tokenizer)
        if self._tokenizer.chat_template is None:
            text = f"{prompt} {plain(reply)}{plain_stops(self._tokenizer)[0] if ends else ''}"
        else:
            has_space = self._tokenizer.adds_first_space or self._format.template.conventions.space_before_reply
            text = answered(prompt, reply, self._format.dialect, plain, has_space=has_space)
        tokens = tuple(self._encode(text))
        if ends:
            tokens += self._closing
        first = len(shared_start([tokens, self._encode(prompt)]))
        return Sample(tokens, tuple(range(max(1, first), len(tokens))))
