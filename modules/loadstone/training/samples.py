"""From examples to tokens, spelt as the chat spells them, with the loss on the replies alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.errors import LoadstoneError
from loadstone.generation.sandbox import TemplateError, TemplateSandbox
from loadstone.generation.templates import as_plain_text, closing_token, plain_stops, render_chat
from loadstone.message import Message
from loadstone.training.examples import Example
from loadstone.training.packing import shared_start
from loadstone.units import format_names


@dataclass(frozen=True, eq=False)
class Sample:
    tokens: tuple[int, ...]
    scored: tuple[int, ...]  # the indexes of the tokens that the loss is on. Never 0
    teacher: tuple[Any, Any] | None = None  # for each of them, the likeliest tokens and their log-probabilities


class Speller:
    def __init__(self, sandbox: TemplateSandbox, facts: TokenizerInfo, encode: Callable[[str], Sequence[int]]) -> None:
        self._sandbox, self._facts, self._encode = sandbox, facts, encode
        closing = closing_token(sandbox, facts)
        if facts.chat_template is not None and closing is None:
            closing = min(facts.end_tokens, default=None)
        self._closing = () if closing is None else (closing,)

    def prompt(self, turns: Sequence[Message]) -> tuple[int, ...]:
        return tuple(self._encode(render_chat(self._sandbox, self._facts, turns)))

    def samples(self, examples: Sequence[Example], longest: int) -> tuple[list[Sample], list[str]]:
        """The samples, and a note if any example had to be cut to `longest` tokens."""
        samples, cut = [], []
        for example in examples:
            try:
                whole = self._spell(example, longest)
            except TemplateError as error:
                raise TemplateError(f"{error} It was given {example.where}.") from None
            cut += [example.where] if any(len(sample.tokens) > longest for sample in whole) else []
            samples += [Sample(s.tokens[:longest], tuple(at for at in s.scored if at < longest)) for s in whole]
        if not (samples := [sample for sample in samples if sample.scored]):
            raise LoadstoneError(
                f"No reply starts within the first {longest:,} tokens of {format_names(cut, 3)}. Raise max_length, "
                "or shorten the examples."
                if cut
                else "The examples are too short to learn from: each is a single token."
            )
        return samples, [f"Only the first {longest:,} tokens are used of {format_names(cut)} (max_length)."] * bool(cut)

    def _spell(self, example: Example, longest: int) -> list[Sample]:
        if example.text:
            tokens = tuple(self._encode(as_plain_text(self._facts, example.text)))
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
        prompt, reply = render_chat(self._sandbox, self._facts, before), as_plain_text(self._facts, reply)
        if self._facts.chat_template is None:
            reply = f" {reply}{plain_stops(self._facts)[0] * ends}"
        elif self._facts.adds_first_space and not prompt[-1:].isspace():
            reply = f" {reply}"  # which the chat takes off again
        tokens = (*self._encode(prompt + reply), *self._closing * ends)
        first = len(shared_start([tokens, self._encode(prompt)]))
        return Sample(tokens, tuple(range(max(1, first), len(tokens))))
